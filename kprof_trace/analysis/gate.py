"""The verdict on one figure: passed, failed, or too uncertain to say."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from kprof_trace.analysis import figures, series
from kprof_trace.analysis.figures import Figures
from kprof_trace.analysis.losses import what_spoils
from kprof_trace.analysis.runs import SIDES, Grouping, Run
from kprof_trace.choices import Metric
from kprof_trace.errors import TraceError
from kprof_trace.model.columns import Column

_ROUNDING_NS = 1e-3


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    filter: re.Pattern[str]
    metric: Metric | None = None
    fail_above: float | None = None
    strict: bool = False


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Gate:
    metric: str
    before_ns: int
    after_ns: int
    change_percent: float | None
    noise_percent: float | None
    noise_from: str | None
    threshold_percent: float | None
    passed: bool  # whether the command exits 0
    verdict: str | None
    stall_period: int | None  # of stalls that recur on the after side alone, if they are regular
    stalls: int
    repeats_needed: int | None  # runs or steps on each side, as `noise_from` says, for the noise to be small enough


class Difference(NamedTuple):
    change: float
    noise: float  # NaN if it is unknown
    stalls: int = 0

    def verdict(self, allowed: float) -> Verdict:
        """It passes only if even the worst that the noise allows is within the threshold."""
        doubt = 0 if self.stalls or math.isnan(self.noise) else self.noise
        if self.change > max(allowed + doubt / 2, doubt) + _ROUNDING_NS:
            return Verdict.FAILED
        return Verdict.PASSED if self.change + self.noise <= allowed + _ROUNDING_NS else Verdict.INCONCLUSIVE


def between_steps(before: Column, after: Column) -> Difference:
    change = float(after.mean() - before.mean())
    return Difference(change, series.noise_between(before, after), series.count_stalls(before, after))


def judge(before: Sequence[Run], after: Sequence[Run], per_step: bool, options: CompareOptions) -> Gate:
    is_filtered = bool(options.filter.pattern)  # a filter picks kernels, and cannot narrow a step's time
    metric = options.metric or (Metric.STEP if per_step and not is_filtered else Metric.DEVICE)
    if metric == Metric.STEP and not per_step:
        raise TraceError("the metric 'step' needs steps in both traces: call step(), or use the metric 'device'")
    if metric == Metric.STEP:
        old, new, source_known = figures.of_step_times(before), figures.of_step_times(after), False
    else:
        old, new, source_known = _of_matching_calls(before, after, per_step, options.filter)
    if options.fail_above is not None:
        for side, runs, measured in zip(SIDES, (before, after), (old, new), strict=True):
            _refuse_if_spoilt(side, runs, measured, metric, per_step, options.filter)

    base, (noises, source) = float(old.value[0]), figures.noise_between(old, new)
    noise = float(noises[0]) if source != "calls" or source_known else math.nan
    found, steps = Difference(float(new.value[0]) - base, noise), (old.by_step.series(0), new.by_step.series(0))
    if source == "steps":
        found = between_steps(*steps)
    verdict, needed = None, None
    if options.fail_above is not None:
        allowed = base * options.fail_above / 100
        verdict = found.verdict(allowed)
        if verdict == Verdict.PASSED and source == "steps" and _fails_without_the_longest(*steps, options.fail_above):
            verdict = Verdict.INCONCLUSIVE
        elif verdict == Verdict.INCONCLUSIVE and source != "calls":
            repeats = min(side.by_run.count[0] if source == "runs" else side.by_step.count[0] for side in (old, new))
            needed = _repeats_needed(found, allowed, int(repeats))
    period = series.period_of(steps[1]) if source == "steps" and found.change > found.noise else None
    is_new_stall = period is not None and steps[1].max() > 2 * steps[0].max() and series.period_of(steps[0]) is None
    is_noise_known = not math.isnan(found.noise)
    return Gate(
        metric=metric.value,
        before_ns=round(base),
        after_ns=round(new.value[0]),
        change_percent=100 * found.change / base if base else None,
        noise_percent=100 * found.noise / base if base and is_noise_known else None,
        noise_from=source if is_noise_known else None,
        threshold_percent=options.fail_above,
        passed=verdict != Verdict.FAILED and not (options.strict and verdict == Verdict.INCONCLUSIVE),
        verdict=verdict and verdict.value,
        stall_period=period if is_new_stall else None,
        stalls=found.stalls,
        repeats_needed=needed,
    )


def _of_matching_calls(
    before: Sequence[Run], after: Sequence[Run], per_step: bool, wanted: re.Pattern[str]
) -> tuple[Figures, Figures, bool]:
    """Also returns whether all the calls have one name. Those of different names say nothing of each other's noise."""
    for grouping in Grouping if wanted.pattern else [Grouping.KERNELS]:
        if names := {name for run in (*before, *after) for name in run.names_in(grouping) if wanted.search(name)}:
            break
    old, new = (figures.measure(runs, grouping, dict.fromkeys(names, 0), per_step) for runs in (before, after))
    return old, new, len(names) == 1


def _refuse_if_spoilt(
    side: str, runs: Sequence[Run], measured: Figures, metric: Metric, per_step: bool, wanted: re.Pattern[str]
) -> None:
    """What is missing must not pass for a speed-up."""
    if metric == Metric.DEVICE and not measured.by_run.value.all():
        what = f"nothing that matches the filter {wanted.pattern!r}" if wanted.pattern else "no kernels or copies"
        raise TraceError(f"{'a run of ' if measured.value[0] else ''}the {side} side has {what} to put a gate on")
    causes = [what_spoils(run, metric, per_step) for run in runs]
    if measured.implausible[0]:
        causes.append("some of its durations cannot be right (implausible_duration)")
    if cause := next(filter(None, causes), None):
        raise TraceError(f"the gate can give no verdict, because of what the {side} side has lost: {cause}")


def _fails_without_the_longest(before: Column, after: Column, threshold: float) -> bool:
    """One huge step on each side, such as a checkpoint, can hide a slowdown of all the others."""
    if min(len(before), len(after)) < 3:
        return False
    old, new = (np.delete(side, side.argmax()) for side in (before, after))
    return between_steps(old, new).verdict(old.mean() * threshold / 100) == Verdict.FAILED


def _repeats_needed(found: Difference, allowed: float, repeats: int) -> int:
    """Noise falls with the square root of the repeats. This many would decide it, if the change stays as it is."""
    wanted = found.change if found.change > allowed else max(allowed - max(found.change, 0), allowed / 2)
    factor = (found.noise / wanted) ** 2 if wanted else math.inf
    return math.ceil(repeats * min(max(factor, 2), 100))
