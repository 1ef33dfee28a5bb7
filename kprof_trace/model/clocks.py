"""Fits a line through pairs of readings of two clocks."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

from kprof_trace.model.timeline import ClockFit


def fit_line(pairs: Sequence[tuple[int, int]]) -> ClockFit:
    """Fit (from, to) readings by least squares, in exact arithmetic.

    The error is the largest residual. Two readings always fit, so theirs is unknown.
    """
    origin, count = min(source for source, _ in pairs), len(pairs)
    points = [(source - origin, target - source) for source, target in pairs]
    sum_x, sum_y = sum(x for x, _ in points), sum(y for _, y in points)
    spread = count * sum(x * x for x, _ in points) - sum_x * sum_x
    drift = Fraction(count * sum(x * y for x, y in points) - sum_x * sum_y, spread) if spread else Fraction(0)
    offset, slope = round((sum_y - drift * sum_x) / count), float(drift)
    error = max(abs(y - offset - round(x * slope)) for x, y in points) if count > 2 else None
    return ClockFit(offset, slope, origin, error, count)
