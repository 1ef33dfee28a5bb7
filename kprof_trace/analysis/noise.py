"""How large a difference chance alone could make: the half-width of a 95% confidence interval."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from kprof_trace.model.columns import Column

# Student's t at 97.5%, for 1 to 10 degrees of freedom.
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


@dataclass(frozen=True)
class Evidence:
    """One side's measurements of one figure."""

    runs: Column  # the figure, in each run
    steps: Column  # in each step of the first run; empty when figures are totals
    calls: Column  # the calls that the first run's figure sums
    weight: float = 1.0  # what one nanosecond of a call adds to the figure

    @property
    def value(self) -> float:
        return float(self.runs.mean())


@dataclass(frozen=True)
class Noise:
    size: float
    source: str


def noise_between(before: Evidence, after: Evidence) -> Noise | None:
    """Return the noise of the difference, from the widest kind of repetition that there is."""
    if max(len(before.runs), len(after.runs)) > 1:
        return Noise(_between_means(before.runs, after.runs), "runs")
    if min(len(before.steps), len(after.steps)) > 1:
        paired = _paired(before.steps, after.steps) / len(after.steps)
        return Noise(min(_between_means(before.steps, after.steps), paired), "steps")
    if min(len(before.calls), len(after.calls)) > 1:
        # Each call stands for the figure that there would be if all calls were like it.
        old, new = (side.calls * (len(side.calls) * side.weight) for side in (before, after))
        paired = _paired(before.calls * before.weight, after.calls * after.weight)
        return Noise(min(_between_means(old, new), paired), "calls")
    return None


def _t(freedom: float) -> float:
    return _T[max(int(freedom + 1e-9), 1) - 1] if freedom < len(_T) + 1 else 1.96 + 2.7 / freedom


def _between_means(before: Column, after: Column) -> float:
    """Welch's interval. A side measured once is taken to vary as the other does."""
    if min(len(before), len(after)) == 1:
        many = max(before, after, key=len)
        return _t(len(many) - 1) * float(many.std(ddof=1)) * math.sqrt(1 + 1 / len(many))
    parts = [(float(side.var(ddof=1)) / len(side), len(side) - 1) for side in (before, after)]
    variance = sum(part for part, _ in parts)
    if not variance:
        return 0.0
    return _t(variance**2 / sum(part**2 / freedom for part, freedom in parts)) * math.sqrt(variance)


def _paired(before: Column, after: Column) -> float:
    """The noise of a sum whose terms correspond. A kernel called on many shapes varies by design, not by chance."""
    if len(before) != len(after) or not before.sum():
        return math.inf
    residuals = after - before * (after.sum() / before.sum())
    return _t(len(before) - 1) * float(np.std(residuals, ddof=1)) * math.sqrt(len(before))
