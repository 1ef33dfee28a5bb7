"""Options and steps that several commands share."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from click import Choice, argument, option

from kprof_trace.cli.console import tell
from kprof_trace.errors import TraceError

if TYPE_CHECKING:
    from kprof_trace.model.timeline import Timeline
    from kprof_trace.report.base import Report
    from kprof_trace.util.parallel import Executor

Command = Callable[..., None]
_Command = TypeVar("_Command", bound=Callable[..., Any])

INPUTS = argument("inputs", type=Path, nargs=-1, required=True, metavar="IN...")
JSON = option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
SCHEDULER = option("--scheduler", metavar="ADDRESS", help="Do the per-rank work on this Dask cluster.")


def one_of(members: type[StrEnum]) -> Any:
    """Accept an enumeration's values in any case. click itself would go by the members' names."""
    return Choice([member.value for member in members], case_sensitive=False)


def choice(*names: str, default: StrEnum, help: str) -> Callable[[_Command], _Command]:
    """Make an option that takes any member of its default's enumeration."""
    return option(*names, type=one_of(type(default)), default=default.value, show_default=True, help=help)


def split(lists: Sequence[str]) -> list[str] | None:
    return [item.strip() for listed in lists for item in listed.split(",")] if lists else None


def percentage(text: str) -> float:
    try:
        return float(text.strip().removesuffix("%"))
    except ValueError:
        raise TraceError(f"--fail-above: {text!r} is not a percentage, such as 5 or 2.5%") from None


def in_folder(output: str | Path | None, default: Path) -> Path:
    """Return the output's path. In a folder it gets the default name, and a trailing slash creates the folder."""
    if output is None:
        return default
    if str(output).endswith(os.sep):
        from kprof_trace.api import outputs

        outputs.make_folder(output)
    return Path(output, default.name) if os.path.isdir(output) else Path(output)


def save(timeline: Timeline, output: Path, executor: Executor | None = None) -> str:
    """Write a trace, warn if it is too big to open, and return the line that describes it."""
    from kprof_trace.api import outputs

    description, warning = outputs.save(timeline, output, executor)
    if warning:
        tell(f"{output}: {warning}")
    return description


def show(report: Report, as_json: bool) -> None:
    print(json.dumps(report.to_dict(), indent=2, allow_nan=False) if as_json else report)


@contextlib.contextmanager
def cluster(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise TraceError("--scheduler needs Dask: install kprof_trace with its dask extra") from None
    try:
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise TraceError(f"{address}: no Dask scheduler answers there: {error}") from None
    with client:
        yield client
