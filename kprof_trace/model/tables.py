"""The tables that a part is made of. Their rows are in no particular order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from kprof_trace.model.columns import Amounts, Column, Content, Ids, Mask, Rows, Table, Times, column
from kprof_trace.model.kinds import FLAGS, Kind, Trait

LINK_ID_LIMIT = 1 << 40  # the arrows within a part are numbered from here


@dataclass(frozen=True, eq=False)
class Events(Table):
    """Slices and instants."""

    start: Times = column(np.int64)
    end: Times = column(np.int64)
    name: Ids = column(np.uint32, content=Content.TEXTS)
    category: Ids = column(np.uint32, content=Content.TEXTS)
    track: Ids = column(np.uint32)
    args: Column = column(np.uint32)  # handles in the part's pool
    instant: Mask = column(np.bool_)
    kind: Column = column(FLAGS, Kind.OTHER)
    traits: Column = column(FLAGS)
    step: Rows = column(np.int32, -1)  # an index into the part's steps

    @property
    def duration(self) -> Times:
        return self.end - self.start

    def are(self, kinds: Kind, rows: Rows | slice = slice(None)) -> Mask:
        return (self.kind[rows] & FLAGS(kinds)).astype(bool)

    def have(self, traits: Trait, rows: Rows | slice = slice(None)) -> Mask:
        """Mark the events, of all or of these rows, that have any of these traits."""
        return (self.traits[rows] & FLAGS(traits)).astype(bool)


@dataclass(frozen=True, eq=False)
class Samples(Table):
    """Values of counters."""

    time: Times = column(np.int64)
    track: Ids = column(np.uint32)
    value: Column = column(np.float64)


@dataclass(frozen=True, eq=False)
class Arrows(Table):
    source: Rows = column(np.int32, content=Content.EVENTS)
    target: Rows = column(np.int32, content=Content.EVENTS)


@dataclass(frozen=True, eq=False)
class Links(Table):
    """The ends of arrows that join two parts. Both ends of an arrow have the same id."""

    row: Rows = column(np.int32, content=Content.EVENTS)
    id: Ids = column(np.int64)
    outgoing: Mask = column(np.bool_)


@dataclass(frozen=True, eq=False)
class Launches(Table):
    """Pairs of a device event and the runtime call that launched it."""

    row: Rows = column(np.int32, content=Content.EVENTS)
    call: Rows = column(np.int32, content=Content.EVENTS)


@dataclass(frozen=True, eq=False)
class Work(Table):
    """What reports count: kernels, copies and memsets, and on a CPU the operators that compute.

    The owning operator is stored by name, so that it survives a filter that removes the operator's slice.
    """

    row: Rows = column(np.int32, content=Content.EVENTS)
    operator: Ids = column(np.uint32, content=Content.TEXTS)  # the empty text for none
    operator_call: Ids = column(np.int32, -1, Content.LABELS)  # equal for the work of one call


@dataclass(frozen=True, eq=False)
class Costs(Table):
    """Bytes and FLOPs. An operator's cost is split among its kernels by duration, so each has the operator's rate."""

    row: Rows = column(np.int32, content=Content.EVENTS)
    bytes: Amounts = column(np.int64, -1)
    flops: Amounts = column(np.int64, -1)
    masked_flops: Amounts = column(np.int64)  # the FLOPs among those that an attention mask discards
    precision: Ids = column(np.uint32, content=Content.TEXTS)  # of its matmuls, or the empty text if it has none


@dataclass(frozen=True, eq=False)
class Copies(Table):
    """The direction and the host memory of each copy. A column is false where the profiler does not say."""

    row: Rows = column(np.int32, content=Content.EVENTS)
    to_device: Mask = column(np.bool_)
    to_host: Mask = column(np.bool_)
    within_device: Mask = column(np.bool_)  # it reads and writes one device's memory, and so crosses no link
    pageable: Mask = column(np.bool_)
    pinned: Mask = column(np.bool_)


@dataclass(frozen=True, eq=False)
class CompilerEvents(Table):
    """torch.compile's compilations, the markers inside them, and the calls of its compiled functions."""

    row: Rows = column(np.int32, content=Content.EVENTS)
    compile_id: Ids = column(np.uint32, content=Content.TEXTS)  # such as "3/1", or the empty text if it states none
    is_region: Mask = column(np.bool_)  # it is one call of a compiled function
    compiles_backward: Mask = column(np.bool_)


@dataclass(frozen=True, eq=False)
class GraphEntries(Table):
    """Pairs of work and the graph replay or compiled graph that it ran in. Work may be in one of each."""

    row: Rows = column(np.int32, content=Content.EVENTS)
    graph: Rows = column(np.int32, content=Content.EVENTS)
    graph_size: Amounts = column(np.int64)  # of a replay: how many entries it had before any filter


