"""The verdict of `kprof bench`."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from kprof_trace.analysis.compare.gate import Gate, GateVerdict, Significance
from kprof_trace.analysis.trials import intervals
from kprof_trace.analysis.trials.intervals import Interval
from kprof_trace.analysis.trials.rows import RoundRow

_NEGLIGIBLE = 0.03  # with no gate, a change that is known to be within this is measured no further


def interval_of(rounds: Sequence[RoundRow]) -> Interval:
    return intervals.at_any_look([one.after_ns / one.before_ns for one in rounds])


def is_clear(interval: Interval, threshold: float | None) -> bool:
    if threshold is not None:
        return _verdict(interval, threshold) is not GateVerdict.INCONCLUSIVE
    return _is_real(interval) or 1 - _NEGLIGIBLE < interval.low <= interval.high < 1 + _NEGLIGIBLE


def judge(rounds: Sequence[RoundRow], metric: str, threshold: float | None, strict: bool) -> Gate:
    """Return a gate with the keys of `compare`'s. Those that need a trace are null."""
    interval = interval_of(rounds)
    verdict = None if threshold is None else _verdict(interval, threshold)
    before = statistics.geometric_mean(one.before_ns for one in rounds)
    unknown: dict[str, Any] = dict.fromkeys(field.name for field in dataclasses.fields(Gate))
    return dataclasses.replace(
        Gate(**unknown),
        metric=metric,
        before_ns=round(before),
        after_ns=round(before * interval.estimate),
        change_percent=100 * (interval.estimate - 1),
        noise_percent=100 * (interval.high - interval.estimate) if interval.is_known else None,
        noise_from="runs" if interval.is_known else None,
        threshold_percent=threshold,
        passed=verdict in (None, GateVerdict.PASSED) or (verdict is GateVerdict.INCONCLUSIVE and not strict),
        verdict=verdict,
        stalls=0,
        change=Significance.REAL if _is_real(interval) else Significance.WITHIN_NOISE,
        steps_inferred=False,
        lacks_iterations=False,
    )


def _is_real(interval: Interval) -> bool:
    return interval.low > 1 or interval.high < 1


def _verdict(interval: Interval, threshold: float) -> GateVerdict:
    if interval.high <= 1 + threshold / 100:
        return GateVerdict.PASSED
    return GateVerdict.FAILED if interval.low > 1 + threshold / 100 else GateVerdict.INCONCLUSIVE
