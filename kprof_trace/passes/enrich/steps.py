"""Assigns each event to its step, and gives each step its true time.

A step owns the work that the host launched during it, whenever a device runs that. The host may be several steps ahead
of its devices, so its own durations say little. A step's time runs from the end of all the work launched before it to
the end of its own work.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kprof_trace.model import intervals
from kprof_trace.model.columns import FOREVER, Rows, Times, in_blocks, pick
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part
from kprof_trace.model.tables import Step, step_bounds
from kprof_trace.passes.enrich import lead_in, pacing


def assign(part: Part) -> Part:
    if not part.steps:
        return part
    part = with_owning_steps(part)
    return replace(part, steps=_with_queued_times(part))


def with_owning_steps(part: Part) -> Part:
    step = step_at(part.steps, part.events.start)
    launched = np.append(np.flatnonzero(part.events.have(Trait.LAUNCHED_EARLIER)), part.launches.row)
    step[launched] = step_at(part.steps, _issue_times(part, launched))
    # A range or a replay on a device belongs with the work under it.
    spans = part.rows(Kind.DEVICE_RANGE | Kind.GRAPH)
    first_work = _first_work_under(part, spans)
    step[spans[first_work >= 0]] = step[first_work[first_work >= 0]]
    step[part.replayed.row] = step[part.replayed.call]
    return part.with_events(step=step)


def step_at(steps: Sequence[Step], times: Times) -> Rows:
    """Return the index of the innermost step that contains each time, or -1. A step's end belongs to the next."""
    start, end = step_bounds(steps)
    # The answer changes only where a step starts or ends, so it is found once for each of those.
    changes = np.sort(np.concatenate([start, end]))
    from_each_change = intervals.around(np.zeros_like(start), start, end - 1, np.zeros_like(changes), changes)
    before_each_change = np.append(np.int32(-1), from_each_change)
    return in_blocks(lambda some: before_each_change[np.searchsorted(changes, some, "right")], times)


def _issue_times(part: Part, rows: Rows) -> Times:
    """Return when the host launched each event, or the event's own start if its launch is unknown."""
    events, call = part.events, part.launch_calls()[rows]
    own = np.where(events.have(Trait.LAUNCHED_EARLIER, rows), -FOREVER, events.start[rows])
    return np.where(call >= 0, events.start[call], own)


def _first_work_under(part: Part, spans: Rows) -> Rows:
    if not len(spans):
        return spans
    events, work = part.events, part.rows(Kind.DEVICE_WORK)
    device = part.device_numbers()[1]
    of_work, of_spans = device[events.track[work]], device[events.track[spans]]
    found = intervals.earliest(of_work, events.start[work], of_spans, events.start[spans])
    first = pick(work, found)
    return np.where(events.start[first] <= events.end[spans], first, -1)


def _with_queued_times(part: Part) -> tuple[Step, ...]:
    work = pacing.pacing_work(part)
    if not len(work):
        return part.steps
    issued = _issue_times(part, work)
    as_issued = np.argsort(issued, kind="stable")
    work, issued = work[as_issued], issued[as_issued]
    all_done = np.maximum.accumulate(part.events.end[work])  # when each event, and all before it, have ended
    busy_until = lead_in.find(part).end

    def queued_time(times: Times) -> Times:
        last_issued = np.searchsorted(issued, times) - 1
        done = np.where(last_issued >= 0, all_done[last_issued], times)
        return np.maximum(np.maximum(done, busy_until) - times, 0)

    start, end = step_bounds(part.steps)
    at_start, at_end = queued_time(start), queued_time(end)
    at_start[0] += min(_idle_from_profiler(part, work, at_start), max(at_end[0] - at_start[0], 0))
    queued = zip(part.steps, at_start.tolist(), at_end.tolist(), strict=True)
    return tuple(step._replace(queued_at_start=before, queued_at_end=after) for step, before, after in queued)


def _idle_from_profiler(part: Part, work: Rows, queued_at_start: Times) -> int:
    """Return how much of the first step's initial device idle time is an artefact of starting the profiler.

    Starting or flushing a profiler stalls the host, so the devices begin with an empty queue. In a job whose host runs
    ahead they would still have been busy with the previous step, as the second step shows.
    """
    events, step = part.events, part.events.step[work]
    if not ((step == 0).any() and (step == 1).any()):
        return 0
    idle, usual_idle = (
        max(int(events.start[work[step == index]].min()) - part.steps[index].start - int(queued_at_start[index]), 0)
        for index in (0, 1)
    )
    return min(max(idle - usual_idle, 0), int(queued_at_start[1]))
