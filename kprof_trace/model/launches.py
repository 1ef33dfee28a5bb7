"""Joins device work to the host call that launched it, and to the step that owns it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kprof_trace.model import intervals
from kprof_trace.model.args import FLOAT
from kprof_trace.model.columns import FOREVER, Column, Table
from kprof_trace.model.kinds import Kind
from kprof_trace.model.part import Part, Step


@dataclass(frozen=True, eq=False)
class Launches(Table):
    """Pairs of rows: a device event, and the runtime call with its correlation id."""

    work: Column
    call: Column


def host_calls(part: Part) -> Column:
    calls = part.rows(Kind.RUNTIME)
    return calls.compress(part.map_tracks(lambda track: not track.on_device, bool)[part.events.track[calls]])


def find_launches(part: Part) -> Launches:
    """Ids repeat in some files, so the nearest earlier call wins; failing that, the nearest later one."""
    calls, call_ids = _correlated(part, host_calls(part))
    work, work_ids = _correlated(part, part.rows(Kind.WORK | Kind.WAIT))
    call_times, work_times = part.events.start[calls], part.events.start[work]
    found = intervals.latest(call_ids, call_times, work_ids, work_times)
    missed = np.flatnonzero(found < 0)
    if len(missed):
        later = np.flatnonzero(np.isin(call_ids, work_ids[missed]))
        ahead = intervals.earliest(call_ids[later], call_times[later], work_ids[missed], work_times[missed])
        found[missed] = intervals.pick(later, ahead)
    return Launches(work[found >= 0], calls[found[found >= 0]])


def _correlated(part: Part, rows: Column) -> tuple[Column, Column]:
    ids = part.arg("correlation", rows)
    return rows[ids.present], np.where(ids.types == FLOAT, ids.integers(), ids.values)[ids.present]


def launched_earlier(part: Part, launches: Launches) -> Column:
    """Return the work that was launched before the capture began: its id is below that of every recorded launch."""
    alone = np.ones(len(part.events), bool)
    alone[launches.work] = False
    work = part.rows(Kind.WORK)
    work, ids = _correlated(part, work[alone[work]])
    return work[ids < _correlated(part, launches.call)[1].min()] if len(work) and len(launches) else work[:0]


def issue_times(part: Part, launches: Launches) -> Column:
    """Return when the host asked for each event: its launch's start, or else its own."""
    times = part.events.start.copy()
    times[launched_earlier(part, launches)] = -FOREVER
    times[launches.work] = times[launches.call]
    return times


def step_indices(steps: Sequence[Step], times: Column) -> Column:
    """Return the index of the step that holds each time, or -1. A step's end belongs to the next."""
    start, end = (np.array([step[field] for step in steps], np.int64) for field in (1, 2))
    return intervals.around(np.zeros(len(steps)), start, end - 1, np.zeros(len(times)), times)
