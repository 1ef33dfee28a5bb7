"""One lazy index for each part, which all analyses share."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from kprof_trace.model.columns import Amounts, Ids, Mask, Rows, Table, Times, marked, pick, spread
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part
from kprof_trace.model.timeline import Rank, Timeline
from kprof_trace.passes.enrich import collectives

CPU = "CPU"  # the device on which the host's operators compute


class WorkKind(IntEnum):
    COMPUTE = 0
    COMMUNICATION = 1
    COPY = 2


@dataclass(frozen=True, eq=False)
class WorkRuns(Table):
    """Pieces of work, with all that is known of each."""

    row: Rows
    name: Ids
    start: Times
    end: Times
    kind: Ids
    device: Rows  # an index into `Index.device_names`
    step: Rows
    operator: Ids
    operator_call: Ids
    bytes: Amounts
    flops: Amounts
    estimated: Mask
    cost_elsewhere: Mask
    implausible: Mask

    @property
    def duration(self) -> Times:
        return self.end - self.start

    @property
    def trusted(self) -> WorkRuns:
        """The work whose duration can be believed."""
        return self.take(~self.implausible) if self.implausible.any() else self


class Index:
    """Each answer is worked out when it is first asked for. Those about events have a cell for every row."""

    def __init__(self, rank: Rank, part: Part) -> None:
        self.rank, self.part = rank, part

    @cached_property
    def launch(self) -> Rows:
        """The call that asked for each event, or -1."""
        return spread(self.part.launches.row, self.part.launches.call, len(self.part.events))

    @cached_property
    def place_in_work(self) -> Rows:
        """Each event's row in `work`, or -1."""
        return spread(self.work.row, np.arange(len(self.work), dtype=np.int32), len(self.part.events))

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
        copies = events.are(Kind.COPY | Kind.MEMSET, rows)
        device = part.device_numbers()[1][events.track[rows]]
        cost = spread(part.costs.row, np.arange(len(part.costs), dtype=np.int32), len(events))[rows]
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
            bytes=pick(part.costs.bytes, cost),
            flops=pick(part.costs.flops, cost),
            estimated=events.have(Trait.ESTIMATED, rows),
            cost_elsewhere=events.have(Trait.COST_ELSEWHERE, rows),
            implausible=events.have(Trait.IMPLAUSIBLE, rows),
        )

    def work_matching(self, pattern: re.Pattern[str]) -> WorkRuns:
        if not pattern.pattern:
            return self.work
        return self.work.take(self.part.map_texts(self.work.name, lambda name: bool(pattern.search(name)), bool))


def indexes(timeline: Timeline, communication: Sequence[re.Pattern[str]] = ()) -> Iterator[Index]:
    """Load the parts one at a time. `communication` names more kernels to count as that."""
    for rank, part in timeline.load():
        yield Index(rank, collectives.add_users(part, communication))
