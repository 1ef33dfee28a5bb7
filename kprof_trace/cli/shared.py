"""Options and steps that several commands share."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from kprof_trace.cli.console import tell
from kprof_trace.errors import TraceError

if TYPE_CHECKING:
    from kprof_trace.model.timeline import Timeline
    from kprof_trace.parallel import Executor

Inputs = Annotated[list[Path], Argument(metavar="IN...", help="Traces, or folders of traces.", readable=False)]
Steps = Annotated[list[str] | None, Option("--steps", metavar="A:B", help="Keep these steps; B is excluded.")]
Window = Annotated[
    str | None, Option("--window", metavar="A:B", help="Keep this time, counted from the first event: 10ms:1.5s.")
]
Ranks = Annotated[list[str] | None, Option("--ranks", "--rank", metavar="LIST", help="Keep these ranks: 0,4:8.")]
Devices = Annotated[
    list[str] | None, Option("--devices", "--device", metavar="LIST", help="Keep these devices, by number or name.")
]
Categories = Annotated[
    list[str] | None, Option("--categories", "--category", metavar="LIST", help="Keep these categories: kernel,cpu_op.")
]
MinDuration = Annotated[str | None, Option("--min-duration", metavar="TIME", help="Drop shorter slices: 5us.")]
DropArgs = Annotated[bool, Option("--drop-args", help="Drop the events' arguments.")]
ShortNames = Annotated[bool, Option("--short-names", help="Shorten kernel names; the full one stays as an argument.")]
PackStreams = Annotated[bool, Option("--pack-streams", help="Pack sparse streams into a few lanes.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]

_UNITS = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}


def nanoseconds(text: str, option: str, default_unit: str | None = None) -> int:
    from decimal import Decimal

    match = re.fullmatch(rf"\s*([-+]?(?:\d{{1,20}}\.?\d*|\.\d+))\s*({'|'.join(_UNITS)})?\s*", text)
    unit = match and (match[2] or default_unit or (None if Decimal(match[1]) else "ns"))
    if not match or not unit:
        raise TraceError(f"{option}: {text!r} is not a time with a unit, such as 250us, 10ms or 1.5s")
    return round(Decimal(match[1]) * _UNITS[unit])


def split(lists: list[str] | None) -> list[str] | None:
    return [item.strip() for listed in lists for item in listed.split(",")] if lists else None


def cut(
    timeline: Timeline,
    steps: list[str] | None = None,
    window: str | None = None,
    ranks: list[str] | None = None,
    devices: list[str] | None = None,
    categories: list[str] | None = None,
    min_duration: str | None = None,
    *slim: bool,
) -> Timeline:
    if not any((steps, window, ranks, devices, categories, min_duration, *slim)):
        return timeline
    from kprof_trace.passes.select.selection import Selection, select

    bounds = None
    if window:
        if window.count(":") != 1:
            raise TraceError(f"--window: {window!r} is not a range, such as 10ms:25ms")
        origin = timeline.start()
        first, last = (origin + nanoseconds(time, "--window") if time else None for time in window.split(":"))
        bounds = first, last
    shortest = nanoseconds(min_duration, "--min-duration") if min_duration else None
    return select(timeline, Selection.of(steps, bounds, ranks, split(devices), split(categories), shortest, *slim))


def check_output(output: Path, inputs: Iterable[Path]) -> None:
    """Fail before the work is done."""
    from kprof_trace.formats.output_file import check_writable

    if output.exists() and any(path.exists() and os.path.samefile(path, output) for path in inputs):
        raise TraceError(f"{output}: is also an input, and an input is never replaced; choose another name with -o")
    check_writable(output)


def save(timeline: Timeline, output: Path, executor: Executor | None = None) -> str:
    """Write a trace, warn if it is too big to open, and return the line that describes it."""
    from kprof_trace import writers
    from kprof_trace.analysis.browser_fit import advice

    written = writers.save(timeline, output, executor)
    if too_big := advice(timeline, written.slices):
        tell(f"{output}: {too_big}")
    return written.describe(output, timeline.notes)
