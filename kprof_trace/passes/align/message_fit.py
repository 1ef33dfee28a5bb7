"""Finds the offset between two ranks' clocks from the kernels of their sends and receives, as a pipeline has no others.

A send may end long before its receive, if the message fits in a buffer. But a receive never ends before its send, and
one that was waiting ends with it. So each direction bounds the offset from one side, and many messages reach the bound.
"""

from __future__ import annotations

import numpy as np

from kprof_trace.model.clocks import ClockFit
from kprof_trace.model.columns import Ids, Times, count_earlier_equals, group_ids, hash_together
from kprof_trace.passes.align.collective_fit import BIAS_NS, MIN_PAIRS
from kprof_trace.passes.align.participants import Participants

_TOGETHER_NS = 2 * BIAS_NS
_LEAST_TOGETHER = 0.1  # of a direction's messages, that must reach its bound


def fit(ours: Participants, our_rank: int, theirs: Participants, their_rank: int) -> ClockFit | None:
    """Return the fit from our clock to theirs, or None. Only messages that state their peer and their step count."""
    ours, theirs = (
        side.take(side.on_device & (side.peer == peer) & (side.step >= 0))
        for side, peer in ((ours, their_rank), (theirs, our_rank))
    )
    sent, received = (_end_differences(ours, theirs, direction) for direction in (1, -1))
    bounds = [sign * least for sign, own in ((1, sent), (-1, -received)) if (least := _reached_least(own)) is not None]
    if not bounds or abs(bounds[0] - bounds[-1]) > 2 * _TOGETHER_NS:
        return None
    offset = (bounds[0] + bounds[-1]) // 2
    # If the ranks numbered their steps differently, the offset would be a whole step.
    if 2 * abs(offset) * len(np.unique(ours.step)) > ours.end.max() - ours.start.min():
        return None
    return ClockFit(offset, error_ns=abs(bounds[0] - offset) + _TOGETHER_NS, samples=len(sent) + len(received))


def _end_differences(ours: Participants, theirs: Participants, direction: int) -> Times:
    """Return their end less ours, for each message that we send, or with -1 receive."""
    sides = ours.take(ours.direction == direction), theirs.take(theirs.direction == -direction)
    _, mine, other = np.intersect1d(_keys(sides[0]), _keys(sides[1]), return_indices=True)
    return np.asarray(sides[1].end[other] - sides[0].end[mine])


def _keys(own: Participants) -> Ids:
    """A message is known by its place among those of its step. A step that has lost one then matches none."""
    channel = group_ids(own.group, own.tag, own.step)[0]
    return hash_together(own.group, own.tag, own.step, count_earlier_equals(channel), np.bincount(channel)[channel])


def _reached_least(differences: Times) -> int | None:
    if not len(differences):
        return None
    together = int((differences <= differences.min() + _TOGETHER_NS).sum())
    return int(differences.min()) if together >= max(MIN_PAIRS, _LEAST_TOGETHER * len(differences)) else None
