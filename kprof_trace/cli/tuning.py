"""`kprof tune` and `kprof bench`."""

from __future__ import annotations

import contextlib
import math
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from click import argument, command, option

from kprof_trace.cli import shared
from kprof_trace.cli.console import tell
from kprof_trace.errors import TraceError

if TYPE_CHECKING:
    from kprof_trace.tuning.workspace import Workspace

_STEP_ON = option("--step-on", metavar="NAME", help="End a step when this function returns or this range ends.")
_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_SHOWN_LINES, _INTERRUPTED = 15, 130


@command(context_settings={"allow_interspersed_args": False})  # what follows a script is the script's
@argument("target", metavar="SCRIPT")
@argument("arguments", nargs=-1, metavar="[ARGS]...")
@option("-m", "module", is_flag=True, help="Run a module, as python -m does.")
@option("--fixes", multiple=True, metavar="ID,...", help="Try these, and no others.")
@option("--lower-precision", is_flag=True, help="Also try the fixes that lower the precision.")
@option("--budget", default="10m", show_default=True, metavar="TIME", help="Stop within this time.")
@_STEP_ON
@option("-o", "--output", type=Path, metavar="FOLDER", help="Keep the traces, the result and a patch there.")
@shared.JSON
@option("--html", type=Path, metavar="OUT", help="Also write the result as a page.")
def tune(
    target: str,
    arguments: Sequence[str],
    module: bool,
    fixes: Sequence[str],
    lower_precision: bool,
    budget: str,
    step_on: str | None,
    output: Path | None,
    as_json: bool,
    html: Path | None,
) -> None:
    """Try fixes on a script with no change to it, and prove what they gain.

    Options go before the script. SCRIPT may also be a launcher, such as torchrun.
    """
    from kprof_trace.api import outputs
    from kprof_trace.report import document, trials_page
    from kprof_trace.tuning import commands, keeping
    from kprof_trace.tuning import fixes as registry
    from kprof_trace.tuning.search import Search
    from kprof_trace.tuning.trial import Side

    wanted = registry.parse(shared.split(fixes) or (), "--fixes") if fixes else None
    seconds, words = _seconds(budget), commands.of_script(target, module, arguments)
    if words is None:
        return
    if output:
        keeping.check(output)
    outputs.check([], None, html)
    title = shlex.join([target, *arguments])
    with _trials(seconds, title) as workspace:
        search = Search(workspace, Side(words, {}, step_on), wanted, lower_precision, tell)
        search.begin()
        search.run()
        result = search.result(title)
        report = trials_page.of_tuning(result)
        shared.show(report, as_json)
        if output:
            tell(keeping.keep(output, search, report))
    if html:
        outputs.write_text(html, document.of_page(report, "kprof tune"))
        tell(f"wrote {html}")
    if result.cut_short == "interrupted":
        sys.exit(_INTERRUPTED)


@command()
@argument("before", metavar="'COMMAND A'")
@argument("after", metavar="'COMMAND B'")
@option("--fail-above", metavar="PERCENT", help="Exit 1 unless B's slowdown is shown to be within this.")
@option("--strict/--no-strict", default=True, help="Whether an inconclusive gate exits 1, as it does by default.")
@option("--budget", default="5m", show_default=True, metavar="TIME", help="Stop within this time.")
@_STEP_ON
@shared.JSON
@option("--markdown", "as_markdown", is_flag=True, help="Print the result for a pull request.")
def bench(
    before: str,
    after: str,
    fail_above: str | None,
    strict: bool,
    budget: str,
    step_on: str | None,
    as_json: bool,
    as_markdown: bool,
) -> None:
    """Measure two commands against each other, until the difference is clear."""
    from kprof_trace.report import base, markdown, trials_page
    from kprof_trace.tuning import commands
    from kprof_trace.tuning.bench import Bench
    from kprof_trace.tuning.trial import Side

    if as_json and as_markdown:
        raise TraceError("give --json or --markdown, not both: each is printed in place of the table")
    threshold = None if fail_above is None else shared.percentage(fail_above)
    if threshold is not None and not 0 <= threshold < math.inf:
        raise TraceError(f"--fail-above: {fail_above!r} is not a percentage of 0 or more")
    first, second = (Side(commands.of_line(line), {}, step_on) for line in (before, after))
    with _trials(_seconds(budget), None) as workspace:
        result = Bench(workspace, (first, second), tell).run((before, after), threshold, strict)
    report = trials_page.of_benchmark(result)
    if as_markdown:
        print(markdown.render(base.page_of(report)))
    else:
        shared.show(report, as_json)
    if result.cut_short == "interrupted" or not result.gate.passed:
        sys.exit(_INTERRUPTED if result.cut_short == "interrupted" else 1)


@contextlib.contextmanager
def _trials(seconds: float, title: str | None) -> Iterator[Workspace]:
    """Say what is not contained, and turn a failure of the user's own command into an error."""
    from kprof_trace.tuning.trial import OutOfStepsError, OutOfTimeError, SeveralProgramsError, TrialError
    from kprof_trace.tuning.workspace import UNCONTAINED, Workspace

    try:
        with Workspace(seconds) as workspace:
            for line in UNCONTAINED:
                tell(line)
            yield workspace
    except TrialError as error:
        for line in error.output.rpartition("(most recent call last):\n")[2].splitlines()[-_SHOWN_LINES:]:
            tell(f"  | {line}")
        raise TraceError(f"{title}: failed with no fix applied: {error}" if title else str(error)) from None
    except SeveralProgramsError:
        raise TraceError(f"{title}: runs several programs with steps, one after another; tune each alone") from None
    except OutOfStepsError as error:
        raise TraceError(
            f"{title}: ended after {error.steps} steps, and measuring needs two or more. A step ends with an "
            "optimizer's step, kprof_trace.step() or a call of the model, or with what --step-on names"
        ) from None
    except OutOfTimeError:
        raise TraceError(f"{title}: the budget ended before its first steps did; give a larger --budget") from None


def _seconds(text: str) -> float:
    """Read a time such as 90s, 10m or 1h30m."""
    pieces = re.findall(r"(\d*\.?\d+) *([a-z]*) *", cleaned := text.strip().lower())
    is_whole = not re.sub(r"\d*\.?\d+ *[a-z]* *", "", cleaned) and all(unit in _SECONDS for _, unit in pieces)
    if not is_whole or not (seconds := sum(float(number) * _SECONDS[unit] for number, unit in pieces)):
        raise TraceError(f"--budget: {text!r} is not a time such as 90s, 10m or 1h")
    return seconds
