"""What changed between two sets of runs, and whether it is more than noise."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kprof_trace.analysis import figures
from kprof_trace.analysis.figures import Calls, Run
from kprof_trace.analysis.noise import Evidence, noise
from kprof_trace.errors import TraceError
from kprof_trace.model.columns import Column
from kprof_trace.model.notes import Ledger
from kprof_trace.model.reasons import Reason

_ROW_KEYS = (
    *("name", "before_ns", "after_ns", "change_ns", "change_percent", "noise_ns", "verdict"),
    *("before_calls", "after_calls", "before_ns_per_call", "after_ns_per_call"),
    *("change_from_calls_ns", "change_per_call_ns", "implausible"),
)
TABLES = {
    **dict.fromkeys(figures.TABLES, _ROW_KEYS),
    "steps": ("side", "run", "step", "duration_ns"),
    "gate": (
        "metric",
        "before_ns",
        "after_ns",
        "change_percent",
        "noise_percent",
        "noise_from",
        "threshold_percent",
        "passed",
    ),
}
METRICS = ("step", "device")
_DEFAULT_THRESHOLD = 5.0  # percent, for a row whose noise is unknown
_LEAST_CHANGE = 2.0  # percent: thousands of calls make any difference significant


@dataclass(frozen=True)
class Options:
    filter: re.Pattern[str]
    metric: str | None = None
    fail_above: float | None = None


def compare(before: Sequence[Run], after: Sequence[Run], options: Options, ledger: Ledger) -> dict[str, Any]:
    per_step = all(run.step_durations for run in (*before, *after))
    if not per_step and any(run.step_durations for run in (*before, *after)):
        ledger.add(Reason.STEPS_ON_ONE_SIDE)
    data: dict[str, Any] = {"per": "step" if per_step else "total", "runs": [len(before), len(after)]}
    for table in figures.TABLES:
        names = {name for run in (*before, *after) for name in run.tables[table] if options.filter.search(name)}
        rows = [
            _row(name, _Side(before, table, [name], per_step), _Side(after, table, [name], per_step), options)
            for name in names
        ]
        data[table] = sorted(
            filter(None, rows), key=lambda row: (-abs(row["change_ns"]), -row["after_ns"], row["name"])
        )
    if options.filter.pattern and not any(data[table] for table in figures.TABLES):
        raise TraceError(f"the filter {options.filter.pattern!r} matches no kernel, operator or annotation")
    data["gate"] = _gate(before, after, data, options)
    if data["gate"]["noise_percent"] is None:
        ledger.add(Reason.NOISE_UNKNOWN)
    data["steps"] = [
        {"side": side, "run": index, "step": number, "duration_ns": duration}
        for side, runs in (("before", before), ("after", after))
        for index, run in enumerate(runs)
        for number, duration in zip(run.step_numbers, run.step_durations, strict=True)
    ]
    return data | {"notes": [note.to_dict() for note in ledger.freeze()]}


class _Side:
    """The summed time of some rows, in one side's runs. Per step, only what a step owns is counted."""

    def __init__(self, runs: Sequence[Run], table: str, names: Sequence[str], per_step: bool) -> None:
        totals, counts, self.implausible = [], [], False
        for run in reversed(runs):
            found = [run.tables[table].get(name, Calls()) for name in names]
            durations = np.concatenate([np.zeros(0), *(piece for calls in found for piece in calls.durations)])
            steps = np.concatenate([np.zeros(0, int), *(piece for calls in found for piece in calls.steps)])
            durations, steps = (durations[steps >= 0], steps[steps >= 0]) if per_step else (durations, steps)
            weight = 1 / len(run.step_durations) if per_step else 1.0
            totals.append(durations.sum() * weight)
            counts.append(len(durations) * weight)
            self.implausible |= any(calls.implausible for calls in found)
        by_step = _over_ranks(run, np.bincount(steps, durations, len(run.step_durations))) if per_step else np.zeros(0)
        # Calls of different rows say nothing of each other's noise.
        self.evidence = Evidence(np.array(totals), by_step, durations if len(names) == 1 else np.zeros(0), weight)
        self.calls = float(np.mean(counts))


def _over_ranks(run: Run, values: Column) -> Column:
    """Ranks wait for each other, so one step is one measurement however many ranks timed it."""
    step = np.unique(run.step_numbers, return_inverse=True)[1]
    return np.bincount(step, values) / np.bincount(step)


def _row(name: str, before: _Side, after: _Side, options: Options) -> dict[str, Any] | None:
    if not before.calls and not after.calls:
        return None
    old, new = before.evidence.value, after.evidence.value
    both = bool(before.calls and after.calls)
    found = noise(before.evidence, after.evidence) if both else None
    threshold = _DEFAULT_THRESHOLD if options.fail_above is None else options.fail_above
    least = max(found[0], old * min(_LEAST_CHANGE, threshold) / 100) if found else old * threshold / 100
    verdict = "same" if abs(new - old) <= least else "slower" if new > old else "faster"
    from_calls = round((after.calls - before.calls) * old / before.calls) if both else round(new) - round(old)
    values = (
        *(name, round(old), round(new), round(new) - round(old), 100 * (new - old) / old if old else None),
        *(round(found[0]) if found else None, verdict if both else "added" if after.calls else "removed"),
        *(
            before.calls,
            after.calls,
            *(round(side.evidence.value / side.calls) if side.calls else None for side in (before, after)),
        ),
        *(from_calls, round(new) - round(old) - from_calls, before.implausible or after.implausible),
    )
    return dict(zip(_ROW_KEYS, values, strict=True))


def _gate(before: Sequence[Run], after: Sequence[Run], data: dict[str, Any], options: Options) -> dict[str, Any]:
    per_step = data["per"] == "step"
    # A filter picks kernels, and cannot narrow a step's time.
    metric = options.metric or ("step" if per_step and not options.filter.pattern else "device")
    if metric == "step":
        if not per_step:
            raise TraceError("the metric 'step' needs steps in both traces: call step(), or use the metric 'device'")
        old, new = (
            Evidence(
                np.array([np.mean(run.step_durations) for run in runs]),
                _over_ranks(runs[0], np.array(runs[0].step_durations)),
                np.zeros(0),
            )
            for runs in (before, after)
        )
    else:
        table = (
            next((name for name in figures.TABLES if data[name]), "kernels") if options.filter.pattern else "kernels"
        )
        old, new = (
            _Side(runs, table, [row["name"] for row in data[table]], per_step).evidence for runs in (before, after)
        )
        # An empty side means that the capture failed, and must not pass for a speed-up.
        if options.fail_above is not None and not options.filter.pattern and not (old.value and new.value):
            raise TraceError(f"the {'after' if old.value else 'before'} side has no kernels or copies to put a gate on")
    found, change = noise(old, new), new.value - old.value
    passed = options.fail_above is None or change <= max(old.value * options.fail_above / 100, found[0] if found else 0)
    percents = (
        100 * amount / old.value if old.value and amount is not None else None
        for amount in (change, found and found[0])
    )
    values = metric, round(old.value), round(new.value), *percents, found and found[1], options.fail_above, passed
    return dict(zip(TABLES["gate"], values, strict=True))
