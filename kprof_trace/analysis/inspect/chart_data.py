"""Gathers what the report's charts need, beyond a summary and an explanation."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from kprof_trace.analysis.index import Index, WorkKind
from kprof_trace.analysis.summary.groups import GroupRow, Groups, no_owner
from kprof_trace.analysis.summary.memory import DeviceMemory, Memory
from kprof_trace.analysis.summary.question import Query, Question
from kprof_trace.analysis.summary.summary import Summarizing
from kprof_trace.model import activity, paths
from kprof_trace.model.activity import Activity, ActivityIntervals
from kprof_trace.model.columns import FOREVER, Column, Times, group_ids, reduce_by
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Kind
from kprof_trace.model.machine import is_gauge
from kprof_trace.model.tables import Samples, Step
from kprof_trace.model.timeline import Rank
from kprof_trace.model.tracks import Track
from kprof_trace.util.choices import By

_MOST_READINGS = 500
_TREES = (By.MODULE, By.RANGE)  # in order of preference
_Leaf = tuple[str, str, str, int]  # a path of modules or ranges, an operator, a kernel and its kind of work


@dataclass
class Owner:
    """A module, an operator or a kernel. Its time and runs include those of the nodes inside it."""

    name: str
    grouping: By | None  # None for the root
    kind: WorkKind | None = None  # of a kernel
    class_name: str = ""  # of a module, where it was recorded
    total_ns: int = 0
    runs: int = 0
    inside: dict[tuple[By, str], Owner] = field(default_factory=dict)


@dataclass(frozen=True)
class RankStep:
    rank: str
    step: int | None  # None stands for all the work of a rank that has no steps
    times_ns: tuple[int, ...]  # for each `Activity`. They add up to the step's time


@dataclass(frozen=True)
class Reading:
    name: str
    unit: str
    times: Times
    values: Column  # of many samples, the means of neighbours


@dataclass(frozen=True)
class ChartData:
    start: int
    filter: str
    owners: Owner
    shapes: list[GroupRow]  # operators by their inputs. It is empty if no shapes were recorded
    rank_steps: list[RankStep]
    memory: list[DeviceMemory]
    machine: list[Reading]


class Gathering:
    """The questions of a summary, and those of its charts."""

    def __init__(self, query: Query) -> None:
        self.summary = Summarizing(query)
        self._filter, self._owners = query.filter.pattern, _OwnerTree(query.filter)
        self._shapes, self._memory = Groups(Query(filter=query.filter, by=By.SHAPE)), self.summary.question(Memory)
        self._steps, self._machine = _RankSteps(), _Machine()
        self.questions = [*self.summary.questions, self._owners, self._shapes, self._steps, self._machine]

    def data(self) -> ChartData:
        """Call this once the questions have been asked."""
        steps, shapes = self._steps, self._shapes.rows() if self._shapes.coverage.is_recorded else []
        owners, readings = self._owners.root(), self._machine.readings()
        return ChartData(steps.start, self._filter, owners, shapes, steps.rows, self._memory.devices, readings)


class _Machine(Question):
    """The gauges of the first rank that has any."""

    def __init__(self) -> None:
        self._samples: dict[Track, list[Samples]] = defaultdict(list)
        self._is_done = False

    def add(self, index: Index) -> None:
        part = index.part
        for number, track in enumerate(() if self._is_done else part.tracks):
            if is_gauge(track):
                self._samples[track].append(part.samples.take(part.samples.track == number))

    def finish_rank(self, rank: Rank) -> None:
        self._is_done = bool(self._samples)

    def readings(self) -> list[Reading]:
        found = []
        for track, parts in self._samples.items():
            samples = Samples.concat(parts)
            if len(samples) < 2:
                continue
            samples = samples.take(np.argsort(samples.time, kind="stable"))
            firsts = np.arange(0, len(samples), -(-len(samples) // _MOST_READINGS))
            means = np.add.reduceat(samples.value, firsts) / np.diff(firsts, append=len(samples))
            name = f"{track.group}: {track.name}" if track.on_device else track.name
            found.append(Reading(name, track.unit, samples.time[firsts], means))
        return found


class _OwnerTree(Question):
    """All work as one tree: modules, the operators in each, and the kernels of those."""

    def __init__(self, wanted: re.Pattern[str]) -> None:
        self._wanted = wanted
        self._sums = {by: defaultdict[_Leaf, list[int]](lambda: [0, 0]) for by in _TREES}  # time and runs
        self._classes: dict[str, str] = {}  # by the module's name
        self._has_modules = False

    def add(self, index: Index) -> None:
        work, part = index.kernels_matching(self._wanted).trusted, index.part
        modules = part.rows(Kind.MODULE)
        modules = modules[np.unique(part.events.name[modules], return_index=True)[1]]
        classes = part.map_texts(part.field(Field.MODULE_CLASS, modules).text_ids(), str)
        self._classes.update(zip(part.map_names(modules, str), classes, strict=True))
        for by in _TREES:
            if self._has_modules and by is not By.MODULE:
                break
            self._has_modules |= by is By.MODULE and bool(index.call_site(by.value, work).any())
            texts = index.call_site(by.value, work), work.operator, work.name
            group, firsts = group_ids(*texts, work.kind)
            names = (map(part.pool.text, ids[firsts].tolist()) for ids in texts)
            leaves = list(zip(*names, work.kind[firsts].tolist(), strict=True))
            times = reduce_by(np.add, group, work.duration, len(firsts)).tolist()
            for leaf, time, runs in zip(leaves, times, np.bincount(group).tolist(), strict=True):
                sums = self._sums[by][leaf]
                sums[0] += time
                sums[1] += runs

    def root(self) -> Owner:
        """Return the tree. If no modules were recorded, ranges take their place."""
        recorded = [by for by in _TREES if any(leaf[0] for leaf in self._sums[by])]
        by = recorded[0] if recorded else By.MODULE
        root = Owner("all", None)
        for (path, operator, kernel, kind), (time, runs) in self._sums[by].items():
            chain = [(by, name) for name in paths.split(path or no_owner(by))] if recorded else []
            chain += [(By.OPERATOR, operator)] if operator not in ("", kernel) else []  # a CPU's kernel owns itself
            lineage = [root]
            for grouping, name in [*chain, (By.KERNEL, kernel)]:
                class_name = self._classes.get(name, "") if grouping is By.MODULE else ""
                new = Owner(name, grouping, class_name=class_name)
                lineage.append(lineage[-1].inside.setdefault((grouping, name), new))
            lineage[-1].kind = WorkKind(kind)
            for owner in lineage:
                owner.total_ns += time
                owner.runs += runs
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
        bounds = [step.span for step in steps]
        start, end = np.array(bounds or [(found.start[0], found.end[-1])], np.int64).T
        busy = [found.time_in(doing, start, end) for doing in Activity if doing is not Activity.IDLE]
        times = np.stack([*busy, end - start - np.sum(busy, axis=0)], axis=1).tolist()
        name = " · ".join(filter(None, [rank.title or "Rank 0", rank.replica]))
        numbers: list[int | None] = [step.number for step in steps]
        self.rows += [RankStep(name, number, tuple(own)) for number, own in zip(numbers or [None], times, strict=True)]
