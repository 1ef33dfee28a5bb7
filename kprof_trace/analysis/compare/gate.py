"""The verdict on one metric: passed, failed, or inconclusive."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean
from typing import NamedTuple

import numpy as np

from kprof_trace.analysis import stalls
from kprof_trace.analysis.compare import metrics, series, whole_job, workloads
from kprof_trace.analysis.compare.dropped_events import blocking_problem
from kprof_trace.analysis.compare.metrics import Metrics
from kprof_trace.analysis.compare.noise import Measurements, between_runs
from kprof_trace.analysis.compare.runs import SIDES, Grouping, Run, matching_names
from kprof_trace.analysis.compare.whole_job import JudgedCalls, WholeJob
from kprof_trace.errors import TraceError
from kprof_trace.model.columns import Column, marked
from kprof_trace.util.choices import By, Metric

DEFAULT_THRESHOLD = 5.0  # percent, where a threshold is needed and the user gave none
_ROUNDING_NS = 1e-3


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    filter: re.Pattern[str]
    metric: Metric | None = None
    fail_above: float | None = None
    strict: bool = True
    noise_floor_ns: float | None = None
    by: By | None = None

    @property
    def threshold(self) -> float:
        return DEFAULT_THRESHOLD if self.fail_above is None else self.fail_above


class GateVerdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"


class HiddenSlowdown(StrEnum):
    """What got slower, although the mean step did not."""

    ORDINARY_STEPS = "ordinary steps"
    SLOWEST_RANK = "slowest rank"
    UNJUDGED_TIME = "unjudged time"
    MORE_STEPS = "more steps"
    UNJUDGED_PHASE = "unjudged phase"
    BETWEEN_BATCHES = "between batches"


class WhyTotals(StrEnum):
    """Why whole traces are compared, though both sides have steps."""

    UNLIKE_STEPS = "unlike steps"
    FILTER_OUTSIDE_STEPS = "filter outside steps"


class Significance(StrEnum):
    """Whether the change is real."""

    REAL = "real"
    WITHIN_NOISE = "within noise"
    UNCONFIRMED = "unconfirmed"  # one run on each side cannot show how processes vary
    NOT_COMPARABLE = "not comparable"


@dataclass(frozen=True, kw_only=True)
class Gate:
    metric: str
    phase: str | None = None  # that the figures are of, if the metric is the time for each token
    before_ns: int
    after_ns: int
    change_percent: float | None = None
    noise_percent: float | None = None
    noise_from: str | None = None
    threshold_percent: float | None = None
    passed: bool  # whether the command exits 0
    verdict: str | None = None
    stall_period: int | None = None  # of stalls that recur on the after side alone, if they are regular
    stalls: int = 0
    repeats_needed: int | None = (
        None  # runs or steps on each side, as `noise_from` says, for the noise to be small enough
    )
    hidden_slowdown: str | None = None  # what is slower, though the mean passes
    change: str
    steps_inferred: bool = False
    different_work: str | None = None  # how the sides differ
    lacks_iterations: bool = False  # nothing repeats, and the user did not ask for totals
    why_totals: str | None = None
    before_steps: float | None = None  # these six are means over a side's runs
    after_steps: float | None = None
    before_total_ns: int | None = None
    after_total_ns: int | None = None
    before_unjudged_ns: int | None = None  # the part of the total that is in no counted step
    after_unjudged_ns: int | None = None


class Difference(NamedTuple):
    change: float
    noise: float  # NaN if it is unknown
    stalls: int = 0

    def verdict(self, allowed: float) -> GateVerdict:
        """Pass only if even the upper end of the confidence interval is within the threshold."""
        margin = 0 if self.stalls or math.isnan(self.noise) else self.noise
        if self.change > max(allowed + margin / 2, margin) + _ROUNDING_NS:
            return GateVerdict.FAILED
        return GateVerdict.PASSED if self.change + self.noise <= allowed + _ROUNDING_NS else GateVerdict.INCONCLUSIVE


def between_steps(before: Column, after: Column) -> Difference:
    change = float(after.mean() - before.mean())
    return Difference(change, series.noise_between(before, after), stalls.count_new(before, after))


class _Side(NamedTuple):
    runs: Sequence[Run]
    measured: Metrics
    steps: list[Column]  # the metric in each step, for each run


class _Ruling(NamedTuple):
    verdict: GateVerdict | None = None
    repeats_needed: int | None = None
    hidden: HiddenSlowdown | None = None


def why_totals(before: Sequence[Run], after: Sequence[Run], options: CompareOptions) -> WhyTotals | None:
    """Return why metrics per step would mislead, if they would. Every run has steps."""
    if options.metric == Metric.STEP:
        return None
    if options.filter.pattern:
        judged = _judged_calls([*before, *after], options)
        if any(_are_all_outside_steps(run, *judged) for run in (*before, *after)):
            return WhyTotals.FILTER_OUTSIDE_STEPS
    return WhyTotals.UNLIKE_STEPS if workloads.are_steps_unlike(before, after) else None


def _are_all_outside_steps(run: Run, grouping: Grouping, names: set[str]) -> bool:
    calls, wanted = run.calls(grouping), [run.names[name] for name in names.intersection(run.names_in(grouping))]
    is_counted = marked(calls.name[run.are_counted(calls.step)], len(run.names))
    return bool(wanted) and not is_counted[wanted].any()


def judge(
    before: Sequence[Run], after: Sequence[Run], per_step: bool, options: CompareOptions, why: WhyTotals | None = None
) -> Gate:
    is_filtered = bool(options.filter.pattern)  # a filter picks kernels, and cannot narrow a step's time
    metric = options.metric or (Metric.DEVICE if is_filtered else Metric.STEP if per_step else Metric.ELAPSED)
    if metric == Metric.STEP and not per_step:
        raise TraceError("the metric 'step' needs steps in both traces: call step(), or use the metric 'elapsed'")
    judged = _judged_calls([*before, *after], options)
    old, new = (_measured(runs, metric, *judged, per_step) for runs in (before, after))
    found, source = _difference(old, new, len(judged.names))
    if options.noise_floor_ns is not None and not found.noise >= options.noise_floor_ns:
        found, source = Difference(found.change, options.noise_floor_ns), "floor"
    mismatch = workloads.mismatch(before, after, per_step)
    lacks_iterations = metric == Metric.ELAPSED and options.metric is None
    job, beyond = None, _Ruling()
    if per_step and metric != Metric.ELAPSED:
        job = whole_job.measure(before, after, judged if metric == Metric.DEVICE else None)
        beyond = _rule_beyond_steps(job, found.change * fmean(len(run.step_times) for run in before), options.threshold)
    ruling = _Ruling(hidden=beyond.hidden)
    if options.fail_above is not None:
        for label, side in zip(SIDES, (old, new), strict=True):
            _refuse_if_incomplete(label, side, metric, per_step, options.filter)
        _refuse_if_a_rank_is_missing(before, after)
        ruling = _rule(old, new, found, source, metric, options.fail_above)
        if beyond.verdict and ruling.verdict != GateVerdict.FAILED:
            ruling = beyond
        if (mismatch and not mismatch.lines_up) or (
            (mismatch or lacks_iterations) and ruling.verdict != GateVerdict.FAILED
        ):
            ruling = _Ruling(GateVerdict.INCONCLUSIVE, hidden=beyond.hidden)
    base, is_noise_known = float(old.measured.value[0]), not math.isnan(found.noise)
    are_unlike = why == WhyTotals.UNLIKE_STEPS
    is_ratio_known = base and not (metric == Metric.STEP and mismatch and workloads.are_steps_unlike(before, after))
    is_comparable = not mismatch and beyond.hidden != HiddenSlowdown.MORE_STEPS
    steps = [fmean(run.step_count for run in side) if per_step or are_unlike else None for side in (before, after)]
    return Gate(
        metric=metric.value,
        before_ns=round(base),
        after_ns=round(new.measured.value[0]),
        change_percent=100 * found.change / base if is_ratio_known else None,
        noise_percent=100 * found.noise / base if is_ratio_known and is_noise_known else None,
        noise_from=source if is_noise_known else None,
        threshold_percent=options.fail_above,
        passed=passes(ruling.verdict, options),
        verdict=ruling.verdict and ruling.verdict.value,
        stall_period=_new_period(old, new) if source == "steps" and found.change > found.noise else None,
        stalls=found.stalls,
        repeats_needed=ruling.repeats_needed,
        hidden_slowdown=ruling.hidden and ruling.hidden.value,
        change=significance(found, len(before) + len(after), is_comparable).value,
        steps_inferred=per_step and any(run.are_steps_inferred for run in (*before, *after)),
        different_work=mismatch.detail if mismatch else None,
        lacks_iterations=lacks_iterations,
        why_totals=why.value if why else None,
        before_steps=steps[0],
        after_steps=steps[1],
        before_total_ns=round(job.total[0]) if job else None,
        after_total_ns=round(job.total[1]) if job else None,
        before_unjudged_ns=round(job.unjudged[0]) if job else None,
        after_unjudged_ns=round(job.unjudged[1]) if job else None,
    )


def passes(verdict: GateVerdict | None, options: CompareOptions) -> bool:
    return verdict != GateVerdict.FAILED and not (options.strict and verdict == GateVerdict.INCONCLUSIVE)


def significance(found: Difference, run_count: int, is_comparable: bool) -> Significance:
    if not is_comparable:
        return Significance.NOT_COMPARABLE
    if abs(found.change) <= found.noise + _ROUNDING_NS and not found.stalls:
        return Significance.WITHIN_NOISE
    return Significance.REAL if run_count > len(SIDES) else Significance.UNCONFIRMED


def _measured(runs: Sequence[Run], metric: Metric, grouping: Grouping, names: set[str], per_step: bool) -> _Side:
    if metric == Metric.STEP:
        steps = [run.step_times for run in runs]
        return _Side(runs, metrics.of_one([own.mean() for own in steps], steps[0]), steps)
    if metric == Metric.ELAPSED:
        return _Side(runs, metrics.of_one([run.elapsed for run in runs], []), [])
    as_one = dict.fromkeys(names, 0)
    steps = [metrics.measure([run], grouping, as_one, per_step).by_step.series(0) for run in runs if per_step]
    return _Side(runs, metrics.measure(runs, grouping, as_one, per_step), steps)


def _difference(old: _Side, new: _Side, name_count: int) -> tuple[Difference, str]:
    """Return the difference, and whether its noise comes from runs, steps or calls."""
    noises, source = metrics.noise_between(old.measured, new.measured)
    if source == "steps":
        return between_steps(old.steps[0], new.steps[0]), source
    change = float(new.measured.value[0] - old.measured.value[0])
    if source == "calls" and name_count != 1:  # calls of different names say nothing of each other's noise
        return Difference(change, math.nan), source
    return Difference(change, float(noises[0]) + _unequal_length_error(old.steps + new.steps)), source


def _rule(old: _Side, new: _Side, found: Difference, source: str, metric: Metric, threshold: float) -> _Ruling:
    allowed = float(old.measured.value[0]) * threshold / 100
    verdict = found.verdict(allowed)
    if verdict == GateVerdict.PASSED and old.steps and (hidden := _what_the_mean_hides((old, new), metric, threshold)):
        return _Ruling(GateVerdict.INCONCLUSIVE, hidden=hidden)
    if verdict == GateVerdict.INCONCLUSIVE and source in ("runs", "steps"):
        repeats = min(len(side.runs if source == "runs" else side.steps[0]) for side in (old, new))
        return _Ruling(verdict, _repeats_needed(found, allowed, repeats))
    return _Ruling(verdict)


def _rule_beyond_steps(job: WholeJob, steps_growth: float, threshold: float) -> _Ruling:
    """Judge the time that the steps leave out. A ruling with no verdict leaves the decision to the steps.

    `steps_growth` is what the change in the steps adds to the whole job.
    """
    allowed = job.total[0] * threshold / 100 + _ROUNDING_NS
    if job.may_be_layers and job.total[1] - job.total[0] > allowed:
        return _Ruling(GateVerdict.INCONCLUSIVE, hidden=HiddenSlowdown.MORE_STEPS)
    # Two slowdowns that are each within the threshold may exceed it together. Faster steps do not offset one.
    if job.growth <= (allowed - steps_growth if 0 < steps_growth <= allowed else allowed):
        return _Ruling()
    net = Difference(job.growth + min(steps_growth, 0), job.unjudged_noise)
    is_sure = job.is_inferred and not math.isnan(net.noise) and net.verdict(allowed) == GateVerdict.FAILED
    return _Ruling(GateVerdict.FAILED if is_sure else GateVerdict.INCONCLUSIVE, hidden=HiddenSlowdown.UNJUDGED_TIME)


def _new_period(old: _Side, new: _Side) -> int | None:
    before, after = old.steps[0], new.steps[0]
    return series.period_of(after) if after.max() > 2 * before.max() and series.period_of(before) is None else None


def _judged_calls(runs: Sequence[Run], options: CompareOptions) -> JudgedCalls:
    """Return the first of these that the filter matches: the user's groups, kernels, operators and annotations."""
    tried = [Grouping.INNERMOST_GROUPS, Grouping.KERNELS, Grouping.OPERATORS, Grouping.ANNOTATIONS]
    for grouping in tried if options.filter.pattern else [Grouping.KERNELS]:
        if names := matching_names(runs, grouping, options.filter):
            break
    return JudgedCalls(grouping, names)


