"""What one run spent on each kernel, operator and annotation, in the form that a comparison needs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property, reduce
from itertools import compress

import numpy as np

from kprof_trace.analysis.compare import series
from kprof_trace.analysis.compare.tokens import TokenTimes
from kprof_trace.analysis.index import Index, WorkRuns, is_wanted
from kprof_trace.analysis.summary.groups import Groups, operator_calls, owner_of
from kprof_trace.analysis.summary.memory import Memory
from kprof_trace.analysis.summary.question import Query, Question
from kprof_trace.knowledge.kernel_names import kernels_in
from kprof_trace.knowledge.operators import common_name, without_cache_key
from kprof_trace.model import intervals, paths, recorder_spans
from kprof_trace.model.columns import (
    Column,
    Ids,
    Mask,
    Rows,
    Table,
    Times,
    column,
    group_ids,
    groups,
    marked,
    pick,
    reduce_by,
    spread,
)
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.tables import Step
from kprof_trace.model.timeline import Producer, Rank
from kprof_trace.passes.enrich import inferred_steps, iterations
from kprof_trace.passes.enrich.capture_faults import unanswered_launches
from kprof_trace.util.choices import By

SIDES = ("before", "after")
_LEAST_UNSLOWED_STEPS = 10  # with fewer left, steps are long, and a conversion is a small part of each


class Grouping(StrEnum):
    KERNELS = "kernels"
    OPERATORS = "operators"
    ANNOTATIONS = "annotations"
    GROUPS = "groups"  # those that the user chose. In a tree, work counts once for each group that it is in
    INNERMOST_GROUPS = "innermost groups"


class SetAside(StrEnum):
    WARM_UP = "warm-up"
    CUT_SHORT = "cut short"
    CONVERTING = "converting"


@dataclass(frozen=True, eq=False)
class _Timed(Table):
    """Calls in time order. In a `Run`, `name` indexes its `names`, and `step` its `steps`."""

    name: Ids = column(np.int64)
    duration: Times = column(np.int64)
    step: Rows = column(np.int64)
    implausible: Mask = column(np.bool_)


@dataclass(frozen=True, eq=False)
class _LostLaunches(Table):
    step: Rows = column(np.int64)
    is_graph: Mask = column(np.bool_)


class Run(Question):
    """One run of a job, on all its ranks. Add every part before reading any property."""

    def __init__(self, by: By | None = None) -> None:
        self.by, self.memory = by, Memory(Query(), with_owners=False)
        self._groups = Groups(Query(by=by)) if by else None
        self.steps: list[Step] = []  # of all its ranks, which share their numbers
        self.tokens = TokenTimes()
        self.names: dict[str, int] = {}
        self.kernels: set[str] = set()
        self.diagnostics = Diagnostics()
        self.uses_accelerator = False
        self.are_steps_inferred = False
        self.ranks: set[int] = set()
        self.producers: set[Producer] = set()
        self.world_size: int | None = None
        self.warm_up = 0  # how many first steps to set aside
        self._step_ranks: list[int] = []
        self._slowed: set[int] = set()  # the numbers of the steps beside which the recording converted a part
        self._is_iteration: list[bool] = []  # for each step: it is marked, or has a sign of being one
        self._recorded_time = 0
        self._spans: dict[int, tuple[int, int]] = {}  # of each rank
        self._flops = [np.zeros(0, np.int64)]  # of each kernel
        self._calls = {grouping: [_Timed.of()] for grouping in Grouping}
        self._lost = [_LostLaunches.of()]

    def add(self, index: Index) -> None:
        self.kernels |= kernels_in(index.part)
        part, work = index.part, index.work
        kernels = _Timed(work.name, work.duration, work.step, work.implausible)
        found = [kernels, _operators(index), _annotations(index), *(_groups(index, self.by) if self.by else ())]
        for grouping, timed in zip(Grouping, found, strict=False):
            name = part.map_texts(timed.name, lambda text: self.names.setdefault(text, len(self.names)), np.int64)
            self._calls[grouping].append(replace(timed, name=name, step=self._in_run(timed.step)))
        self.memory.add(index)
        self.tokens.add(index)
        if self._groups:
            self._groups.add(index)
        lost = unanswered_launches(part)
        is_graph = part.events.have(Trait.STARTS_GRAPH, lost)
        self._lost.append(_LostLaunches(self._in_run(part.events.step[lost]), is_graph))
        self._flops.append(work.flops)
        self._add_span(index)
        is_iteration = np.ones(len(part.steps), bool)
        if inferred_steps.are_inferred(part):
            self.are_steps_inferred, with_sign = True, part.events.step[iterations.signs(part)]
            is_iteration = marked(with_sign[with_sign >= 0], len(part.steps))
        self._is_iteration += is_iteration.tolist()
        self.steps += part.steps
        self._slowed.update(step.number for step in compress(part.steps, recorder_spans.slowed_steps(part)))
        self._step_ranks += [index.rank.number or 0] * len(part.steps)
        self.ranks.add(index.rank.number or 0)
        self.producers.add(index.rank.producer)
        self.world_size = index.rank.world_size
        self.uses_accelerator |= part.uses_accelerator

    def finish_rank(self, rank: Rank) -> None:
        self.memory.finish_rank(rank)

    def _add_span(self, index: Index) -> None:
        """Extend the rank's span. The profiler's own ranges and runtime calls around the job are left out."""
        part, events, rank = index.part, index.part.events, index.rank.number or 0
        rows = np.concatenate([part.rows(Kind.OPERATOR | Kind.DEVICE_WORK), part.launches.call])
        if len(rows := part.lacking(Trait.IMPLAUSIBLE | Trait.ASIDE, rows)):
            start, end = int(events.start[rows].min()), int(events.end[rows].max())
            first, last = self._spans.get(rank, (start, end))
            self._spans[rank] = min(first, start), max(last, end)
            start = min([start, *(step.start for step in part.steps)])
            self._recorded_time += max([end, *(step.end for step in part.steps)]) - start

    @property
    def working_ranks(self) -> int:
        return max(len(self._spans.keys() | set(self._step_ranks)), 1)

    @property
    def recorded_time(self) -> float:
        """The same as `elapsed`, but including all steps in full, and excluding the flushes between parts."""
        return self._recorded_time / self.working_ranks

    @property
    def step_count(self) -> int:
        return len({step.number for step in self.steps})

    @property
    def are_steps_iterations(self) -> bool:
        """Whether something shows that each counted step is an iteration, and not a layer."""
        return not self.are_steps_inferred or all(compress(self._is_iteration, self.step_positions >= 0))

    @property
    def warm_up_steps(self) -> list[int]:
        return sorted(number for number, why in self.set_aside.items() if why is SetAside.WARM_UP)

    @property
    def elapsed(self) -> float:
        """The time from the first operator, launch or kernel to the last, as the mean over its ranks."""
        return sum(end - start for start, end in self._spans.values()) / max(len(self._spans), 1)

    @property
    def has_steps(self) -> bool:
        """Whether the job has steps. Inferred ones count only if they were found on every rank."""
        return bool(self.steps) and not (self.are_steps_inferred and self._spans.keys() - set(self._step_ranks))

    def flops(self, per_step: bool) -> float:
        """Return the known FLOPs, in total or per counted step of one rank."""
        flops = np.concatenate(self._flops)
        counted = flops[(flops > 0) & (self.are_counted(self.calls(Grouping.KERNELS).step) | (not per_step))]
        return float(counted.sum(dtype=float)) / (int((self.step_positions >= 0).sum()) if per_step else 1)

    def are_counted(self, steps: Rows) -> Mask:
        """Mark the indices that are of counted steps. An index of -1 stands for no step."""
        return pick(self.step_positions, steps) >= 0

    @property
    def lacks_groups(self) -> bool:
        return self._groups is not None and self.by is not By.KERNEL and not self._groups.coverage.is_recorded

    def group_costs(self, per_step: bool) -> dict[str, tuple[int | None, int | None, float | None]]:
        """Return each group's bytes, FLOPs and percent of peak, over all steps."""
        steps = len({step.number for step in self._whole_steps}) if per_step else 1
        found: dict[str, tuple[int | None, int | None, float | None]] = defaultdict(lambda: (None, None, None))
        for row in self._groups.rows() if self._groups else ():
            size, flops = (amount and amount // steps for amount in (row.bytes, row.flops))
            found[reduce(paths.below, row.path, "")] = size, flops, row.percent_of_peak
        return found

    def calls(self, grouping: Grouping) -> _Timed:
        if len(self._calls[grouping]) > 1:
            self._calls[grouping] = [_Timed.concat(self._calls[grouping])]
        return self._calls[grouping][0]

    def names_in(self, grouping: Grouping) -> list[str]:
        return list(compress(self.names, marked(self.calls(grouping).name, len(self.names))))

    def lost_launches(self, per_step: bool) -> _LostLaunches:
        lost = _LostLaunches.concat(self._lost)
        return lost.take(self.are_counted(lost.step)) if per_step else lost

    @property
    def own_warm_up(self) -> int:
        """A server's first step may be long because it is a prefill."""
        return 0 if self.is_serving else series.warm_up_length(_times_over_ranks(self._whole_steps))

    @property
    def is_serving(self) -> bool:
        """Whether its steps are a language model's batches, unlike those of training that sometimes generates."""
        return self.tokens.are_steps and self.tokens.count > 0 and 2 * self.tokens.count >= len(self.steps)

    @cached_property
    def set_aside(self) -> dict[int, SetAside]:
        """The numbers of the steps that are not counted, and why."""
        whole = sorted({step.number for step in self._whole_steps})
        cut_short = {step.number for step in self.steps}.difference(whole)
        warm_up = whole[: min(self.warm_up, len(whole) - 1)]
        steady = set(whole[len(warm_up) :])
        slowed = steady & self._slowed if len(steady - self._slowed) >= _LEAST_UNSLOWED_STEPS else ()
        return (
            dict.fromkeys(warm_up, SetAside.WARM_UP)
            | dict.fromkeys(cut_short, SetAside.CUT_SHORT)
            | dict.fromkeys(slowed, SetAside.CONVERTING)
        )

    @property
    def slowest_ranks_times(self) -> Column:
        """The counted steps' times on the rank whose mean is highest."""
        times = np.array([step.time for step in self.steps], float)[self.step_positions >= 0]
        ranks = np.array(self._step_ranks or [0] * len(self.steps))[self.step_positions >= 0]
        return max((times[members] for _, members in groups(ranks)), key=lambda own: own.mean())

    @property
    def _whole_steps(self) -> list[Step]:
        cut_short = {step.number for step in self.steps if step.cut_short}
        whole = [step for step in self.steps if step.number not in cut_short]
        return whole or self.steps  # the user may have selected only steps that were cut short

    @cached_property
    def step_positions(self) -> Rows:
        """For each step, the position of its number among the counted step numbers, or -1."""
        numbers = np.array([step.number for step in self.steps], np.int64)
        counted = np.flatnonzero(~np.isin(numbers, list(self.set_aside)))
        return spread(counted, np.unique(numbers[counted], return_inverse=True)[1], len(numbers))

    @cached_property
    def step_times(self) -> Column:
        """The time of each counted step, as the mean over ranks."""
        return _times_over_ranks([step for step in self.steps if step.number not in self.set_aside])

    def _in_run(self, step: Rows) -> Rows:
        return np.where(step < 0, -1, step + len(self.steps))


def matching_names(runs: Sequence[Run], grouping: Grouping, pattern: re.Pattern[str]) -> set[str]:
    return {name for run in runs for name in run.names_in(grouping) if is_wanted(pattern, name)}


def agree_on_warm_up(runs: Sequence[Run]) -> None:
    """Set aside equally many steps in every run. A step that only one side kept would look like a change."""
    longest = max(run.own_warm_up for run in runs)
    for run in runs:
        run.warm_up = longest


def _times_over_ranks(steps: list[Step]) -> Column:
    """Return the mean time of each step number, in order."""
    position = np.unique([step.number for step in steps], return_inverse=True)[1]
    return np.asarray(np.bincount(position, [step.time for step in steps]) / np.bincount(position))


def _by_call(work: WorkRuns, name: Ids, *call_keys: Ids) -> _Timed:
    """Join the work whose keys are equal into one call, which has the name and the step of its first kernel."""
    call, firsts = group_ids(*call_keys)
    duration = reduce_by(np.add, call, work.duration, len(firsts))
    implausible = reduce_by(np.logical_or, call, work.implausible, len(firsts))
    return _Timed(name[firsts], duration, work.step[firsts], implausible).take(np.argsort(firsts))


def _operators(index: Index) -> _Timed:
    """Time each operator call by its kernels, which lines up across vendors."""
    work = index.work.take(index.work.operator_call >= 0)
    return _by_call(work, index.part.convert_texts(common_name, work.operator), work.operator_call)


def _groups(index: Index, by: By) -> tuple[_Timed, _Timed]:
    """Return the operators' calls under every group that they are in, and under the innermost alone."""
    part, work = index.part, index.work
    owner = owner_of(index, by, work)
    innermost = _by_call(work, owner, np.arange(len(work)) if by is By.KERNEL else operator_calls(work), owner)
    levels = [innermost]
    while by.is_tree and len(levels[-1]):
        above = replace(levels[-1], name=part.convert_texts(paths.parent, levels[-1].name))
        levels.append(above.take(above.name > 0))
    return _Timed.concat(levels), innermost


def _annotations(index: Index) -> _Timed:
    part, events = index.part, index.part.events
    host, device = (part.in_time_order(part.lacking(Trait.STEP, part.rows(k))) for k in (Kind.RANGE, Kind.DEVICE_RANGE))
    host_names = part.convert_texts(without_cache_key, events.name[host])
    durations = events.end[host] - events.start[host]
    found = [_Timed(host_names, durations, events.step[host], events.have(Trait.IMPLAUSIBLE, host))]
    also_on_host = set(host_names.tolist())
    # A range can be on a device twice, as its profiler drew it and as we did, so overlapping ones are joined.
    for name, members in groups(part.convert_texts(without_cache_key, events.name[device])):
        rows = device[members]
        start, end = intervals.joined(events.start[rows], events.end[rows])
        first_rows = rows[np.searchsorted(events.start[rows], start)]
        title = part.pool.intern(f"{part.pool.text(name)} (on device)") if name in also_on_host else name
        implausible = events.have(Trait.IMPLAUSIBLE, first_rows)
        found.append(_Timed(np.full(len(start), title), end - start, events.step[first_rows], implausible))
    return _Timed.concat(found)
