"""Finds the line from one rank's clock to another's, from the ends of collectives that both ran.

Starts say who came late, not what time it is. Ends are the same moment on every rank, give or
take the tail of the transfer.
"""

from __future__ import annotations

import math

import numpy as np

from kprof_trace.model import intervals
from kprof_trace.model.columns import Column, combine
from kprof_trace.model.communication import Collectives
from kprof_trace.model.timeline import ClockFit
from kprof_trace.text import counted, duration

MIN_PAIRS = 3
# Even on one host, one collective's ends lie several microseconds apart, and always the same way round.
_BIAS_NS = 10_000
_TOLERANCES_NS = (10_000, 30_000, 100_000, 300_000, 1_000_000, 3_000_000)
_MAX_SCATTER_NS = 1_000_000
_MAX_DRIFT = 500e-6
_MIN_DRIFT_SPAN_NS = 10**9
_SEED_COLLECTIVES = 48
_MAX_CHANCE = 1e-4


class NoFitError(Exception):
    """The message says what is wrong with the evidence."""


def fit(ours: Collectives, theirs: Collectives) -> ClockFit:
    """Return the fit from our clock to theirs."""
    ours, theirs = (
        side.take(side.evidence & np.isin(side.key, other.key)) for side, other in ((ours, theirs), (theirs, ours))
    )
    if min(len(ours), len(theirs)) < MIN_PAIRS:
        count = min(len(ours), len(theirs))
        raise NoFitError(
            f"it shares {counted(count, 'device collective')} of a kind whose ends coincide, and {MIN_PAIRS} are needed"
        )
    ours, theirs = (side.take(np.argsort(side.end, kind="stable")) for side in (ours, theirs))
    if (ours.sequence >= 0).sum() >= MIN_PAIRS and (theirs.sequence >= 0).sum() >= MIN_PAIRS:
        return _by_sequence(ours.take(ours.sequence >= 0), theirs.take(theirs.sequence >= 0))
    # Step numbers tell one step's collectives from the next one's, which look just the same.
    if (ours.step >= 0).any() and (theirs.step >= 0).any():
        try:
            return _by_consensus(combine(ours.key, ours.step), ours.end, combine(theirs.key, theirs.step), theirs.end)
        except NoFitError:
            if not np.isin(ours.step[ours.step >= 0], theirs.step).any():
                raise NoFitError("it recorded other steps") from None
    return _by_consensus(ours.key, ours.end, theirs.key, theirs.end)


def _by_sequence(ours: Collectives, theirs: Collectives) -> ClockFit:
    keys = (combine(side.key, side.sequence) for side in (ours, theirs))
    _, mine, other = np.intersect1d(next(keys), next(keys), return_indices=True)
    if len(mine) < MIN_PAIRS:
        raise NoFitError(f"only {counted(len(mine), 'sequence number')} match")
    order = np.argsort(mine)
    return _checked(ours.end[mine[order]], theirs.end[other[order]])


