"""Confidence intervals for how many times as long one command takes as another, from rounds of fresh processes.

A round gives one ratio, since its blocks share their two processes' luck. Ratios are averaged as logarithms.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from kprof_trace.analysis.compare import noise

_ERROR_RATE = 0.1  # half on each side
_PRIOR_PRECISION = 0.1  # it suits changes of about three standard deviations, which a few rounds can show
_LARGEST_MARGIN = 20  # as a logarithm. A wider interval says nothing


class Interval(NamedTuple):
    low: float
    estimate: float
    high: float

    @property
    def is_known(self) -> bool:
        return math.isfinite(self.high)

    def inverted(self) -> Interval:
        return Interval(1 / self.high, 1 / self.estimate, 1 / self.low if self.low else math.inf)


def at_any_look(ratios: Sequence[float]) -> Interval:
    """Return an interval that may be consulted after every round, and still errs on each side in only 5% of series.

    It is the confidence sequence of a t-test with a normal prior on the effect's size (Wang and Ramdas, "Anytime-valid
    t-tests and confidence sequences for Gaussian means with unknown variance"). It needs three rounds.
    """
    logarithms, count = list(map(math.log, ratios)), len(ratios)
    weight = count + _PRIOR_PRECISION
    root = (_ERROR_RATE**2 * _PRIOR_PRECISION / weight) ** (1 / count)
    room = root * weight - _PRIOR_PRECISION
    margin = math.sqrt(statistics.pvariance(logarithms) * weight * (1 - root) / room) if room > 0 else math.inf
    return _around(logarithms, margin)


def at_one_look(ratios: Sequence[float]) -> Interval:
    """Return Student's 95% interval, for a number of rounds that was chosen before they ran."""
    logarithms, count = list(map(math.log, ratios)), len(ratios)
    if count < 2:
        return _around(logarithms, math.inf)
    return _around(logarithms, float(noise.student(count - 1)) * statistics.stdev(logarithms) / math.sqrt(count))


def _around(logarithms: Sequence[float], margin: float) -> Interval:
    estimate, factor = (
        math.exp(statistics.fmean(logarithms)),
        math.exp(margin) if margin < _LARGEST_MARGIN else math.inf,
    )
    return Interval(estimate / factor, estimate, estimate * factor)
