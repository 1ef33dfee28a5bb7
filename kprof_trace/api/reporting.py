"""Makes the HTML report of a job, which has both its summary and its explanation, whichever the user asked for."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from kprof_trace.analysis.hints import Hints
from kprof_trace.analysis.inspect.chart_data import Gathering
from kprof_trace.analysis.summary.question import ask
from kprof_trace.api import explaining
from kprof_trace.api.inputs import Inputs
from kprof_trace.api.summarizing import Request
from kprof_trace.errors import TraceError
from kprof_trace.model.timeline import Timeline
from kprof_trace.passes.enrich import inferred_steps
from kprof_trace.report import document
from kprof_trace.report.base import Report


def with_explanation(
    inputs: Inputs, hints: Hints, what_if: Iterable[tuple[Any, Any]], details: bool
) -> tuple[explaining.Explained, str]:
    request = Request.of()
    explained = explaining.run(inputs, hints, what_if, details, request.query)
    assert explained.gathered
    return explained, _page(request, *explained.gathered, explained.title, explained.report)[1]


def with_summary(inputs: Inputs, hints: Hints, request: Request) -> tuple[Report, str]:
    inputs = replace(inputs, sources=[inputs.merged()])
    # Without some of its devices a job's waits would have no cause, so the whole is explained, in a pass of its own.
    whole = replace(inputs, filters=replace(inputs.filters, devices=None))
    explanation: Report | str
    try:
        explained = explaining.run(whole, hints, summary=None if inputs.filters.devices else request.query)
        explanation, gathered = explained.report, explained.gathered
    except TraceError as error:
        explanation, gathered = str(error), None
    if gathered is None:
        gathered = gathering, timeline = Gathering(request.query), inferred_steps.added(inputs.load())
        ask(gathering.questions, timeline, hints)
    return _page(request, *gathered, inputs.title, explanation)


def _page(
    request: Request, gathering: Gathering, timeline: Timeline, title: str, explanation: Report | str
) -> tuple[Report, str]:
    summary = request.report(gathering.summary, timeline, title)
    return summary, document.of_job(title, explanation, summary, gathering.data())