def _refuse_if_incomplete(label: str, side: _Side, metric: Metric, per_step: bool, wanted: re.Pattern[str]) -> None:
    """Raise TraceError if events are missing, because that would look like a speed-up."""
    if metric != Metric.STEP and not side.measured.by_run.value.all():
        what = f"nothing that matches the filter {wanted.pattern!r}" if wanted.pattern else "no kernels or copies"
        raise TraceError(f"{'a run of ' if side.measured.value[0] else ''}the {label} side has {what} to put a gate on")
    causes = [blocking_problem(run, metric, per_step) for run in side.runs]
    if side.measured.implausible[0]:
        causes.append("some of its durations cannot be right (implausible_duration)")
    _refuse_for(label, causes)


def refuse_if_batches_lack_events(before: Sequence[Run], after: Sequence[Run]) -> None:
    for label, runs in zip(SIDES, (before, after), strict=True):
        _refuse_for(label, [blocking_problem(run, Metric.STEP, run.has_steps) for run in runs])
    _refuse_if_a_rank_is_missing(before, after)


def _refuse_for(label: str, causes: Sequence[str | None]) -> None:
    if cause := next(filter(None, causes), None):
        raise TraceError(f"the gate can give no verdict, because of what the {label} side has lost: {cause}")


def _refuse_if_a_rank_is_missing(before: Sequence[Run], after: Sequence[Run]) -> None:
    """Raise TraceError if a run lacks a rank that another has, because that rank may be the slow one."""
    for side, runs in zip(SIDES, (before, after), strict=True):
        for run in runs:
            most = max(len(other.ranks) for other in (*before, *after) if other.world_size == run.world_size)
            if run.world_size and len(run.ranks) < most:
                cause = f"a run of the {side} side has {len(run.ranks)} of the {most} ranks that another has"
                raise TraceError(f"the gate can give no verdict, because {cause}")


