"""Classifies each instant of a rank's time as compute, communication, waiting, copy or idle."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from kprof_trace import _native
from kprof_trace.model import intervals
from kprof_trace.model.columns import (
    Ids,
    Mask,
    Rows,
    Times,
    column,
    marked,
    reduce_by,
    spread,
)
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part


class Activity(IntEnum):
    """When several overlap, the lowest value wins. So communication counts only where no compute overlaps it."""

    COMPUTE = 0
    COMMUNICATION = 1
    WAITING = 2  # in a collective, a send or a receive, for a rank that has not arrived yet
    COPY = 3
    IDLE = 4


@dataclass(frozen=True, eq=False)
class ActivityIntervals(intervals.Intervals):
    activity: Ids = column(np.uint8)

    def time_in(self, activity: Activity, start: Times, end: Times) -> Times:
        """Return how much of each of these intervals is spent in an activity."""
        chosen = self.take(self.activity == activity)
        return intervals.time_covered(chosen.start, chosen.end, start, end)


@dataclass(frozen=True, eq=False)
class Communication(intervals.Intervals):
    """A host's send ends here when it was received, which may be long before its range does."""

    row: Rows = column(np.int64)
    arrival: Times = column(np.int64)  # of the last rank, or its start if a merge did not match it


def communication(part: Part, rows: Rows) -> Communication:
    """Return the times of these collectives."""
    events, ranges = part.events, part.parallel_ranges
    start, end = events.start[rows], events.end[rows]
    if not len(part.waits):
        return Communication.of(start, end, rows, start)
    arrival = start + np.maximum(spread(part.waits.row, part.waits.wait, len(events))[rows], 0)
    tail = reduce_by(np.maximum, ranges.row, ranges.tail, len(events))[rows]
    return Communication.of(start, np.maximum(end - tail, arrival), rows, arrival)


def of_part(part: Part, tracks: Mask | None = None) -> ActivityIntervals:
    """Return adjacent intervals that cover the time from the first work to the last, on all tracks or on these."""
    events = part.events
    work, collectives = (part.lacking(Trait.IMPLAUSIBLE, table.row) for table in (part.work, part.collectives))
    if tracks is not None:
        work, collectives = work[tracks[events.track[work]]], collectives[tracks[events.track[collectives]]]
    # In a CPU job, the ranges of a library such as Gloo are the communication.
    kinds = Kind.KERNEL if part.uses_accelerator else Kind.KERNEL | Kind.RANGE
    ran = communication(part, collectives[events.are(kinds, collectives)])
    copies = events.are(Kind.COPY | Kind.MEMSET, work)
    computing, copying = work[~copies & ~marked(ran.row, len(events))[work]], work[copies]
    # A host's message stays open until its wait(), so it does not hide that the rank waits for another.
    is_open = events.are(Kind.RANGE, ran.row) & np.isin(ran.row, part.parallel_ranges.messages.row)
    waiting, transfers = ActivityIntervals.of(ran.start, ran.arrival, Activity.WAITING), ran.take(~is_open)
    found = [
        ActivityIntervals.of(events.start[computing], events.end[computing], Activity.COMPUTE),
        ActivityIntervals.of(transfers.arrival, transfers.end, Activity.COMMUNICATION),
        waiting,
        ActivityIntervals.of(events.start[copying], events.end[copying], Activity.COPY),
    ]
    if is_open.any():
        opened = ActivityIntervals.of(ran.arrival[is_open], ran.end[is_open], Activity.COPY)
        rest = flattened(ActivityIntervals.concat([waiting, opened]))
        rest = rest.take(rest.activity == Activity.COPY)
        found.append(ActivityIntervals.of(rest.start, rest.end, Activity.COMMUNICATION))
    return flattened(ActivityIntervals.concat(found))


def flattened(found: ActivityIntervals, idle: int = Activity.IDLE) -> ActivityIntervals:
    """Resolve overlaps, fill gaps with idle time, and merge neighbours that have the same activity."""
    return ActivityIntervals(*_native.flatten(found.start, found.end, found.activity, idle))
