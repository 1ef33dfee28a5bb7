"""The table of what events do in parallel training: the ranges of its libraries, and the messages between two ranks."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from kprof_trace.model.columns import Amounts, Content, Ids, Mask, Rows, Table, Times, column


class Purpose(IntEnum):
    """The values are saved in files, so they never change."""

    SEND = 1
    RECEIVE = 2
    BACKWARD = 3  # a range that is named as a backward pass, in a trace that lacks autograd's own nodes
    ACCUMULATES = 4  # autograd's node for a parameter's gradient, from which DDP, FSDP 1 and DeepSpeed reduce it
    CUSTOM_NODE = 5  # any other node of autograd's that is not built in, such as those of tensor parallelism
    REDUCES = 6  # a library packs, reduces or unpacks gradients
    GATHERS = 7  # a library gathers a layer's parameters


class Library(IntEnum):
    NONE = 0
    DDP = 1
    FSDP1 = 2
    FSDP2 = 3


@dataclass(frozen=True, eq=False)
class ParallelRanges(Table):
    """The row of a send or a receive is the kernel, or the host's range, that carries it.

    A kernel of batched sends and receives has a row for each of them, in the order of the calls. The columns after
    `library` are only for messages.
    """

    row: Rows = column(np.int32, content=Content.EVENTS)
    purpose: Ids = column(np.uint8)
    library: Ids = column(np.uint8)
    group: Ids = column(np.int64)  # as in `Collectives`
    peer: Ids = column(np.int64, -1)  # the other rank's number in the job
    place: Ids = column(np.int64, -1)  # its number in the group
    tag: Ids = column(np.int64)
    elements: Amounts = column(np.int64, -1)
    lead: Times = column(np.int64)  # by which a host's call begins before its range. It may send the data meanwhile
    # A merge sets these two.
    link: Ids = column(np.int64, -1)  # equal on both ends, and numbered like `CollectiveWaits.collective`
    tail: Times = column(np.int64)  # for which a host's send stays open after it was received, until its wait()

    @property
    def are_messages(self) -> Mask:
        return np.asarray((self.purpose == Purpose.SEND) | (self.purpose == Purpose.RECEIVE))

    @property
    def messages(self) -> ParallelRanges:
        return self.take(self.are_messages)

    def rows_that(self, purpose: Purpose) -> Rows:
        return self.row.compress(self.purpose == purpose)
