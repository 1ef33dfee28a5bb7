"""The overview of a merged trace: one row for each rank, which says what it is doing.

It is drawn anew for each file and never read back, so it is in no table and no figure.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from kprof_trace.model import activity, training
from kprof_trace.model.activity import Activity, ActivityIntervals
from kprof_trace.model.args import Arg
from kprof_trace.model.columns import Amounts, run_starts
from kprof_trace.model.part import Part
from kprof_trace.model.tables import Events
from kprof_trace.model.timeline import Rank, Timeline
from kprof_trace.model.tracks import Role, Track
from kprof_trace.model.training import Pass

_MAX_EXACT = 2000  # slices in a row. Drawing every gap between kernels would triple their number
_CELLS = 400
# The two passes of training, and then each `Activity`. Perfetto takes a slice's colour from its name, and these differ.
_PASSES = {Pass.BACKWARD: "backward", Pass.FORWARD: "forward"}
_NAMES = (*_PASSES.values(), "compute", "communication", "waiting for ranks", "copy", "Idle")


def is_drawn(timeline: Timeline) -> bool:
    return len(timeline.ranks) > 1 and any(rank.alignment for rank in timeline.ranks)


class Row:
    def __init__(self, rank: Rank) -> None:
        self._track = Track("", " · ".join(filter(None, [rank.title, rank.replica])) or "Rank", Role.OVERVIEW)
        self._found = [ActivityIntervals.of()]

    def add(self, part: Part) -> None:
        found, work = activity.of_part(part), training.computing(part)
        work = work.take(work.of_pass != Pass.NEITHER)
        passes = ActivityIntervals.of(part.events.start[work.row], part.events.end[work.row], work.of_pass)
        self._found.append(_flattened([passes, replace(found, activity=found.activity + len(_PASSES))]))

    def part(self) -> Part:
        exact = _flattened(self._found)
        shown, counts = _coarsened(exact) if len(exact) > _MAX_EXACT else (exact, np.zeros(len(exact), np.int64))
        part = Part(tracks=(self._track,), is_enriched=True)
        names = np.array(list(map(part.pool.intern, _NAMES)), np.uint32)[shown.activity]
        part = replace(part, events=Events.of(shown.start, shown.end, names, part.pool.intern("overview")))
        return part.with_args(np.arange(len(shown)), {"gathered from": Arg.of(counts, counts > 0)})


def _flattened(found: list[ActivityIntervals]) -> ActivityIntervals:
    """Here an interval's activity is an index into the names."""
    return activity.flattened(ActivityIntervals.concat(found), len(_PASSES) + Activity.IDLE)


def _coarsened(exact: ActivityIntervals) -> tuple[ActivityIntervals, Amounts]:
    """Group the intervals by activity within each short cell of time. Totals stay exact, and long ones stay put.

    Returns the slices, and how many intervals each stands for, or 0 for one that is unchanged.
    """
    cell_ns = (exact.end[-1] - exact.start[0]) // _CELLS + 1
    length = exact.end - exact.start
    is_long = length >= cell_ns
    cell = np.cumsum(run_starts((exact.start - exact.start[0]) // cell_ns) | is_long | np.roll(is_long, 1))
    order = np.lexsort((exact.activity, cell))
    firsts = np.flatnonzero(run_starts(cell[order] * len(_NAMES) + exact.activity[order]))
    summed = np.add.reduceat(length[order], firsts)
    end = exact.start[0] + np.cumsum(summed)
    counts = np.diff(firsts, append=len(order)) * ~is_long[order[firsts]]
    return ActivityIntervals.of(end - summed, end, exact.activity[order[firsts]]), counts
