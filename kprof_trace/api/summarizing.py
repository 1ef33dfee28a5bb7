"""Says where the time went."""

from __future__ import annotations

from dataclasses import dataclass

from kprof_trace.analysis.hints import Hints
from kprof_trace.analysis.summary.question import Query, ask
from kprof_trace.analysis.summary.summary import Summarizing
from kprof_trace.api.inputs import Inputs
from kprof_trace.model.timeline import Timeline
from kprof_trace.passes.enrich import inferred_steps
from kprof_trace.report import ordering, summary_page
from kprof_trace.report.base import Report
from kprof_trace.util.choices import By, choose
from kprof_trace.util.text import compile_filter


@dataclass(frozen=True)
class Request:
    query: Query
    order: ordering.Order

    @classmethod
    def of(
        cls,
        by: str | None = None,
        filter: str | None = None,
        top: int | None = None,
        sort: str | None = None,
        ops: bool = False,
    ) -> Request:
        query = Query(filter=compile_filter(filter), by=None if by is None else choose(By, by, "by"), ops=ops)
        return cls(query, ordering.Order.of(sort, top, ordering.SUMMARY_COLUMNS))

    def report(self, asked: Summarizing, timeline: Timeline, title: str) -> Report:
        return summary_page.report(*asked.result(timeline.notes), title, self.order)


def run(inputs: Inputs, hints: Hints, request: Request) -> Report:
    timeline, summary = inferred_steps.added(inputs.load()), Summarizing(request.query)
    ask(summary.questions, timeline, hints)
    return request.report(summary, timeline, inputs.title)
