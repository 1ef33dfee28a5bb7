"""What changed between two sets of runs, and whether it is more than noise."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from kprof_trace.analysis.compare import gate, metrics, phases
from kprof_trace.analysis.compare.gate import CompareOptions, Difference, Gate, Significance
from kprof_trace.analysis.compare.metrics import Metrics
from kprof_trace.analysis.compare.phases import PhaseChangeRow, Phases
from kprof_trace.analysis.compare.runs import SIDES, Grouping, Run, agree_on_warm_up, matching_names
from kprof_trace.analysis.index import is_wanted
from kprof_trace.analysis.rows import NoteRow, note_rows
from kprof_trace.analysis.summary.groups import unique_names
from kprof_trace.analysis.summary.memory.rows import Roles
from kprof_trace.errors import TraceError
from kprof_trace.knowledge.kernel_names import ShortNames
from kprof_trace.knowledge.signatures import signature_of
from kprof_trace.model import paths
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.reasons import Reason
from kprof_trace.util.choices import By
from kprof_trace.util.text import listing

_LEAST_CHANGE = 2.0  # percent. A smaller change is ignored, since thousands of calls make any difference significant
_FAR_APART = 3  # times that differ by this factor are not the same, however noisy they are
_ANALYSED_ROWS = 20  # in each table, this many of the largest changes are searched for a period, a drift and stalls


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
class GroupChangeRow(ChangeRow):
    """A group's metrics include the groups inside it, and its calls are operator calls."""

    path: list[str]
    self_change_ns: int
    before_bytes: int | None
    after_bytes: int | None
    before_flops: int | None
    after_flops: int | None
    before_percent_of_peak: float | None
    after_percent_of_peak: float | None


@dataclass(frozen=True)
class MemoryChangeRow:
    """Peaks are the mean over a side's runs."""

    rank: int
    device: str
    before_peak_bytes: int | None
    after_peak_bytes: int | None
    change_bytes: int | None
    change_percent: float | None
    before_roles: Roles | None  # at each side's own peak
    after_roles: Roles | None
    change_by_role: Roles | None


@dataclass(frozen=True)
class ComparedStep:
    side: str
    run: int
    step: int
    duration_ns: int  # on the CPU
    time_ns: int  # what it adds to the job
    set_aside: str | None  # why it is not counted
    inferred: bool


@dataclass(frozen=True)
class Comparison:
    per: str
    runs: list[int]
    kernels: list[ChangeRow]
    operators: list[ChangeRow]
    annotations: list[ChangeRow]
    groups: list[GroupChangeRow] | None  # only on request, like `by`
    by: str | None
    not_recorded: list[str] | None  # the sides that lack what that grouping needs
    phases: list[PhaseChangeRow]
    memory: list[MemoryChangeRow]
    gate: Gate
    steps: list[ComparedStep]
    notes: list[NoteRow]


def compare(
    before: Sequence[Run], after: Sequence[Run], options: CompareOptions, diagnostics: Diagnostics
) -> Comparison:
    runs, profilers_differ = [*before, *after], _profilers(before) != _profilers(after)
    per_step = all(run.has_steps for run in runs)
    if not per_step and any(run.steps for run in runs):
        diagnostics.add(Reason.STEPS_ON_ONE_SIDE)
    if profilers_differ:
        detail = " against ".join(listing(sorted(_profilers(side))) for side in (before, after))
        diagnostics.add(Reason.DIFFERENT_PROFILERS, detail=detail)
    why_totals = None
    if per_step:
        agree_on_warm_up(runs)
        why_totals = gate.why_totals(before, after, options)
        per_step = why_totals is None
    changes = {grouping: _changes(before, after, grouping, per_step, options) for grouping in Grouping}
    for grouping in (Grouping.OPERATORS, Grouping.ANNOTATIONS):
        if profilers_differ and not all(len(run.calls(grouping)) for run in runs):
            changes[grouping] = []  # one profiler did not record them, which is not a change
    if options.filter.pattern and not any(is_wanted(options.filter, name) for run in runs for name in run.names):
        raise TraceError(f"the filter {options.filter.pattern!r} matches no kernel, operator or annotation")
    by_phase = Phases(before, after)
    if phases.are_judged(runs, options):
        judged = by_phase.gate(options)
    else:
        judged = gate.judge(before, after, per_step, options, why_totals)
    if per_step and judged.change == Significance.NOT_COMPARABLE:
        changes = {grouping: _unconfirmed(rows) for grouping, rows in changes.items()}
    if judged.noise_percent is None:
        diagnostics.add(Reason.NOISE_UNKNOWN)
    if judged.different_work:
        diagnostics.add(Reason.DIFFERENT_WORK, detail=judged.different_work)
    if judged.steps_inferred:
        diagnostics.add(Reason.STEPS_INFERRED, sum(len(run.steps) for run in runs if run.are_steps_inferred))
    lacking = [side for side, runs in zip(SIDES, (before, after), strict=True) if runs[0].lacks_groups]
    return Comparison(
        per="step" if per_step else "total",
        runs=[len(before), len(after)],
        kernels=changes[Grouping.KERNELS],
        operators=changes[Grouping.OPERATORS],
        annotations=changes[Grouping.ANNOTATIONS],
        groups=_group_changes(changes, before, after, options.by, per_step) if options.by else None,
        by=options.by and options.by.value,
        not_recorded=lacking if options.by else None,
        phases=by_phase.rows(),
        memory=_memory_changes(before, after),
        gate=judged,
        steps=[*_steps(SIDES[0], before, per_step), *_steps(SIDES[1], after, per_step)],
        notes=note_rows(diagnostics.freeze()),
    )


