"""Fits a linear map from one rank's clock to another's, from the ends of collectives that both ran.

Starts are useless for this, since ranks arrive at different times. Ends are simultaneous on every rank, apart from the
tail of the transfer.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from kprof_trace.model import intervals
from kprof_trace.model.clocks import ClockFit
from kprof_trace.model.columns import FOREVER, Column, Ids, Mask, Rows, Times, hash_together
from kprof_trace.passes.align.participants import Participants
from kprof_trace.util.text import counted, duration

MIN_PAIRS = 3
# Even on one host, a collective's ends differ by several microseconds, always in the same direction.
BIAS_NS = 10_000
_TOLERANCES_NS = (10_000, 30_000, 100_000, 300_000, 1_000_000, 3_000_000)
_MAX_SCATTER_NS = 1_000_000
_MAX_DRIFT = 500e-6
_MIN_DRIFT_SPAN_NS = 10**9
_SEED_COLLECTIVES = 48
_MAX_CHANCE = 1e-4


class NoFitError(Exception):
    """No fit was found. The message says why."""


def fit(ours: Participants, theirs: Participants) -> ClockFit:
    """Return the fit from our clock to theirs. All-to-alls whose splits are unknown are the last resort."""
    sure = [side.take(side.evidence & ~side.may_be_uneven) for side in (ours, theirs)]
    try:
        return _fit(*sure)
    except NoFitError:
        if not (ours.may_be_uneven.any() and theirs.may_be_uneven.any()):
            raise
    line = _fit(ours, theirs)
    slack = line.error_ns or 0
    if len(_nearest(sure[0].key, line(sure[0].end), sure[1], slack)[0]):
        return line
    # No rank leaves before the other has arrived, so two ends differ by at most the longer duration.
    mine, other = _nearest(ours.key, line(ours.end), theirs, slack)
    lengths = np.maximum((ours.end - ours.start)[mine], (theirs.end - theirs.start)[other])
    bound = slack + int(lengths[ours.evidence[mine]].min(initial=FOREVER))
    if abs(line.offset_ns) <= bound:
        raise NoFitError("it shares only all-to-alls, whose ends may differ because their splits are uneven")
    return replace(line, error_ns=bound)


def _fit(ours: Participants, theirs: Participants) -> ClockFit:
    shared_keys = np.intersect1d(ours.key, theirs.key)
    ours, theirs = (side.take(side.evidence & np.isin(side.key, shared_keys)) for side in (ours, theirs))
    if (count := min(len(ours), len(theirs))) < MIN_PAIRS:
        raise NoFitError(
            f"it shares {counted(count, 'device collective')} of a kind whose ends coincide, and {MIN_PAIRS} are needed"
        )
    ours, theirs = (side.take(np.argsort(side.end, kind="stable")) for side in (ours, theirs))
    if (ours.sequence >= 0).sum() >= MIN_PAIRS and (theirs.sequence >= 0).sum() >= MIN_PAIRS:
        return _by_sequence(ours.take(ours.sequence >= 0), theirs.take(theirs.sequence >= 0))
    # Step numbers distinguish one step's collectives from the next one's, which are otherwise identical.
    if (ours.step >= 0).any() and (theirs.step >= 0).any():
        try:
            return _by_consensus(*(replace(side, key=hash_together(side.key, side.step)) for side in (ours, theirs)))
        except NoFitError:
            if not np.isin(ours.step[ours.step >= 0], theirs.step).any():
                raise NoFitError("it recorded other steps") from None
    return _by_consensus(ours, theirs)


def _by_sequence(ours: Participants, theirs: Participants) -> ClockFit:
    our_keys, their_keys = (hash_together(side.key, side.sequence) for side in (ours, theirs))
    _, mine, other = np.intersect1d(our_keys, their_keys, return_indices=True)
    if len(mine) < MIN_PAIRS:
        raise NoFitError(f"only {counted(len(mine), 'sequence number')} match")
    order = np.argsort(mine)
    return _checked(ours.end[mine[order]], theirs.end[other[order]])


def _by_consensus(ours: Participants, theirs: Participants) -> ClockFit:
    """Find the offset that makes most ends coincide in a window too short for drift, and then widen the window."""
    for seeds in _seed_windows(len(ours)):
        # Every offset that would make one of our seeds end together with a collective of the same key.
        offsets = np.sort(np.concatenate([theirs.end[theirs.key == ours.key[seed]] - ours.end[seed] for seed in seeds]))
        for tolerance in _TOLERANCES_NS if len(offsets) else ():
            best, rival_votes = _vote(offsets, tolerance)
            mine, other = _nearest(ours.key[seeds], ours.end[seeds] + best, theirs, 2 * tolerance)
            matches_everything = len(mine) == len(ours) == len(theirs) > rival_votes
            wins_clearly = len(mine) >= max(2 * rival_votes, rival_votes + 2)
            if len(mine) < MIN_PAIRS or not (matches_everything or wins_clearly):
                continue
            spread = int(np.ptp(theirs.end[other] - ours.end[seeds[mine]]))
            if _chance(len(mine), len(seeds), len(offsets), spread, int(np.ptp(theirs.end))) < _MAX_CHANCE:
                return _widened(ours, theirs, seeds[mine], other, tolerance)
        # Long, regular runs have many rival offsets. Two identical sequences may still agree, pair by pair.
        if len(ours) == len(theirs) > _SEED_COLLECTIVES and np.array_equal(ours.key, theirs.key):
            line, inliers = _robust_line(ours.end, theirs.end)
            if inliers.all() and (line.error_ns or 0) <= 3 * BIAS_NS:
                return line
    raise NoFitError("no one offset makes its collectives end with the others'")


def _seed_windows(count: int) -> list[Rows]:
    """Return the windows of collectives to try: all of a short run, or the middle and each end of a long one."""
    if count <= _SEED_COLLECTIVES:
        return [np.arange(count)]
    centres = (int(fraction * count) for fraction in (0.5, 0.1, 0.9))
    firsts = (max(min(centre - _SEED_COLLECTIVES // 2, count - _SEED_COLLECTIVES), 0) for centre in centres)
    return [np.arange(first, first + _SEED_COLLECTIVES) for first in firsts]


def _vote(offsets: Times, tolerance: int) -> tuple[int, int]:
    """Return the middle of the densest cluster of sorted offsets, and the size of the densest one elsewhere."""
    positions = np.arange(len(offsets))
    votes = np.searchsorted(offsets, offsets + 2 * tolerance, "right") - positions
    centres = offsets[np.minimum(positions + votes // 2, len(offsets) - 1)]
    best = int(centres[votes.argmax()])
    is_rival = np.abs(centres - best) > 3 * tolerance
    return best, int(votes[is_rival].max(initial=0))


def _chance(agreeing: int, seeds: int, offsets: int, spread: int, span: int) -> float:
    """Return the probability that unrelated collectives would agree this closely under any of the offsets tried."""
    hit = min((2 * spread + 1000) * offsets / seeds / max(span, 1), 1.0)
    return offsets * math.comb(seeds - 1, agreeing - 1) * hit ** (agreeing - 1)


def _widened(ours: Participants, theirs: Participants, mine: Rows, other: Rows, tolerance: int) -> ClockFit:
    """Grow the first pairs to the whole run. Each round looks twice as far, along the line fitted so far."""
    reach = max(int(ours.end[mine[-1]] - ours.end[mine[0]]), 10**7)
    centre = int(ours.end[mine[len(mine) // 2]])
    while True:
        line = _robust_line(ours.end[mine], theirs.end[other])[0]
        reach *= 2
        near = np.flatnonzero(np.abs(ours.end - centre) <= reach)
        slack = 3 * tolerance + (0 if line.drift else int(100e-6 * min(reach, 4 * _MIN_DRIFT_SPAN_NS)))
        found, partners = _nearest(ours.key[near], line(ours.end[near]), theirs, slack)
        if len(found) >= len(mine):
            mine, other = near[found], partners
        if len(near) == len(ours):
            break
    # At least a third of the collectives in the time that both traces cover must have found partners.
    moved = line(ours.end)
    first, last = max(moved[0], theirs.end[0]) - slack, min(moved[-1], theirs.end[-1]) + slack
    shared = min(int(((first <= times) & (times <= last)).sum()) for times in (moved, theirs.end))
    if 3 * len(mine) < shared:
        raise NoFitError(f"only {len(mine)} of {shared} collectives agree on an offset")
    _check_for_jump(ours.end, theirs.end, mine, other)
    return _checked(ours.end[mine], theirs.end[other])


def _check_for_jump(ends: Times, their_ends: Times, mine: Rows, other: Rows) -> None:
    """Raise if many collectives at either end match nothing on both sides, which means that a clock jumped."""
    before = min(int(mine[0]), int(other.min()))
    after = min(len(ends) - 1 - int(mine[-1]), len(their_ends) - 1 - int(other.max()))
    if max(before, after) >= max(2 * MIN_PAIRS, len(mine) // 4):
        raise NoFitError("its collectives agree on an offset for only a part of the run")


def _nearest(keys: Ids, times: Times, theirs: Participants, slack: int) -> tuple[Rows, Rows]:
    """Pair each time with the nearest of its key, if that is near enough and has no nearer partner."""
    other = intervals.nearest(theirs.key, theirs.end, keys, times)
    mine = np.flatnonzero(other >= 0)
    gaps = np.abs(theirs.end[other[mine]] - times[mine])
    closest_first = mine[np.argsort(gaps, kind="stable")][: int((gaps <= slack).sum())]
    _, first_claims = np.unique(other[closest_first], return_index=True)
    mine = np.sort(closest_first[first_claims])
    return mine, other[mine]


def _checked(ends: Times, their_ends: Times) -> ClockFit:
    line, inliers = _robust_line(ends, their_ends)
    residuals = np.abs(their_ends - line(ends))
    if np.median(residuals) > _MAX_SCATTER_NS or inliers.sum() < max(MIN_PAIRS, 0.75 * len(ends)):
        raise NoFitError(f"its {len(ends)} matched collectives disagree by up to {duration(residuals.max())}")
    return line


def _robust_line(ends: Times, their_ends: Times) -> tuple[ClockFit, Mask]:
    """Fit a line by medians, with drift only if it clearly exceeds the scatter. Return the inliers too."""
    origin, base = int(ends[0]), int(their_ends[0] - ends[0])
    times, gaps = (ends - origin).astype(float), (their_ends - ends - base).astype(float)
    drift, half = 0.0, len(ends) // 2
    if len(ends) >= 2 * MIN_PAIRS and times[-1] >= _MIN_DRIFT_SPAN_NS:
        slope = float(np.median((gaps[-half:] - gaps[:half]) / np.maximum(times[-half:] - times[:half], 1)))
        if abs(slope) <= _MAX_DRIFT and abs(slope) * times[-1] > max(8 * _scatter(gaps - slope * times), 2 * BIAS_NS):
            drift = slope
    offset = float(np.median(gaps - drift * times))
    residuals = np.abs(gaps - drift * times - offset)
    inliers = residuals <= max(10 * float(np.median(residuals)), 50 * BIAS_NS)
    error = round(float(residuals[inliers].max())) + BIAS_NS
    return ClockFit(base + round(offset), drift, origin, error, int(inliers.sum())), inliers


def _scatter(values: Column) -> float:
    return float(np.median(np.abs(values - np.median(values))))
