"""The tables about memory. A device is named by a text, which is empty for the host. An unknown amount is -1."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np

from kprof_trace.model.columns import FOREVER, Amounts, Column, Content, Ids, Mask, Rows, Table, column, distinct

ALLOCATION, OUT_OF_MEMORY = "[memory]", "[OutOfMemory]"  # the names of their instants, as Kineto has them


class Use(IntEnum):
    """What memory is for, which reports call its role. The values are saved in files, so they never change."""

    UNDECIDED = 0  # enrichment has yet to decide
    PARAMETERS = 1
    GRADIENTS = 2
    OPTIMIZER = 3
    ACTIVATIONS = 4
    OTHER = 5

    @property
    def key(self) -> str:
        return self.name.lower()

    @property
    def noun(self) -> str:
        return "optimizer state" if self is Use.OPTIMIZER else self.key


NAMED_USES = (Use.PARAMETERS, Use.GRADIENTS, Use.OPTIMIZER, Use.ACTIVATIONS)
USES = (*NAMED_USES, Use.OTHER)


@dataclass(frozen=True, eq=False)
class Allocations(Table):
    """Instants at which memory was allocated or freed. Each has its device's totals, so any filter leaves them true."""

    row: Rows = column(np.int32, content=Content.EVENTS)
    device: Ids = column(np.uint32, content=Content.TEXTS)
    bytes: Column = column(np.int64)  # negative when it is freed
    address: Ids = column(np.int64, -1)
    use: Ids = column(np.uint8)
    is_earlier: Mask = column(np.bool_)  # it stands for all of its use that is there from before the part to its end
    is_fixed: Mask = column(np.bool_)  # it is a temporary with a parameter's size, whatever the batch

    # In use afterwards. What the named uses leave of the total is OTHER.
    total: Amounts = column(np.int64, -1)
    parameters: Amounts = column(np.int64)
    gradients: Amounts = column(np.int64)
    optimizer: Amounts = column(np.int64)
    activations: Amounts = column(np.int64)
    is_partial: Mask = column(np.bool_)  # the totals leave out what was allocated before the trace
    is_labelled: Mask = column(np.bool_)  # the recording saw which tensors are parameters and optimizer state

    reserved: Amounts = column(np.int64, -1)  # by a caching allocator
    fragmented: Amounts = column(np.int64, -1)  # the free parts of the segments that it cannot give back
    capacity: Amounts = column(np.int64)  # of the device, or 0 if that is unknown
    usable: Amounts = column(np.int64)  # that, without what others hold and within any limit that the job has set

    # These copy nothing if they need not, since the table is wide and a snapshot has millions of rows.

    def sorted_by(self, time: Column) -> Self:
        return self if (time[1:] >= time[:-1]).all() else self.take(np.argsort(time, kind="stable"))

    def by_device(self) -> Iterator[tuple[int, Self]]:
        devices = distinct(self.device)
        return ((one, self.take(self.device == one) if len(devices) > 1 else self) for one in devices)


@dataclass(frozen=True, eq=False)
class OutOfMemory(Table):
    """Instants at which an allocation failed."""

    row: Rows = column(np.int32, content=Content.EVENTS)
    device: Ids = column(np.uint32, content=Content.TEXTS)
    bytes: Amounts = column(np.int64, -1)
    allocated: Amounts = column(np.int64, -1)
    reserved: Amounts = column(np.int64, -1)
    device_free: Amounts = column(np.int64, -1)
    largest_free: Amounts = column(np.int64, -1)  # of the blocks that are reserved


def lifetimes(address: Ids, size: Column) -> Ids:
    """For one device's changes in time order, return the change at which each allocation ends, or FOREVER."""
    order = np.argsort(address, kind="stable")
    earlier, later = order[:-1], order[1:]
    # An address that is given out again was freed in between, even if that was not recorded.
    ends = (address[earlier] == address[later]) & (size[earlier] > 0) & (address[earlier] >= 0)
    freed_at = np.full(len(address), FOREVER)
    freed_at[earlier[ends]] = later[ends]
    return freed_at


def level_of(size: Column, since: Ids, until: Ids, count: int) -> Amounts:
    """Return the sum of the sizes that are alive after each of `count` changes. `until` may be FOREVER."""
    steps = np.zeros(count + 1, np.int64)
    np.add.at(steps, since, size)
    np.subtract.at(steps, np.minimum(until, count), size)
    return np.cumsum(steps[:-1])
