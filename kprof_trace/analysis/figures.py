"""What one run spent on each kernel, operator and annotation, in the form that a comparison needs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from kprof_trace.analysis.work import Work, find_work
from kprof_trace.model import intervals, operators
from kprof_trace.model.columns import Column, groups, reduce_by
from kprof_trace.model.communication import name_pattern
from kprof_trace.model.kinds import Kind
from kprof_trace.model.launches import step_indices
from kprof_trace.model.part import Part

TABLES = ("kernels", "operators", "annotations")


@dataclass
class Calls:
    """The calls of one row, in order. A step is counted over the whole run, and is -1 outside any."""

    durations: list[Column] = field(default_factory=list)
    steps: list[Column] = field(default_factory=list)
    implausible: bool = False


@dataclass
class Run:
    step_durations: list[int] = field(default_factory=list)
    step_numbers: list[int] = field(default_factory=list)  # ranks share these
    tables: dict[str, dict[str, Calls]] = field(default_factory=lambda: {name: defaultdict(Calls) for name in TABLES})

    def add(self, part: Part) -> None:
        work = find_work(part, name_pattern())
        work = work.take(np.argsort(work.start, kind="stable"))
        self._add("kernels", part, part.events.name[work.row], work.duration, work.step, work.implausible)
        self._add_operators(part, work)
        self._add_annotations(part, work)
        self.step_durations += [step.end - step.start for step in part.steps]
        self.step_numbers += [step.number for step in part.steps]

    def _add(self, table: str, part: Part, names: Column, durations: Column, steps: Column, doubtful: Column) -> None:
        steps = np.where(steps < 0, -1, steps + len(self.step_durations))
        for name, members in groups(names):
            calls = self.tables[table][part.pool.text(name)]
            calls.durations.append(durations[members])
            calls.steps.append(steps[members])
            calls.implausible |= bool(doubtful[members].any())

    def _add_operators(self, part: Part, work: Work) -> None:
        """An operator's time is that of its kernels, whatever a vendor calls them."""
        owner = operators.holding(part, operators.working_operators(part), work.call)
        owner = np.where(owner < 0, operators.holding(part, part.rows(Kind.OPERATOR), work.call), owner)
        work, owner = work.take(owner >= 0), owner[owner >= 0]
        rows, firsts, call = np.unique(owner, return_index=True, return_inverse=True)
        order = np.argsort(firsts)
        durations, doubtful = (
            reduce_by(np.add, call, column, len(rows)) for column in (work.duration, work.implausible)
        )
        names = _renamed(part, rows[order], _operator_name)
        self._add("operators", part, names, durations[order], work.step[firsts[order]], doubtful[order])

    def _add_annotations(self, part: Part, work: Work) -> None:
        events = part.events
        rows = part.named(part.rows(Kind.RANGE | Kind.DEVICE_RANGE), lambda name: not name.startswith("ProfilerStep#"))
        rows = rows[np.argsort(events.start[rows], kind="stable")]
        host = rows[part.kind[rows] == Kind.RANGE]
        steps = step_indices(part.steps, events.start[host])
        self._add(
            "annotations",
            part,
            _renamed(part, host, _range_name),
            events.end[host] - events.start[host],
            steps,
            host < 0,
        )
        # A range can be on a device twice, as Kineto drew it and as we did, so overlapping ones are joined.
        device = rows[part.kind[rows] == Kind.DEVICE_RANGE]
        on_host = set(part.map_texts(events.name[host], _range_name))
        for name, members in groups(_renamed(part, device, _range_name)):
            start, end = intervals.joined(events.start[device[members]], events.end[device[members]])
            first = np.searchsorted(work.start, start)
            steps = np.where(first < len(work), np.append(work.step, -1)[first], step_indices(part.steps, start))
            title = part.pool.text(name)
            names = np.full(len(start), part.pool.intern(f"{title} (on device)" if title in on_host else title))
            self._add("annotations", part, names, end - start, steps, names < 0)


def _renamed(part: Part, rows: Column, rename: Callable[[str], str]) -> Column:
    return part.map_texts(part.events.name[rows], lambda name: part.pool.intern(rename(name)), np.int64)


def _operator_name(name: str) -> str:
    if operators.COMPILED_KERNEL.match(name):
        return "compiled kernels"
    if operators.ATTENTION.match(operators.base_name(name)):
        return "aten::scaled_dot_product_attention" + "_backward" * name.endswith("backward")
    return name


def _range_name(name: str) -> str:
    return re.sub(r"(?<=^## Call CompiledFxGraph) \S+", "", name)  # the key changes with any edit