def _by_consensus(keys: Column, ends: Column, their_keys: Column, their_ends: Column) -> ClockFit:
    """Find the one offset under which many ends coincide, over a stretch too short for drift, and then widen it."""
    for middle in (0.5, 0.1, 0.9)[: 1 if len(keys) <= _SEED_COLLECTIVES else 3]:
        first = max(min(int(middle * len(keys)) - _SEED_COLLECTIVES // 2, len(keys) - _SEED_COLLECTIVES), 0)
        seeds = np.arange(first, min(first + _SEED_COLLECTIVES, len(keys)))
        offsets = np.sort(np.concatenate([their_ends[their_keys == keys[seed]] - ends[seed] for seed in seeds]))
        for tolerance in _TOLERANCES_NS if len(offsets) else ():
            # Support: how many of our collectives find a partner. Close neighbours must not vote twice.
            votes = np.searchsorted(offsets, offsets + 2 * tolerance, "right") - np.arange(len(offsets))
            centres = offsets[np.minimum(np.arange(len(offsets)) + votes // 2, len(offsets) - 1)]
            best = int(centres[votes.argmax()])
            rivals = np.abs(centres - best) > 3 * tolerance
            rival = int(votes[rivals].max(initial=0))
            mine, other = _nearest(keys[seeds], ends[seeds] + best, their_keys, their_ends, 2 * tolerance)
            complete = len(mine) == len(keys) == len(their_keys) > rival
            if len(mine) < MIN_PAIRS or not (complete or len(mine) >= max(2 * rival, rival + 2)):
                continue
            spread = int(np.ptp(their_ends[other] - ends[seeds[mine]]))
            if _chance(len(mine), len(seeds), len(offsets), spread, int(np.ptp(their_ends))) < _MAX_CHANCE:
                return _widened(keys, ends, their_keys, their_ends, seeds[mine], other, tolerance)
        if len(keys) == len(their_keys) > _SEED_COLLECTIVES and np.array_equal(keys, their_keys):
            line, inliers = _robust_line(ends, their_ends)
            if inliers.all() and (line.error_ns or 0) <= 3 * _BIAS_NS:
                return line
    raise NoFitError("no one offset makes its collectives end with the others'")


def _chance(agreeing: int, seeds: int, offsets: int, spread: int, span: int) -> float:
    """Return how often unrelated collectives would agree this closely, under any of the offsets tried."""
    hit = min((2 * spread + 1000) * offsets / seeds / max(span, 1), 1.0)
    return offsets * math.comb(seeds - 1, agreeing - 1) * hit ** (agreeing - 1)


def _widened(
    keys: Column, ends: Column, their_keys: Column, their_ends: Column, mine: Column, other: Column, tolerance: int
) -> ClockFit:
    reach = max(int(ends[mine[-1]] - ends[mine[0]]), 10**7)
    centre = int(ends[mine[len(mine) // 2]])
    while True:
        line = _robust_line(ends[mine], their_ends[other])[0]
        reach *= 2
        near = np.flatnonzero(np.abs(ends - centre) <= reach)
        slack = 3 * tolerance + (0 if line.drift else int(100e-6 * min(reach, 4 * _MIN_DRIFT_SPAN_NS)))
        found, partners = _nearest(keys[near], line(ends[near]), their_keys, their_ends, slack)
        if len(found) >= len(mine):
            mine, other = near[found], partners
        if len(near) == len(ends):
            break
    # Of the collectives in the time that both traces cover, a fair share must have found partners.
    moved = line(ends)
    first, last = max(moved[0], their_ends[0]) - slack, min(moved[-1], their_ends[-1]) + slack
    shared = min(int(((first <= times) & (times <= last)).sum()) for times in (moved, their_ends))
    if 3 * len(mine) < shared:
        raise NoFitError(f"only {len(mine)} of {shared} collectives agree on an offset")
    _refuse_a_jump(ends, their_ends, mine, other)
    return _checked(ends[mine], their_ends[other])


def _refuse_a_jump(ends: Column, their_ends: Column, mine: Column, other: Column) -> None:
    """A long run at either end that matches nothing on both sides means that a clock jumped."""
    before = min(int(mine[0]), int(other.min()))
    after = min(len(ends) - 1 - int(mine[-1]), len(their_ends) - 1 - int(other.max()))
    if max(before, after) >= max(2 * MIN_PAIRS, len(mine) // 4):
        raise NoFitError("its collectives agree on an offset for only a part of the run")


def _nearest(keys: Column, times: Column, their_keys: Column, their_times: Column, slack: int) -> tuple[Column, Column]:
    """Pair each time with the nearest of its key, if that is near enough and has no nearer partner."""
    other = intervals.nearest(their_keys, their_times, keys, times)
    mine = np.flatnonzero(other >= 0)
    gaps = np.abs(their_times[other[mine]] - times[mine])
    mine = mine[np.argsort(gaps, kind="stable")][: int((gaps <= slack).sum())]
    mine = np.sort(mine[np.unique(other[mine], return_index=True)[1]])
    return mine, other[mine]


def _checked(ends: Column, their_ends: Column) -> ClockFit:
    line, inliers = _robust_line(ends, their_ends)
    residuals = np.abs(their_ends - line(ends))
    if np.median(residuals) > _MAX_SCATTER_NS or inliers.sum() < max(MIN_PAIRS, 0.75 * len(ends)):
        raise NoFitError(f"its {len(ends)} matched collectives disagree by up to {duration(residuals.max())}")
    return line


def _robust_line(ends: Column, their_ends: Column) -> tuple[ClockFit, Column]:
    """Fit by medians. Drift is fitted only where it stands clear of the scatter. Returns the inliers too."""
    origin, base = int(ends[0]), int(their_ends[0] - ends[0])
    times, gaps = (ends - origin).astype(float), (their_ends - ends - base).astype(float)
    drift, half = 0.0, len(ends) // 2
    if len(ends) >= 2 * MIN_PAIRS and times[-1] >= _MIN_DRIFT_SPAN_NS:
        slope = float(np.median((gaps[-half:] - gaps[:half]) / np.maximum(times[-half:] - times[:half], 1)))
        if abs(slope) <= _MAX_DRIFT and abs(slope) * times[-1] > max(8 * _scatter(gaps - slope * times), 2 * _BIAS_NS):
            drift = slope
    offset = float(np.median(gaps - drift * times))
    residuals = np.abs(gaps - drift * times - offset)
    inliers = residuals <= max(10 * float(np.median(residuals)), 50 * _BIAS_NS)
    error = round(float(residuals[inliers].max())) + _BIAS_NS
    return ClockFit(base + round(offset), drift, origin, error, int(inliers.sum())), inliers


def _scatter(values: Column) -> float:
    return float(np.median(np.abs(values - np.median(values))))