def _what_the_mean_hides(sides: Sequence[_Side], metric: Metric, threshold: float) -> HiddenSlowdown | None:
    """Check the typical steps and the slowest rank, which can exceed the threshold while the mean does not."""
    if _fails([list(map(stalls.without_rare, side.steps)) for side in sides], threshold):
        return HiddenSlowdown.ORDINARY_STEPS
    if metric == Metric.STEP and _fails([[run.slowest_ranks_times for run in side.runs] for side in sides], threshold):
        return HiddenSlowdown.SLOWEST_RANK
    return None


def _fails(sides: list[list[Column]], threshold: float) -> bool:
    """Whether the gate fails on these step times. Each side has one series for each run."""
    old, new = (Measurements.of_one([run.mean() for run in side]) for side in sides)
    if max(map(len, sides)) > 1:
        found = Difference(float(new.mean[0] - old.mean[0]), float(between_runs(old, new)[0]))
    elif min(len(side[0]) for side in sides) > 1:
        found = between_steps(sides[0][0], sides[1][0])
    else:
        return False
    return found.verdict(old.mean[0] * threshold / 100) == GateVerdict.FAILED


def _unequal_length_error(runs: list[Column]) -> float:
    """Return how far one rare long step can move the mean, if the runs have different numbers of steps.

    More runs do not average this out, because such a step always weighs more in a shorter run.
    """
    if len({len(run) for run in runs}) < 2:
        return 0.0
    return float(np.median([(run.max() - np.median(run)) / len(run) for run in runs]))


def _repeats_needed(found: Difference, allowed: float, repeats: int) -> int:
    """Return how many repeats would give a verdict on this change. Noise falls with their square root."""
    wanted = found.change if found.change > allowed else max(allowed - max(found.change, 0), allowed / 2)
    factor = (found.noise / wanted) ** 2 if wanted else math.inf
    return math.ceil(repeats * min(max(factor, 2), 100))