def short_names(before: Sequence[Run], after: Sequence[Run]) -> ShortNames:
    """Name the kernels of both sides. One that two profilers spell differently is one kernel."""
    kernels = {name for run in (*before, *after) for name in run.kernels}
    return ShortNames(kernels, str if _profilers(before) == _profilers(after) else signature_of)


def _group_changes(
    changes: dict[Grouping, list[ChangeRow]], before: Sequence[Run], after: Sequence[Run], by: By, per_step: bool
) -> list[GroupChangeRow]:
    """Return the largest change first. In a tree each group is followed by those inside it."""
    rows = {row.name: row for row in changes[Grouping.GROUPS]}
    own = {row.name: row.change_ns for row in changes[Grouping.INNERMOST_GROUPS]}
    position, names = {path: number for number, path in enumerate(rows)}, unique_names(rows, by)
    old, new = (side[0].group_costs(per_step) for side in (before, after))
    found = []
    depth_first = {path: [position.get(one, -1) for one in paths.with_ancestors(path)[::-1] or [path]] for path in rows}
    for path in sorted(rows, key=depth_first.__getitem__):
        cells: dict[str, Any] = vars(rows[path]) | {"name": names[path], "path": list(paths.split(path))}
        for metric, was, now in zip(("bytes", "flops", "percent_of_peak"), old[path], new[path], strict=True):
            cells |= {f"before_{metric}": was, f"after_{metric}": now}
        found.append(GroupChangeRow(**cells, self_change_ns=own.get(path, 0)))
    return found


def _memory_changes(before: Sequence[Run], after: Sequence[Run]) -> list[MemoryChangeRow]:
    peaks: dict[tuple[int, str], tuple[list[Roles], list[Roles]]] = defaultdict(lambda: ([], []))
    # One rank may be compared with another.
    are_single = all(len(run.ranks) == 1 for run in (*before, *after))
    for side, runs in enumerate((before, after)):
        for row in (row for run in runs for row in run.memory.rows):
            peaks[min(before[0].ranks) if are_single else row.rank, row.device][side].append(row.roles)
    rows = []
    for (rank, device), sides in peaks.items():
        was, now = (
            {key: round(statistics.fmean(one[key] for one in side)) for key in side[0]} if side else None
            for side in sides
        )
        old, new = (sum(roles.values()) if roles else None for roles in (was, now))
        by_role = {key: now[key] - was[key] for key in was} if was and now else None
        change = None if old is None or new is None else new - old
        percent = 100 * change / old if old and change is not None else None
        rows.append(MemoryChangeRow(rank, device, old, new, change, percent, was, now, by_role))
    return rows


def _steps(side: str, runs: Sequence[Run], per_step: bool) -> Iterator[ComparedStep]:
    for number, run in enumerate(runs):
        for step in run.steps:
            why = run.set_aside[step.number].value if per_step and step.number in run.set_aside else None
            yield ComparedStep(side, number, step.number, step.end - step.start, step.time, why, run.are_steps_inferred)


