"""Says where the time went."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kprof_trace.analysis.hints import Hints
from kprof_trace.analysis.inspect.chart_data import ChartData, Gathering
from kprof_trace.analysis.summary.question import Query
from kprof_trace.analysis.summary.summary import summarize
from kprof_trace.api.inputs import Inputs
from kprof_trace.model.timeline import Timeline
from kprof_trace.report import ordering, summary_page
from kprof_trace.report.base import Report
from kprof_trace.util.choices import By, choose
from kprof_trace.util.text import compile_filter


@dataclass(frozen=True)
class Summarized:
    report: Report
    inputs: Inputs  # already read and merged
    timeline: Timeline  # after the filters
    query: Query
    hints: Hints
    charts: ChartData | None


def run(
    inputs: Inputs,
    hints: Hints,
    *,
    by: str | None = None,
    filter: str | None = None,
    top: int | None = None,
    sort: str | None = None,
    ops: bool = False,
    with_charts: bool = False,
) -> Summarized:
    grouping = None if by is None else choose(By, by, "by")
    query = Query(filter=compile_filter(filter), by=grouping, ops=ops)
    order = ordering.Order.of(sort, top, ordering.SUMMARY_COLUMNS)
    inputs = replace(inputs, sources=[inputs.merged()])
    timeline = inputs.load()
    gathering = Gathering(query.filter) if with_charts else None
    summary, short = summarize(timeline, query, hints, gathering.questions if gathering else ())
    report = summary_page.report(summary, short, inputs.title, order)
    return Summarized(report, inputs, timeline, query, hints, gathering.data() if gathering else None)
