"""Gathers what the report's charts need, beyond a summary and an explanation."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from kprof_trace.analysis.hints import Hints
from kprof_trace.analysis.index import Index, WorkKind
from kprof_trace.analysis.summary.groups import GroupRow, Groups, no_owner
from kprof_trace.analysis.summary.memory import DeviceMemory, Memory
from kprof_trace.analysis.summary.question import Query, Question, ask
from kprof_trace.model import activity, paths
from kprof_trace.model.activity import Activity, ActivityIntervals
from kprof_trace.model.columns import FOREVER, group_ids, reduce_by
from kprof_trace.model.tables import Step
from kprof_trace.model.timeline import Rank, Timeline
from kprof_trace.passes.enrich import inferred_steps
from kprof_trace.util.choices import By

_TREES = (By.MODULE, By.RANGE)  # in order of preference
_Leaf = tuple[str, str, str, int]  # a path of modules or ranges, an operator, a kernel and its kind of work


@dataclass
class Owner:
    """A module, an operator or a kernel. Its time and runs include those of the nodes inside it."""

    name: str
    grouping: By | None  # None for the root
    kind: WorkKind | None = None  # of a kernel
    total_ns: int = 0
    runs: int = 0
    inside: dict[tuple[By, str], Owner] = field(default_factory=dict)


@dataclass(frozen=True)
class RankStep:
    rank: str
    step: int | None  # None stands for all the work of a rank that has no steps
    times_ns: tuple[int, ...]  # for each `Activity`. They add up to the step's time


@dataclass(frozen=True)
class ChartData:
    start: int
    filter: str
    owners: Owner
    shapes: list[GroupRow]  # operators by their inputs. It is empty if no shapes were recorded
    rank_steps: list[RankStep]
    memory: list[DeviceMemory]


def gather(timeline: Timeline, wanted: re.Pattern[str], hints: Hints) -> ChartData:
    owners, shapes = _OwnerTree(wanted), Groups(Query(filter=wanted, by=By.SHAPE))
    memory, steps = Memory(Query(), with_owners=False), _RankSteps()
    ask([owners, shapes, memory, steps], inferred_steps.added(timeline), hints)
    by_shape = shapes.rows() if shapes.coverage.is_recorded else []
    return ChartData(steps.start, wanted.pattern, owners.root(), by_shape, steps.rows, memory.devices)


class _OwnerTree(Question):
    """All work as one tree: modules, the operators in each, and the kernels of those."""

    def __init__(self, wanted: re.Pattern[str]) -> None:
        self._wanted = wanted
        self._times = {by: Counter[_Leaf]() for by in _TREES}
        self._runs = {by: Counter[_Leaf]() for by in _TREES}

    def add(self, index: Index) -> None:
        work = index.kernels_matching(self._wanted).trusted
        for by in _TREES:
            texts = index.call_site(by.value, work), work.operator, work.name
            group, firsts = group_ids(*texts, work.kind)
            names = (index.part.map_texts(ids[firsts], str).tolist() for ids in texts)
            leaves = list(zip(*names, work.kind[firsts].tolist(), strict=True))
            times = reduce_by(np.add, group, work.duration, len(firsts)).tolist()
            self._times[by].update(dict(zip(leaves, times, strict=True)))
            self._runs[by].update(dict(zip(leaves, np.bincount(group).tolist(), strict=True)))

    def root(self) -> Owner:
        """Return the tree. If no modules were recorded, ranges take their place."""
        recorded = [by for by in _TREES if any(leaf[0] for leaf in self._times[by])]
        by = recorded[0] if recorded else By.MODULE
        root = Owner("all", None)
        for leaf, time in self._times[by].items():
            path, operator, kernel, kind = leaf
            chain = [(by, name) for name in paths.split(path or no_owner(by))] if recorded else []
            chain += [(By.OPERATOR, operator)] if operator not in ("", kernel) else []  # a CPU's kernel owns itself
            lineage = [root]
            for grouping, name in [*chain, (By.KERNEL, kernel)]:
                lineage.append(lineage[-1].inside.setdefault((grouping, name), Owner(name, grouping)))
            lineage[-1].kind = WorkKind(kind)
            for owner in lineage:
                owner.total_ns += time
                owner.runs += self._runs[by][leaf]
        return root


class _RankSteps(Question):
    """How each rank spent each step."""

    def __init__(self) -> None:
        self.rows: list[RankStep] = []
        self.start = FOREVER  # of the job's first event
        self._steps: list[Step] = []
        self._found = [ActivityIntervals.of()]

    def add(self, index: Index) -> None:
        self.start = min(self.start, int(index.part.events.start.min(initial=FOREVER)))
        self._steps += [step for step in index.part.steps if not step.cut_short]
        self._found.append(activity.of_part(index.part))

    def finish_rank(self, rank: Rank) -> None:
        found, steps = activity.flattened(ActivityIntervals.concat(self._found)), self._steps
        self._steps, self._found = [], [ActivityIntervals.of()]
        if not len(found):
            return
        # A step's work is done when its devices have finished what it queued.
        bounds = [(step.start + step.queued_at_start, step.end + step.queued_at_end) for step in steps]
        start, end = np.array(bounds or [(found.start[0], found.end[-1])], np.int64).T
        busy = [found.time_in(doing, start, end) for doing in Activity if doing is not Activity.IDLE]
        times = np.stack([*busy, end - start - np.sum(busy, axis=0)], axis=1).tolist()
        name = " · ".join(filter(None, [rank.title or "Rank 0", rank.replica]))
        numbers: list[int | None] = [step.number for step in steps]
        self.rows += [RankStep(name, number, tuple(own)) for number, own in zip(numbers or [None], times, strict=True)]
