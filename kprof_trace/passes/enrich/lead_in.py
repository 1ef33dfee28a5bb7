"""Finds the lead-in: the time in which a GPU finishes work that was launched before the trace began.

Most profilers have no record of that work. All that shows is that a stream's first kernel starts long after its
launch, or that the first sync lasts long, with nothing in the trace to wait for.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kprof_trace.knowledge import blocking
from kprof_trace.knowledge.blocking import Waits
from kprof_trace.model import intervals
from kprof_trace.model.columns import FOREVER, NO_ROWS, Mask, Rows, Times, pick, reduce_by
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part

_LONG_NS = 500_000  # an idle stream starts a kernel far sooner than this
_HANDOFF_NS = 100_000  # something that ended this shortly before may be what was waited for
_MAX_WAITS_BEFORE = 4  # the wait begins within this many times its own length of the trace's start


class LeadIn(NamedTuple):
    work: Rows  # each is the first of its stream, and starts when that stream's lead-in ends
    calls: Rows  # syncs that return when the lead-in ends
    end: int  # or -FOREVER


def find(part: Part) -> LeadIn:
    events, work = part.events, part.lacking(Trait.IMPLAUSIBLE, part.rows(Kind.DEVICE_WORK))
    if not len(part.launches) or not len(work):
        return LeadIn(NO_ROWS, NO_ROWS, -FOREVER)
    first_start = reduce_by(np.minimum, events.track[work], events.start[work], len(part.tracks), FOREVER)
    firsts = work[events.start[work] == first_start[events.track[work]]]
    call = part.launch_calls()[firsts]
    firsts, call = firsts[call >= 0], call[call >= 0]
    # A copy's call may block until the stream is free. A launch that is slow is busy with something else.
    queued = np.where(events.are(Kind.COPY, firsts), events.start[call], events.end[call])
    held = firsts[_is_unexplained(part, work, queued, events.start[firsts])]

    # A sync that follows another of its kind is late for some other reason, since that one has seen the backlog out.
    calls = part.named(part.rows(Kind.RUNTIME), _is_sync)
    first_end = reduce_by(np.minimum, events.name[calls], events.end[calls], len(part.pool), FOREVER)
    calls = calls[events.start[calls] < first_end[events.name[calls]]]
    calls = calls[_is_unexplained(part, work, events.start[calls], events.end[calls])]
    return LeadIn(held, calls, int(np.append(events.start[held], events.end[calls]).max(initial=-FOREVER)))


def _is_sync(call: str) -> bool:
    waits = blocking.what_it_waits_for(call)
    return waits in (Waits.STREAM, Waits.EVENT, Waits.DEVICE) and not blocking.allocates(call)


def _is_unexplained(part: Part, work: Rows, since: Times, until: Times) -> Mask:
    """Mark the long waits at the trace's start for which no recorded work accounts."""
    events, length = part.events, until - since
    chosen: Mask = (length > _LONG_NS) & ((since - events.start.min()) // _MAX_WAITS_BEFORE <= length)
    if chosen.any():
        start, end = events.start[work], events.end[work]
        ends = np.sort(end)
        last_end = pick(ends, np.searchsorted(ends, until, "right") - 1)
        chosen &= (last_end < until - _HANDOFF_NS) & (2 * intervals.time_covered(start, end, since, until) < length)
    return chosen
