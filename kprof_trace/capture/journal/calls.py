"""A journal's records as a table, with each beginning joined to its end."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from kprof_trace import _native
from kprof_trace._native import Chunks, Phase, Pool, Tag
from kprof_trace.model import args
from kprof_trace.model.args import Arg
from kprof_trace.model.columns import Column, Ids, Mask, Rows, Table, Times, column, distinct
from kprof_trace.model.fields import LEFT_OPEN, Mark
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.reasons import Reason
from kprof_trace.util.text import listing


@dataclass(frozen=True, eq=False)
class Calls(Table):
    """Calls, complete slices and instants, in the order in which they were written. Times are on the raw clock."""

    start: Times = column(np.int64)
    end: Times = column(np.int64)
    is_open: Mask = column(np.bool_)  # it has begun, and no record ends it
    id: Ids = column(np.uint64)  # by which a later record would end it
    tag: Column = column(np.uint8)
    phase: Column = column(np.uint8)
    name: Ids = column(np.uint32)  # a text in the pool that comes with the table
    args: Column = column(np.uint32)  # a handle in that pool
    number: Ids = column(np.int64)  # its tag says what this is
    stream: Ids = column(np.uint16)
    thread: Ids = column(np.uint32)
    torch_thread: Ids = column(np.uint16)

    def are(self, *tags: Tag) -> Mask:
        found = np.zeros(len(self), bool)
        for tag in tags:
            found |= self.tag == np.uint8(tag)
        return found

    @property
    def is_sampled(self) -> Mask:
        """Marks what goes on whether or not the job does: samples, and the flushes of CUPTI."""
        return self.are(Tag.STACK, Tag.READING, Tag.DELIVERY, Tag.UNFINISHED, Tag.CUPTI_OVERHEAD)

    def ending_at(self, time: int) -> Calls:
        """Give the open calls this end."""
        return replace(self, end=np.where(self.is_open, time, self.end)) if self.is_open.any() else self

    def with_args(self, pool: Pool, rows: Rows, added: Mapping[str, Arg]) -> Calls:
        if not len(rows):
            return self
        handles = self.args.copy()
        handles[rows] = args.with_args(pool, handles[rows], added)
        return replace(self, args=handles)

    def with_left_open_mark(self, pool: Pool, rows: Rows) -> Calls:
        return self.with_args(pool, rows, {Mark.REPAIRED: Arg.repeated_text(pool, LEFT_OPEN, len(rows))})

    def note_left_open(self, pool: Pool, rows: Rows, diagnostics: Diagnostics) -> None:
        diagnostics.add(Reason.RANGE_LEFT_OPEN, len(rows), detail=listing(map(pool.text, distinct(self.name[rows])), 3))

    def without_steps_before(self, time: int) -> Calls:
        """Drop the steps that were found for a program which then turned out to mark its own."""
        return self.where(~self.are(Tag.STEP, Tag.DEVICE_STEP) | (self.end >= time)) if time else self


def read_calls(
    pool: Pool,
    chunks: Chunks,
    *,
    still_open: Calls | None = None,
    version: int = _native.LAYOUT_VERSION,
    began_at: int = 0,
    until: int = _native.TIME_LIMIT,
) -> tuple[Calls, int]:
    """Return the calls in these chunks, and how many records were damaged.

    The calls that were `still_open` at the last reading, or were held back, come first.
    Their names and arguments must be in the pool.
    """
    earlier = still_open or Calls.of()
    running = earlier.where(earlier.is_open)
    columns, torn = _native.read_chunks(pool, chunks, running.id, version, began_at, until)
    is_kept = columns["phase"] != Phase.END  # the record of its end is lost
    for name in columns.keys() - {"end", "is_open"} if len(running) else ():
        columns[name][: len(running)] = vars(running)[name]
    calls = Calls(**columns)
    if len(running) < len(earlier):
        calls = Calls.concat([earlier.take(~earlier.is_open), calls])
        is_kept = np.append(np.ones(len(earlier) - len(running), bool), is_kept)
        order = np.arange(len(calls))
        order[np.argsort(earlier.is_open, kind="stable")] = np.arange(len(earlier))
        return calls.take(order[is_kept[order]]), torn
    return calls.where(is_kept), torn