@dataclass(frozen=True, eq=False)
class Replayed(Table):
    """The call sites that a graph's capture gives to the work of its replays.

    The slices that are drawn for that work are listed too. That of a module or a range has only its own path.
    """

    row: Rows = column(np.int32, content=Content.EVENTS)
    call: Rows = column(np.int32, content=Content.EVENTS)  # the replay's launch
    shape: Ids = column(np.uint32, content=Content.TEXTS)
    module: Ids = column(np.uint32, content=Content.TEXTS)
    line: Ids = column(np.uint32, content=Content.TEXTS)
    range: Ids = column(np.uint32, content=Content.TEXTS)  # below the ranges around the launch
    backward: Mask = column(np.bool_)
    updates: Mask = column(np.bool_)  # it is part of an optimizer's update


@dataclass(frozen=True, eq=False)
class Batches(Table):
    """The ranges in which a language model runs one batch. An amount that is unknown is -1."""

    row: Rows = column(np.int32, content=Content.EVENTS)
    prefill_tokens: Amounts = column(np.int64)
    decode_tokens: Amounts = column(np.int64)
    requests: Amounts = column(np.int64, -1)
    cached_tokens: Amounts = column(np.int64, -1)  # of its requests, with the new ones
    delay: Times = column(np.int64)  # from the range's start to that of its work
    time: Times = column(np.int64)  # from then to the end of its work
    runs: Amounts = column(np.int64)  # how much work it had before any filter
    compiles: Mask = column(np.bool_)  # or captures a graph

    @property
    def tokens(self) -> Amounts:
        is_known = (self.prefill_tokens >= 0) & (self.decode_tokens >= 0)
        return np.where(is_known, self.prefill_tokens + self.decode_tokens, -1)


@dataclass(frozen=True, eq=False)
class Collectives(Table):
    """Communication: kernels, and the ranges in which a CPU library such as Gloo communicates."""

    row: Rows = column(np.int32, content=Content.EVENTS)
    operation: Ids = column(np.uint32, content=Content.TEXTS)  # from `knowledge.collectives.operation_of`
    group: Ids = column(np.int64)  # a hash that is equal on all its ranks, or 0 where the source names none
    elements: Amounts = column(np.int64, -1)  # in the message that it sends
    sequence: Ids = column(np.int64, -1)  # its number within its group


@dataclass(frozen=True, eq=False)
class Messages(Table):
    """The bytes that a collective moves on one rank, and its process group."""

    row: Rows = column(np.int32, content=Content.EVENTS)
    sent: Amounts = column(np.int64, -1)
    received: Amounts = column(np.int64, -1)
    group_name: Ids = column(np.uint32, content=Content.TEXTS)
    group_size: Amounts = column(np.int64)  # 0 where the source does not say


@dataclass(frozen=True, eq=False)
class CallSites(Table):
    """Where in the program work and allocations come from. The table is filled just before a filter is applied.

    The slice of a module or a range has a row with only its own path. That of a compiled graph has its title in
    `operator`.
    """

    DESCRIBING: ClassVar = ("operator", "shape", "module", "line", "range", "backward")

    row: Rows = column(np.int32, content=Content.EVENTS)
    operator: Ids = column(np.uint32, content=Content.TEXTS)
    shape: Ids = column(np.uint32, content=Content.TEXTS)  # the operator with its inputs
    module: Ids = column(np.uint32, content=Content.TEXTS)  # as `model.paths` writes it
    line: Ids = column(np.uint32, content=Content.TEXTS)
    range: Ids = column(np.uint32, content=Content.TEXTS)  # likewise a path
    backward: Mask = column(np.bool_)


@dataclass(frozen=True, eq=False)
class CollectiveWaits(Table):
    """Collectives that a merge matched with those of other ranks."""

    row: Rows = column(np.int32, content=Content.EVENTS)
    wait: Times = column(np.int64)  # from its start to the last rank's
    last_rank: Ids = column(np.int64)
    ranks: Amounts = column(np.int64)  # the number of participants that the merge found
    collective: Ids = column(np.int64, -1)  # an id that is equal on all of those ranks


class Step(NamedTuple):
    """One step of a job. `start` and `end` are on the host.

    The queued times say how long the devices still needed, at those two times, for the work already launched.
    """

    number: int
    start: int
    end: int
    queued_at_start: int = 0
    queued_at_end: int = 0
    cut_short: bool = False  # the profiler stopped during it, so it stays out of statistics

    @property
    def span(self) -> tuple[int, int]:
        """Return its start and end once the devices, too, have finished what was queued by then."""
        return self.start + self.queued_at_start, self.end + self.queued_at_end

    @property
    def time(self) -> int:
        """Return the time that the step adds to the job. When the host runs ahead, the devices determine it."""
        return (self.end + self.queued_at_end) - (self.start + self.queued_at_start)


def step_bounds(steps: Sequence[Step]) -> tuple[Times, Times]:
    """Return the starts and the ends, on the host."""
    return np.array([step.start for step in steps], np.int64), np.array([step.end for step in steps], np.int64)