class _Value(NamedTuple):
    """One metric on one side."""

    value: float
    calls: float
    implausible: bool

    @property
    def ns_per_call(self) -> int | None:
        return round(self.value / self.calls) if self.calls else None


def _each(measured: Metrics) -> list[_Value]:
    return list(map(_Value, measured.value.tolist(), measured.calls.tolist(), measured.implausible.tolist()))


def _changes(
    before: Sequence[Run], after: Sequence[Run], grouping: Grouping, per_step: bool, options: CompareOptions
) -> list[ChangeRow]:
    names = sorted(matching_names([*before, *after], grouping, options.filter))
    metric_of = {name: index for index, name in enumerate(names)}
    are_kernels = grouping is Grouping.KERNELS or (options.by is By.KERNEL and grouping is Grouping.GROUPS)
    if are_kernels and _profilers(before) != _profilers(after):
        first: dict[str, str] = {}
        canonical = {name: first.setdefault(signature_of(name), name) for name in names}
        names = list(first.values())
        position = {name: index for index, name in enumerate(names)}
        metric_of = {name: position[usual] for name, usual in canonical.items()}
    old, new = (metrics.measure(runs, grouping, metric_of, per_step) for runs in (before, after))
    change, (noise, source) = new.value - old.value, metrics.noise_between(old, new)
    if source == "calls" and grouping is Grouping.GROUPS and options.by in (By.MODULE, By.RANGE, By.LINE):
        noise = np.full(len(noise), np.nan)  # a group's calls are of different operators, so they are not repeats
    differences = list(map(Difference, change.tolist(), noise.tolist()))
    for index in np.argsort(-np.abs(change))[:_ANALYSED_ROWS].tolist() if source == "steps" else ():
        differences[index] = gate.between_steps(old.by_step.series(index), new.by_step.series(index))
    rows = [
        _change(name, was, now, difference, options)
        for name, was, now, difference in zip(names, _each(old), _each(new), differences, strict=False)
        if was.calls or now.calls or was.implausible or now.implausible
    ]
    if source != "runs":  # two processes of the same code can differ by far more than the steps of one do
        rows = _unconfirmed(rows)
    return sorted(rows, key=lambda row: (-abs(row.change_ns), -row.after_ns, row.name))


def _unconfirmed(rows: list[ChangeRow]) -> list[ChangeRow]:
    return [replace(row, verdict="unconfirmed") if row.verdict in ("slower", "faster") else row for row in rows]


def _profilers(runs: Sequence[Run]) -> set[str]:
    """Return the names of the profilers that timed the kernels."""
    return {producer.timed_by or producer.name for run in runs for producer in run.producers}


def _change(name: str, before: _Value, after: _Value, difference: Difference, options: CompareOptions) -> ChangeRow:
    old, new = before.value, after.value
    change, on_both_sides = round(new) - round(old), bool(before.calls and after.calls)
    noise = difference.noise if on_both_sides and not math.isnan(difference.noise) else None
    least = old * (options.threshold if noise is None else min(_LEAST_CHANGE, options.threshold)) / 100
    if bool(before.calls) != bool(after.calls):
        verdict = "added" if after.calls else "removed"
    elif abs(new - old) <= max(least, 0 if noise is None or difference.stalls else noise):
        verdict = "unconfirmed" if max(old, new) > _FAR_APART * min(old, new) else "same"
    else:
        verdict = "slower" if new > old else "faster"
        noise = noise if noise is None or abs(new - old) > noise else None  # stalls decided, not the noise
    from_calls = round((after.calls - before.calls) * old / before.calls) if on_both_sides else change
    return ChangeRow(
        name=name,
        before_ns=round(old),
        after_ns=round(new),
        change_ns=change,
        change_percent=100 * (new - old) / old if old else None,
        noise_ns=None if noise is None else round(noise),
        verdict=verdict,
        before_calls=before.calls,
        after_calls=after.calls,
        before_ns_per_call=before.ns_per_call,
        after_ns_per_call=after.ns_per_call,
        change_from_calls_ns=from_calls,
        change_per_call_ns=change - from_calls,
        implausible=before.implausible or after.implausible,
    )
