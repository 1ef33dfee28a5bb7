"""The spans in which a recording converted an earlier part beside the job, and so took the GIL or a core from it."""

from __future__ import annotations

import numpy as np

from kprof_trace.model import intervals
from kprof_trace.model.columns import Mask, Times
from kprof_trace.model.part import Part
from kprof_trace.model.tracks import Role, Track

TRACK, NAME = Track("", "kprof_trace", Role.ASYNC), "converting"
_SLOWS_A_STEP = 0.01  # of its length


def time_in(part: Part, start: Times, end: Times) -> Times:
    """Return how much of each of these intervals such spans cover."""
    if TRACK not in part.tracks:
        return np.zeros(len(start), np.int64)
    rows = part.named(np.flatnonzero(part.events.track == part.tracks.index(TRACK)), NAME.__eq__)
    return intervals.time_covered(part.events.start[rows], part.events.end[rows], start, end)


def slowed_steps(part: Part) -> Mask:
    start, end = np.array([(step.start, step.end) for step in part.steps], np.int64).reshape(-1, 2).T
    return np.asarray(time_in(part, start, end) > _SLOWS_A_STEP * (end - start))
