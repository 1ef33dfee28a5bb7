"""Divides the runtime calls that block the host among three findings: pageable copies, other copies, and syncs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from kprof_trace.analysis.explain.candidates import Candidate, Evidence, time_by_step, zero_factors
from kprof_trace.analysis.explain.graph.causes import Cause
from kprof_trace.analysis.explain.graph.host_intervals import inside
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.locations import location_of
from kprof_trace.knowledge import blocking
from kprof_trace.knowledge.blocking import Waits
from kprof_trace.model.columns import FOREVER, Column, Rows, Times, pick, reduce_by
from kprof_trace.model.kinds import Kind
from kprof_trace.util.text import counted, duration, size

_SCALAR_BYTES = 1024  # a copy this small only reads back a value, so its cost is the wait


@dataclass
class Blocked(Evidence):
    is_inferred: bool = False  # what some call waited for is a guess

    @property
    def caveat(self) -> str | None:
        return "The trace has no sync records, so which stream it waits for is a guess." if self.is_inferred else None


@dataclass
class Copied(Blocked):
    bytes: int = 0
    copy_ns: int = 0

    @property
    def covered_ns(self) -> int:
        return self.time_ns + self.copy_ns

    @property
    def sentence(self) -> str:
        held = f"{counted(self.count, 'call')} of {self.example} blocked the CPU for {duration(self.time_ns)}"
        return f"{held}, to copy {size(self.bytes)} in {duration(self.copy_ns)}."


_B = TypeVar("_B", bound=Blocked)


class BlockingCalls:
    """A call counts as a copy if the operator that made it moves data, and otherwise as a sync."""

    def __init__(self, graph: PartGraph) -> None:
        self._graph = graph
        tasks, syncs, part, work = graph.tasks, graph.syncs, graph.host.part, graph.host.index.work
        waiting = [syncs.calls_that(waits) for waits in (Waits.STREAM, Waits.EVENT, Waits.DEVICE)]
        waiting.append(part.named(graph.dependencies.call[graph.dependencies.call >= 0], blocking.polls))
        calls = np.unique(np.concatenate([*waiting, tasks.call[syncs.blocks_host | syncs.is_pageable]]))
        # After the last launch, the host has nothing left to run ahead with.
        calls = calls[part.events.start[calls] <= tasks.issued.max()]
        calls = calls[
            (part.events.start[calls] >= graph.host.survey.warm_up_end) & ~np.isin(calls, tasks.lead_in.calls)
        ]
        calls = calls[~inside(graph.start_up, graph.host.spans(calls)[0])]
        self._calls = calls[~part.map_names(calls, blocking.allocates, bool)]
        copies = np.flatnonzero(part.events.are(Kind.COPY, tasks.row) & (tasks.call >= 0))
        copies = copies[pick(work.crosses_link.astype(int), tasks.work_row[copies]) != 0]
        is_scalar = (tasks.bytes[copies] >= 0) & (tasks.bytes[copies] <= _SCALAR_BYTES)
        self._copies = copies[~is_scalar | part.are_copies(part.copies.to_device, tasks.row[copies])]
        owners = self.owner_of(np.concatenate([self._calls, tasks.call[self._copies]]))
        self._owner, self._copy_owner = np.split(owners, [len(self._calls)])

    def owner_of(self, calls: Rows) -> Rows:
        """Return the operator that made each call, or the call itself if none did."""
        operator = self._graph.host.index.finder.callers.around(self._graph.host.called, calls)
        return np.where(operator >= 0, operator, calls)

    def time_in(self, calls: Rows) -> Times:
        """Return how long each call held its thread. The last poll of a loop stands for the whole loop."""
        host, waits = self._graph.host, self._graph.dependencies.take(self._graph.dependencies.blocks)
        since, until = host.spans(calls)
        blocked_since = reduce_by(np.minimum, waits.call, waits.blocked_since, len(host.part.events) + 1, FOREVER)
        since = np.minimum(since, blocked_since[calls])
        # A wait for the lead-in is not the job's.
        lead_in_end = self._graph.tasks.lead_in_end
        return np.asarray(until - np.clip(host.point(host.thread[calls], lead_in_end), since, until))

    def syncs(self) -> Rows:
        return np.asarray(self._calls[~np.isin(self._owner, self._copy_owner)])

    def copies(self, pageable: bool) -> tuple[Rows, Rows]:
        """Return the calls and tasks of the pageable copies or the others. An operator with both counts as pageable."""
        is_pageable = self._graph.syncs.is_pageable[self._copies]
        has_pageable = np.isin(self._owner, self._copy_owner[is_pageable])
        chosen = has_pageable if pageable else np.isin(self._owner, self._copy_owner) & ~has_pageable
        moved = (is_pageable == pageable) & np.isin(self._copy_owner, self._owner[chosen])
        return self._calls.compress(chosen), self._copies.compress(moved)

    def unblocked_copies(self, calls: Rows, copies: Rows, factors: Column | None = None) -> Iterator[Candidate[Copied]]:
        """Yield a candidate for the result of `copies`, unless that is empty."""
        if len(calls):
            tasks = self._graph.tasks
            moved, time = int(np.maximum(tasks.bytes[copies], 0).sum()), int(tasks.duration[copies].sum())
            yield self.unblocked(calls, Copied(bytes=moved, copy_ns=time), factors=factors)

    def unblocked(self, calls: Rows, evidence: _B, subject: str = "", factors: Column | None = None) -> Candidate[_B]:
        """Return a candidate whose fix makes these calls return without waiting, and scales the tasks by `factors`."""
        graph, part = self._graph, self._graph.host.part
        times, owners = self.time_in(calls), self.owner_of(calls)
        staging = np.isin(graph.intervals.row, calls) & (graph.intervals.cause == Cause.COPY)
        removed = np.isin(graph.dependencies.call, calls)
        seen = replace(
            evidence,
            count=len(np.unique(owners)),
            time_ns=int(times.sum()),
            location=location_of(graph.host, int(calls[times.argmax()])),
            by_step=time_by_step(graph, part.events.start[calls], times),
            example=part.name(int(owners[times.argmax()])),
            sampled=graph.host.samples.within(graph.host.spans(calls)),
            is_inferred=bool((removed & graph.dependencies.inferred).any()),
        )
        return Candidate(seen, graph.change(zero_factors(staging, len(staging)), factors, removed), subject)
