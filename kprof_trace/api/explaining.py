"""Says why a job is slow."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kprof_trace.analysis.explain import explanation
from kprof_trace.analysis.explain.what_if import Scaling
from kprof_trace.analysis.hints import Hints
from kprof_trace.analysis.inspect.chart_data import Gathering
from kprof_trace.analysis.summary.question import Query
from kprof_trace.api.inputs import Inputs, errors_about
from kprof_trace.errors import TraceError
from kprof_trace.model.timeline import Timeline
from kprof_trace.passes.enrich import inferred_steps
from kprof_trace.report import explain_page
from kprof_trace.report.base import Report
from kprof_trace.report.runs_page import RunsReport

_LARGEST_FACTOR = 1e6


@dataclass(frozen=True)
class Explained:
    report: Report
    title: str
    timeline: Timeline
    answers: explanation.Answers
    gathered: tuple[Gathering, Timeline] | None  # the questions of a summary, and what they were asked of
    of_all_runs: Report | None = None  # if the inputs were several runs. The other fields are then the latest's

    def drawn(self) -> Timeline:
        """Return the trace with the critical path, idle gaps and findings on it."""
        from kprof_trace.analysis.explain import drawing

        return drawing.draw(self.timeline, self.answers, self.report.to_dict()["findings"])

    def window_of(self, finding: str) -> tuple[int, int]:
        """Return the time in which a finding shows best. It is named by its number, counted from 1, or by its id."""
        from kprof_trace.analysis.explain import drawing

        ids = [found.rule.id for found in self.answers.findings]
        for index, known in enumerate(ids):
            if finding.strip(". ").lower() in (known, str(index + 1)):
                return drawing.where(self.answers, index)[:2]
        listed = ", ".join(f"{number} ({known})" for number, known in enumerate(ids, 1)) or "none"
        raise TraceError(f"{self.title}: has no finding {finding!r}; its findings are: {listed}")


def run(
    inputs: Inputs,
    hints: Hints,
    what_if: Iterable[tuple[Any, Any]] = (),
    details: bool = False,
    summary: Query | None = None,
) -> Explained:
    """`what_if` has patterns of names, each with a factor for their times. A `summary` is gathered in the same pass."""
    scalings = [_scaling(*pair) for pair in what_if]
    of_run = partial(_of_run, hints=hints, scalings=scalings, details=details, summary=summary)
    if inputs.is_one_trace:
        return of_run(inputs)
    from kprof_trace.api import merging

    runs = merging.each_run(inputs)
    return of_run(runs[0]) if len(runs) == 1 else _of_runs(runs, of_run)


def _of_runs(runs: Sequence[Inputs], of_run: Callable[[Inputs], Explained]) -> Explained:
    """Explain each run. One that cannot be explained, as when a filter matches nothing in it, is left out."""
    reports, left_out, latest = [], [], None
    for inputs in runs:
        try:
            latest = of_run(inputs)
        except TraceError as error:
            left_out.append((inputs.title, str(error).removeprefix(f"{inputs.title}: ")))
        else:
            reports.append((inputs.title, latest.report))
    if latest is None:
        raise TraceError(f"none of the {len(runs)} runs can be explained; {': '.join(left_out[-1])}")
    return replace(latest, of_all_runs=RunsReport(reports, left_out))


def _of_run(
    inputs: Inputs, hints: Hints, scalings: Sequence[Scaling], details: bool, summary: Query | None
) -> Explained:
    loaded = inputs.load()
    timeline = inferred_steps.added(loaded)
    gathering = Gathering(summary) if summary else None
    with errors_about(inputs.title):
        answers = explanation.answer(
            timeline, hints, scalings, inputs.executor, gathering.questions if gathering else ()
        )
    report = explain_page.report(answers, inputs.title, details)
    return Explained(report, inputs.title, loaded, answers, (gathering, timeline) if gathering else None)


def _scaling(pattern: Any, given: Any) -> Scaling:
    try:
        factor = float(given)
    except (TypeError, ValueError):
        factor = math.nan
    if not 0 <= factor <= _LARGEST_FACTOR:
        raise TraceError(f"what-if: {given!r} is not a factor from 0 to a million, such as 0.5 for half the time")
    try:
        return Scaling(re.compile(pattern), factor)
    except (re.error, TypeError) as error:
        raise TraceError(f"what-if: {pattern!r} is no regular expression: {error}") from None
