"""What changed between two sets of runs, and whether it is more than noise."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.noise import Evidence, noise_between
from kprof_trace.analysis.rows import NoteRow, note_rows
from kprof_trace.analysis.runs import Calls, Grouping, Run
from kprof_trace.choices import Metric
from kprof_trace.errors import TraceError
from kprof_trace.model.columns import Column
from kprof_trace.model.notes import Ledger
from kprof_trace.model.reasons import Reason

_DEFAULT_THRESHOLD = 5.0  # percent, for a row whose noise is unknown
_LEAST_CHANGE = 2.0  # percent: thousands of calls make any difference significant


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    filter: re.Pattern[str]
    metric: Metric | None = None
    fail_above: float | None = None


@dataclass(frozen=True)
class ChangeRow:
    name: str
    before_ns: int
    after_ns: int
    change_ns: int
    change_percent: float | None
    noise_ns: int | None
    verdict: str
    before_calls: float
    after_calls: float
    before_ns_per_call: int | None
    after_ns_per_call: int | None
    change_from_calls_ns: int
    change_per_call_ns: int
    implausible: bool


@dataclass(frozen=True)
class Gate:
    metric: str
    before_ns: int
    after_ns: int
    change_percent: float | None
    noise_percent: float | None
    noise_from: str | None
    threshold_percent: float | None
    passed: bool


@dataclass(frozen=True)
class ComparedStep:
    side: str
    run: int
    step: int
    duration_ns: int  # on the host
    time_ns: int  # what it adds to the job


@dataclass(frozen=True)
class Comparison:
    per: str
    runs: list[int]
    kernels: list[ChangeRow]
    operators: list[ChangeRow]
    annotations: list[ChangeRow]
    gate: Gate
    steps: list[ComparedStep]
    notes: list[NoteRow]


def compare(before: Sequence[Run], after: Sequence[Run], options: CompareOptions, ledger: Ledger) -> Comparison:
    per_step = all(run.steps for run in (*before, *after))
    if not per_step and any(run.steps for run in (*before, *after)):
        ledger.add(Reason.STEPS_ON_ONE_SIDE)
    changes = {grouping: _changes(before, after, grouping, per_step, options) for grouping in Grouping}
    if options.filter.pattern and not any(changes.values()):
        raise TraceError(f"the filter {options.filter.pattern!r} matches no kernel, operator or annotation")
    gate = _gate(before, after, changes, per_step, options)
    if gate.noise_percent is None:
        ledger.add(Reason.NOISE_UNKNOWN)
    steps = [
        ComparedStep(side, number, step.number, step.end - step.start, step.time)
        for side, runs in (("before", before), ("after", after))
        for number, run in enumerate(runs)
        for step in run.steps
    ]
    return Comparison(
        per="step" if per_step else "total",
        runs=[len(before), len(after)],
        kernels=changes[Grouping.KERNELS],
        operators=changes[Grouping.OPERATORS],
        annotations=changes[Grouping.ANNOTATIONS],
        gate=gate,
        steps=steps,
        notes=note_rows(ledger.freeze()),
    )


@dataclass(frozen=True)
class _Measured:
    """The summed time of some names, in one side's runs."""

    evidence: Evidence
    calls: float
    implausible: bool

    @property
    def ns_per_call(self) -> int | None:
        return round(self.evidence.value / self.calls) if self.calls else None


def _measure(runs: Sequence[Run], grouping: Grouping, names: Sequence[str], per_step: bool) -> _Measured:
    """Per step, only what a step owns is counted."""
    totals, counts, implausible = [], [], False
    for run in reversed(runs):  # the first run comes last, because its details are needed afterwards
        found = [run.calls[grouping].get(name, Calls()) for name in names]
        durations = np.concatenate([np.zeros(0), *(piece for calls in found for piece in calls.durations)])
        steps = np.concatenate([np.zeros(0, int), *(piece for calls in found for piece in calls.steps)])
        durations, steps = (durations[steps >= 0], steps[steps >= 0]) if per_step else (durations, steps)
        weight = 1 / len(run.steps) if per_step else 1.0
        totals.append(durations.sum() * weight)
        counts.append(len(durations) * weight)
        implausible |= any(calls.implausible for calls in found)
    by_step = _over_ranks(run, np.bincount(steps, durations, len(run.steps))) if per_step else np.zeros(0)
    by_call = (
        durations if len(names) == 1 else np.zeros(0)
    )  # calls of different names say nothing of each other's noise
    return _Measured(Evidence(np.array(totals), by_step, by_call, weight), float(np.mean(counts)), implausible)


