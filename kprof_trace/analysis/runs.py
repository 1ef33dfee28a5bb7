"""What one run spent on each kernel, operator and annotation, in the form that a comparison needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np

from kprof_trace.analysis.index import Index
from kprof_trace.knowledge.operators import common_name, without_cache_key
from kprof_trace.model import intervals
from kprof_trace.model.columns import Ids, Mask, Rows, Table, Times, groups, number_by_first_use, reduce_by
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part
from kprof_trace.model.tables import Step


class Grouping(StrEnum):
    KERNELS = "kernels"
    OPERATORS = "operators"
    ANNOTATIONS = "annotations"


@dataclass
class Calls:
    """The calls of one name, in order. Their steps index the run's, and are -1 outside any."""

    durations: list[Times] = field(default_factory=list)
    steps: list[Rows] = field(default_factory=list)
    implausible: bool = False  # some were left out for that reason


@dataclass(frozen=True, eq=False)
class _Timed(Table):
    name: Ids
    duration: Times
    step: Rows
    implausible: Mask


class Run:
    def __init__(self) -> None:
        self.steps: list[Step] = []  # of all its ranks, which share their numbers
        self.calls: dict[Grouping, dict[str, Calls]] = {grouping: defaultdict(Calls) for grouping in Grouping}

    def add(self, index: Index) -> None:
        part, work = index.part, index.work
        self._add(Grouping.KERNELS, part, _Timed(work.name, work.duration, work.step, work.implausible))
        self._add(Grouping.OPERATORS, part, _operators(index))
        self._add(Grouping.ANNOTATIONS, part, _annotations(part))
        self.steps += part.steps

    def _add(self, grouping: Grouping, part: Part, timed: _Timed) -> None:
        steps = np.where(timed.step < 0, -1, timed.step + len(self.steps))
        for name, members in groups(timed.name):
            calls, trusted = self.calls[grouping][part.pool.text(name)], members[~timed.implausible[members]]
            calls.durations.append(timed.duration[trusted])
            calls.steps.append(steps[trusted])
            calls.implausible |= len(trusted) < len(members)


def _operators(index: Index) -> _Timed:
    """An operator's time is that of its kernels, whatever a vendor calls them."""
    work = index.work.take(index.work.operator_call >= 0)
    call, labels = number_by_first_use(work.operator_call)
    first = work.take(np.unique(call, return_index=True)[1])
    return _Timed(
        name=_renamed(index.part, first.operator, common_name),
        duration=reduce_by(np.add, call, work.duration, len(labels)),
        step=first.step,
        implausible=reduce_by(np.logical_or, call, work.implausible, len(labels)),
    )


def _annotations(part: Part) -> _Timed:
    events = part.events
    host, device = (part.in_time_order(part.lacking(Trait.STEP, part.rows(k))) for k in (Kind.RANGE, Kind.DEVICE_RANGE))
    host_names = _renamed(part, events.name[host], without_cache_key)
    durations = events.end[host] - events.start[host]
    found = [_Timed(host_names, durations, events.step[host], events.have(Trait.IMPLAUSIBLE, host))]
    also_on_host = set(host_names.tolist())
    # A range can be on a device twice, as its profiler drew it and as we did, so overlapping ones are joined.
    for name, members in groups(_renamed(part, events.name[device], without_cache_key)):
        rows = device[members]
        start, end = intervals.joined(events.start[rows], events.end[rows])
        first_rows = rows[np.searchsorted(events.start[rows], start)]
        title = part.pool.intern(f"{part.pool.text(name)} (on device)") if name in also_on_host else name
        implausible = events.have(Trait.IMPLAUSIBLE, first_rows)
        found.append(_Timed(np.full(len(start), title), end - start, events.step[first_rows], implausible))
    return _Timed.concat(found)


def _renamed(part: Part, names: Ids, rename: Callable[[str], str]) -> Ids:
    return part.map_texts(names, lambda name: part.pool.intern(rename(name)), np.int64)
