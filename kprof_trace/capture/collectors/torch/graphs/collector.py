"""Marks the launch of each replay with its capture, from which enrichment then takes the kernels' owners."""

from __future__ import annotations

import numpy as np

from kprof_trace.capture.collectors.base import Collector, Converter
from kprof_trace.capture.collectors.torch.graphs.lookout import GraphLookout
from kprof_trace.capture.context import Context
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
        self._lookout.replays = []

    def drain(self) -> Converter:
        context, replays, self._lookout.replays = self.context, self._lookout.replays or [], None
        cells = [(tid, time, recorded.number if recorded else -1) for tid, time, recorded in replays]
        thread, time, number = np.array(cells, np.int64).reshape(-1, 3).T.copy()
        time, used = context.clock.from_raw(time), {recorded for _, _, recorded in replays if recorded}

        def convert(part: Part) -> Part:
            context.captures.clear()
            context.captures.update({recorded.number: recorded.capture for recorded in used})
            calls = part.in_time_order(part.having(Trait.STARTS_GRAPH, part.rows(Kind.RUNTIME)))
            tids = part.map_tracks(lambda track: track.thread or 0, np.int64)[part.events.track[calls]]
            found = np.full(len(calls), -1)
            for tid, own in groups(thread):
                found[tids == tid] = pick(number[own], _replay_of(part, calls[tids == tid], time[own]))
            return part.with_args(calls[found >= 0], {Field.CAPTURE: Arg.of(found[found >= 0])})

        return convert if used else lambda part: part

    def close(self) -> None:
        self._lookout.replays = None


def _replay_of(part: Part, calls: Rows, began: Times) -> Rows:
    """Return the call of `replay` that made each of a thread's launches. Native code may launch graphs too."""
    start, end = part.events.start[calls], part.events.end[calls]
    if len(calls) == len(began) and (began < start + _CLOCK_ERROR_NS).all():
        return np.arange(len(calls))
    latest = np.searchsorted(began, start + (end - start) // 2) - 1
    return np.where(run_starts(latest), latest, -1)
