"""The spans in which a recording marks that its trace does not show the job as it is."""

from __future__ import annotations

import numpy as np

from kprof_trace.model import intervals
from kprof_trace.model.columns import NO_ROWS, Mask, Rows, Times
from kprof_trace.model.part import Part
from kprof_trace.model.tables import step_bounds
from kprof_trace.model.tracks import Role, Track

TRACK = Track("", "kprof_trace", Role.ASYNC)
CONVERTING = "converting"  # an earlier part, beside the job, which takes the GIL or a core from it
GPU_UNSEEN = "GPU work not recorded"  # another tool had the GPU's records, or a dump took them before the work had run
_SLOWS_A_STEP = 0.01  # of its length


def rows(part: Part, name: str) -> Rows:
    if TRACK not in part.tracks:
        return NO_ROWS
    return part.named(np.flatnonzero(part.events.track == part.tracks.index(TRACK)), name.__eq__)


def time_converting(part: Part, start: Times, end: Times) -> Times:
    """Return how much of each of these intervals conversions cover."""
    own = rows(part, CONVERTING)
    return intervals.time_covered(part.events.start[own], part.events.end[own], start, end)


def slowed_steps(part: Part) -> Mask:
    start, end = step_bounds(part.steps)
    return np.asarray(time_converting(part, start, end) > _SLOWS_A_STEP * (end - start))
