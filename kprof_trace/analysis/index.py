"""One lazy index for each part, which all analyses share."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

from kprof_trace.analysis.hints import NO_HINTS, Hints
from kprof_trace.knowledge import categories, kernel_names, runtimes
from kprof_trace.knowledge.categories import Category
from kprof_trace.model import paths
from kprof_trace.model.columns import (
    FOREVER,
    Amounts,
    Column,
    Ids,
    Mask,
    Rows,
    Table,
    Times,
    map_rows,
    marked,
    pick,
    spread,
)
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part
from kprof_trace.model.timeline import Rank, Timeline
from kprof_trace.passes.enrich import bandwidth, collectives
from kprof_trace.passes.enrich.call_sites import CallSiteFinder

CPU = "CPU"  # the device on which the host's operators compute


class WorkKind(IntEnum):
    COMPUTE = 0
    COMMUNICATION = 1
    COPY = 2


@dataclass(frozen=True, eq=False)
class WorkRuns(Table):
    """One row for each run of a kernel, copy or memset, or on a CPU of an operator that computes."""

    row: Rows
    name: Ids
    start: Times
    end: Times
    kind: Ids
    device: Rows  # an index into `Index.device_names`
    step: Rows
    operator: Ids
    operator_call: Ids
    bytes: Amounts  # that it reads and writes
    flops: Amounts
    masked_flops: Amounts
    precision: Ids
    estimated: Mask
    crosses_link: Mask  # a copy that is not known to stay within its device
    implausible: Mask

    @property
    def duration(self) -> Times:
        return self.end - self.start

    @property
    def trusted(self) -> WorkRuns:
        """The work whose duration can be believed."""
        return self.take(~self.implausible) if self.implausible.any() else self


class Index:
    """Lookups into one part, each computed on first use. Those about events have a cell for every event."""

    def __init__(self, rank: Rank, part: Part, hints: Hints = NO_HINTS) -> None:
        self.rank, self.part, self.hints = rank, collectives.add_users(part, hints.communication), hints
        self._call_sites: dict[str, Column] = {}

    def __getstate__(self) -> dict[str, Any]:
        """What the finder has found is kept elsewhere, and its own tables are large."""
        return {name: value for name, value in vars(self).items() if name != "finder"}

    def with_call_sites(self) -> Index:
        """Work out now what most summaries ask for."""
        for name in ("module", "line", "shape", "backward"):
            self.call_site(name, self.work)
        return self

    def positions_in(self, rows: Rows) -> Rows:
        """Return each event's position among these rows, or -1."""
        return spread(rows, np.arange(len(rows), dtype=np.int32), len(self.part.events))

    @cached_property
    def launch(self) -> Rows:
        """The runtime call that launched each event, or -1."""
        return self.part.launch_calls()

    @cached_property
    def row_in_work(self) -> Rows:
        """Each event's row in `work`, or -1."""
        return self.positions_in(self.work.row)

    @cached_property
    def row_in_costs(self) -> Rows:
        return self.positions_in(self.part.costs.row)

    @cached_property
    def device_names(self) -> list[str]:
        names = self.part.device_numbers()[0]
        return names if CPU in names else [*names, CPU]

    @cached_property
    def work(self) -> WorkRuns:
        """All the work, in time order."""
        part, events = self.part, self.part.events
        owned = part.work.take(np.lexsort((-events.end[part.work.row], events.start[part.work.row])))
        rows = owned.row
        communicates = marked(part.collectives.row, len(events))[rows] & events.are(Kind.KERNEL, rows)
        copies = events.are(Kind.COPY | Kind.MEMSET, rows) | part.map_names(rows, runtimes.is_copy_kernel, bool)
        device = part.device_numbers()[1][events.track[rows]]
        cost = self.row_in_costs[rows]
        size, passes = pick(part.costs.bytes, cost), bandwidth.passes(part, rows)
        return WorkRuns(
            row=rows,
            name=events.name[rows],
            start=events.start[rows],
            end=events.end[rows],
            kind=np.select([copies, communicates], [WorkKind.COPY, WorkKind.COMMUNICATION], WorkKind.COMPUTE),
            device=np.where(device < 0, self.device_names.index(CPU), device),
            step=events.step[rows],
            operator=owned.operator,
            operator_call=owned.operator_call,
            bytes=np.where((size < 0) | (size >= 2**62), size, size * passes),
            flops=pick(part.costs.flops, cost),
            masked_flops=np.maximum(pick(part.costs.masked_flops, cost), 0),
            precision=np.maximum(pick(part.costs.precision.astype(np.int64), cost), 0),
            estimated=events.have(Trait.ESTIMATED, rows),
            crosses_link=events.are(Kind.COPY, rows) & (passes == 1),
            implausible=events.have(Trait.IMPLAUSIBLE, rows),
        )

    @cached_property
    def finder(self) -> CallSiteFinder:
        return CallSiteFinder(self.part)

    @cached_property
    def category(self) -> Ids:
        """The `Category` of each row of `work`. Whatever an optimizer's update runs is the optimizer's."""
        part, work = self.part, self.work

        def of_names(operator: int, kernel: int) -> int:
            return categories.category_of(part.pool.text(operator), part.pool.text(kernel))

        found = map_rows(of_names, np.int8, work.operator, part.full_names(work.row))
        step = self.inside(Trait.OPTIMIZER_STEP, work.row)
        own = np.flatnonzero(step >= 0)
        is_update = part.events.start[self.on_host(work.row[own])] >= self.update_starts(step[own])
        found[own[is_update]] = Category.OPTIMIZER
        found[self.finder.as_captured("updates", work.row) > 0] = Category.OPTIMIZER
        found[work.kind == WorkKind.COPY] = Category.COPY
        found[work.kind == WorkKind.COMMUNICATION] = Category.COMMUNICATION
        return found

    @cached_property
    def operator_rows(self) -> Rows:
        """For each row of `work`, the event that has its operator's inputs, or -1. Replayed work has them itself.

        The owner is stored by name, so its slice is the innermost one of that name around the work or its launch.
        """
        part, work, callers = self.part, self.work, self.finder.callers
        scopes = part.rows(Kind.OPERATOR)
        scopes = scopes[np.isin(part.events.name[scopes], work.operator)]
        parent = spread(scopes, pick(scopes, callers.parents(scopes)), len(part.events))
        called = self.on_host(work.row)
        is_itself = (called >= 0) & (part.events.name[called] == work.operator)
        found = np.where(is_itself, called, callers.around(scopes, called))
        while (is_other := (found >= 0) & (part.events.name[found] != work.operator)).any():
            found[is_other] = parent[found[is_other]]
        found = np.where(marked(part.replayed.row, len(part.events))[work.row], work.row, found)
        return np.where(work.operator > 0, found, -1)

    def update_starts(self, steps: Rows) -> Times:
        """Return when these steps of an optimizer begin to update: after the backward pass, if a closure runs one.

        Lightning passes the whole forward and backward pass as a closure.
        """
        events = self.part.events
        ends = np.sort(np.append(-FOREVER, events.end[events.have(Trait.BACKWARD)]))
        last = ends[np.searchsorted(ends, events.end[steps], "right") - 1]
        return np.asarray(np.maximum(events.start[steps], last))

    def inside(self, trait: Trait, work_rows: Rows) -> Rows:
        """Return the host's slice with this trait in which each piece of work was launched or ran, or -1."""
        scopes = self.part.having(trait, self.part.rows(Kind.RANGE | Kind.OPERATOR))
        return self.finder.callers.around(scopes, self.on_host(work_rows))

    def on_host(self, work_rows: Rows) -> Rows:
        """Return each piece of work's launch, or on a CPU the work itself."""
        return np.where(self.part.events.are(Kind.DEVICE_WORK, work_rows), self.launch[work_rows], work_rows)

    def call_site(self, name: str, work: WorkRuns) -> Column:
        """Return a column of `CallSites`, such as "module" or "line", for some of the work."""
        if name == "operator":
            return work.operator
        if name == "category":
            titles = np.array([self.part.pool.intern(category.title) for category in Category])
            return titles[self.category[self.row_in_work[work.row]]]
        if name not in self._call_sites:
            self._call_sites[name] = self.call_site_of(name, self.work.row)
        return self._call_sites[name] if work is self.work else self._call_sites[name][self.row_in_work[work.row]]

    def call_site_of(self, name: str, rows: Rows) -> Column:
        """Return that column for any events. Values saved before the trace was filtered override computed ones."""
        saved = self.part.call_sites
        place = self.positions_in(saved.row)[rows] if len(saved) else None
        if place is not None and (place >= 0).all():
            return np.asarray(vars(saved)[name][place])
        found: Column = getattr(self.finder, name)(rows)
        return found if place is None else np.where(place >= 0, vars(saved)[name][place], found)

    def scopes(self, name: str) -> tuple[Rows, Ids]:
        """Return `CallSiteFinder.scopes`, or its result as saved before the trace was filtered."""
        saved = self.part.call_sites
        if not len(saved):
            return self.finder.scopes(name)
        is_scope = (self.row_in_work[saved.row] < 0) & ~self.part.events.instant[saved.row] & (vars(saved)[name] > 0)
        return saved.row[is_scope], vars(saved)[name][is_scope]

    def kernels_matching(self, pattern: re.Pattern[str], also: str | None = None) -> WorkRuns:
        """Return `work_matching`, without the graph replays whose kernels were not recorded."""
        work = self.work_matching(pattern, also)
        is_graph = self.part.events.have(Trait.WHOLE_GRAPH, work.row)
        return work.take(~is_graph) if is_graph.any() else work

    def work_matching(self, pattern: re.Pattern[str], also: str | None = None) -> WorkRuns:
        """Return the work whose name, operator, module or line matches. `also` names one more column to search."""
        if not pattern.pattern:
            return self.work
        owners = (self.call_site(name, self.work) for name in ("operator", "module", "line", also) if name)

        def matches(text: str) -> bool:
            return bool(text) and is_wanted(pattern, text)

        found = [self.part.map_texts(texts, matches, bool) for texts in (self.work.name, *owners)]
        return self.work.take(np.logical_or.reduce(found))


def is_wanted(pattern: re.Pattern[str], name: str) -> bool:
    """Return whether a filter matches a name on a path, or any form of a kernel's name."""
    return paths.matches(pattern, name) or kernel_names.matches(pattern, name)


def indexes(timeline: Timeline) -> Iterator[Index]:
    """Load the parts one at a time."""
    return (Index(rank, part) for rank, part in timeline.load())
