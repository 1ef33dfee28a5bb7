"""Picks a rank's few steps that are far slower than the rest, and the usual ones to set them against."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kprof_trace.analysis import stalls
from kprof_trace.model.columns import Column
from kprof_trace.model.tables import Step

_FACTOR = 2  # times the median
_APART = 1.5  # times the slowest of the other steps, or else steps merely vary
_LEAST_EXTRA_NS = 1_000_000
_RARE_SHARE = 1 / 8
_USUAL_STEPS = 6


class Outliers(NamedTuple):
    times: dict[int, int]  # of the slow steps, by number and with the slowest first
    usual_ns: int  # the median of the others
    worst: Step
    usual: list[Step]  # the nearest to it
    is_unfinished: bool  # the worst was still under way at a dump


def find(steps: Sequence[Step], times: Column, unfinished: Step | None, was_saved_as_slow: bool) -> Outliers | None:
    """The first step is never one, since a profiler that has just started slows it."""
    if unfinished and len(steps) and unfinished.time > stalls.threshold(times.tolist()):
        steps, times = [*steps, unfinished], np.append(times, unfinished.time)
    if len(steps) < (2 if was_saved_as_slow else 3):
        return None
    order = np.argsort(-times[1:], kind="stable") + 1
    factor, apart = (1, 1) if was_saved_as_slow else (_FACTOR, _APART)
    for count in range(min(max(int(_RARE_SHARE * len(steps)), 1), len(order)), 0, -1):
        mildest, slowest_other = times[order[count - 1]], times[order[count]] if count < len(order) else 0
        if mildest <= apart * slowest_other:
            continue
        others = np.delete(np.arange(len(steps)), order[:count])
        usual_ns = float(np.median(times[others]))
        if mildest > max(factor * usual_ns, usual_ns + _LEAST_EXTRA_NS * (not was_saved_as_slow)):
            others = others[times[others] <= stalls.MILD_FACTOR * usual_ns]
            nearest = others[np.argsort(np.abs(others - order[0]), kind="stable")[:_USUAL_STEPS]]
            slow, worst = {steps[at].number: int(times[at]) for at in order[:count]}, steps[order[0]]
            return Outliers(slow, round(usual_ns), worst, [steps[at] for at in nearest], worst is unfinished)
    return None