def _over_ranks(run: Run, values: Column) -> Column:
    """Ranks wait for each other, so one step is one measurement however many ranks timed it."""
    step = np.unique([step.number for step in run.steps], return_inverse=True)[1]
    return np.bincount(step, values) / np.bincount(step)


def _changes(
    before: Sequence[Run], after: Sequence[Run], grouping: Grouping, per_step: bool, options: CompareOptions
) -> list[ChangeRow]:
    rows = []
    for name in {name for run in (*before, *after) for name in run.calls[grouping] if options.filter.search(name)}:
        old, new = (_measure(runs, grouping, [name], per_step) for runs in (before, after))
        if old.calls or new.calls or old.implausible or new.implausible:
            rows.append(_change(name, old, new, options))
    return sorted(rows, key=lambda row: (-abs(row.change_ns), -row.after_ns, row.name))


def _change(name: str, before: _Measured, after: _Measured, options: CompareOptions) -> ChangeRow:
    old, new = before.evidence.value, after.evidence.value
    change, on_both_sides = round(new) - round(old), bool(before.calls and after.calls)
    noise = noise_between(before.evidence, after.evidence) if on_both_sides else None
    threshold = _DEFAULT_THRESHOLD if options.fail_above is None else options.fail_above
    least = max(noise.size, old * min(_LEAST_CHANGE, threshold) / 100) if noise else old * threshold / 100
    if bool(before.calls) != bool(after.calls):
        verdict = "added" if after.calls else "removed"
    elif abs(new - old) <= least:
        verdict = "same"
    else:
        verdict = "slower" if new > old else "faster"
    from_calls = round((after.calls - before.calls) * old / before.calls) if on_both_sides else change
    return ChangeRow(
        name=name,
        before_ns=round(old),
        after_ns=round(new),
        change_ns=change,
        change_percent=100 * (new - old) / old if old else None,
        noise_ns=round(noise.size) if noise else None,
        verdict=verdict,
        before_calls=before.calls,
        after_calls=after.calls,
        before_ns_per_call=before.ns_per_call,
        after_ns_per_call=after.ns_per_call,
        change_from_calls_ns=from_calls,
        change_per_call_ns=change - from_calls,
        implausible=before.implausible or after.implausible,
    )


def _step_times(runs: Sequence[Run]) -> Evidence:
    times = [np.array([step.time for step in run.steps], float) for run in runs]
    return Evidence(np.array([run.mean() for run in times]), _over_ranks(runs[0], times[0]), np.zeros(0))


def _gate(
    before: Sequence[Run],
    after: Sequence[Run],
    changes: dict[Grouping, list[ChangeRow]],
    per_step: bool,
    options: CompareOptions,
) -> Gate:
    is_filtered = bool(options.filter.pattern)  # a filter picks kernels, and cannot narrow a step's time
    metric = options.metric or (Metric.STEP if per_step and not is_filtered else Metric.DEVICE)
    if metric == Metric.STEP:
        if not per_step:
            raise TraceError("the metric 'step' needs steps in both traces: call step(), or use the metric 'device'")
        old, new = _step_times(before), _step_times(after)
    else:
        grouping = next(filter(changes.get, Grouping)) if is_filtered else Grouping.KERNELS
        names = [row.name for row in changes[grouping]]
        old, new = (_measure(runs, grouping, names, per_step).evidence for runs in (before, after))
        # An empty side means that the capture failed, and must not pass for a speed-up.
        if options.fail_above is not None and not is_filtered and not (old.value and new.value):
            raise TraceError(f"the {'after' if old.value else 'before'} side has no kernels or copies to put a gate on")
    noise, change = noise_between(old, new), new.value - old.value
    allowed = None if options.fail_above is None else old.value * options.fail_above / 100
    return Gate(
        metric=metric.value,
        before_ns=round(old.value),
        after_ns=round(new.value),
        change_percent=100 * change / old.value if old.value else None,
        noise_percent=100 * noise.size / old.value if old.value and noise else None,
        noise_from=noise.source if noise else None,
        threshold_percent=options.fail_above,
        passed=allowed is None or change <= max(allowed, noise.size if noise else 0),
    )
