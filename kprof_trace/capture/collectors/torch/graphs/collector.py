"""Gives one number to the runtime's calls that capture and launch a graph, by which enrichment then joins them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kprof_trace.capture.collectors.base import Collector, Converter
from kprof_trace.capture.collectors.torch.graphs.lookout import GraphCall, GraphLookout
from kprof_trace.capture.collectors.torch.native.threads import cupti_id
from kprof_trace.capture.context import Context
from kprof_trace.knowledge import runtimes
from kprof_trace.model.args import Arg
from kprof_trace.model.columns import Rows, Times, groups, pick, run_starts
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part

_CLOCK_ERROR_NS = 1_000_000  # between the profiler's clock and ours, at most


class GraphCollector(Collector):
    provides = ("captures of graphs",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._lookout: GraphLookout = context.collectors[GraphLookout]

    def resume(self) -> None:
        self._lookout.calls = []

    def drain(self) -> Converter:
        captures, calls, self._lookout.calls = self.context.captures, self._lookout.calls or [], None
        times = self.context.clock.from_raw(np.array([call.time for call in calls], np.int64)).tolist()
        calls = [call._replace(time=time) for call, time in zip(calls, times, strict=True)]

        def convert(part: Part) -> Part:
            replays, rows = [call for call in calls if call.replays], part.rows(Kind.RUNTIME)
            captures.clear()
            captures.update({graph.number: graph.recorded.capture for *_, graph in replays if graph.recorded})
            part = _numbered(part, part.having(Trait.STARTS_GRAPH, rows), replays)
            begins = part.named(rows, runtimes.BEGINS_CAPTURE.match)
            return _numbered(part, begins, [call for call in calls if not call.replays])

        return convert if calls else lambda part: part

    def close(self) -> None:
        self._lookout.calls = None


def _numbered(part: Part, rows: Rows, calls: Sequence[GraphCall]) -> Part:
    """Give the runtime's calls the numbers of the graphs whose methods made them."""
    # A thread that has run no operator, and has ended, is known only by CUPTI's id for it.
    ident_of = {key: call.ident for call in calls for key in (cupti_id(call.ident), call.tid)}
    rows = part.in_time_order(rows)
    threads = part.map_tracks(lambda track: ident_of.get(track.thread or 0, 0), np.uint64)[part.events.track[rows]]
    time, number = np.array([(call.time, call.graph.number) for call in calls], np.int64).reshape(-1, 2).T
    found = np.full(len(rows), -1)
    for ident, own in groups(np.array([call.ident for call in calls], np.uint64)):
        found[threads == ident] = pick(number[own], _caller_of(part, rows[threads == ident], time[own]))
    return part.with_args(rows[found >= 0], {Field.CAPTURE: Arg.of(found[found >= 0])})


def _caller_of(part: Part, rows: Rows, began: Times) -> Rows:
    """Return which of a thread's calls of a method made each of these. Native code may use graphs too."""
    start, end = part.events.start[rows], part.events.end[rows]
    if len(rows) == len(began) and (began < start + _CLOCK_ERROR_NS).all():
        return np.arange(len(rows))
    latest = np.searchsorted(began, start + (end - start) // 2) - 1
    return np.where(run_starts(latest), latest, -1)
