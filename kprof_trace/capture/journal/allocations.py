"""Turns the journal's records of memory into events and tables, like those that Kineto's export gives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kprof_trace._native import TOTALS_UNIT, Pool, Tag
from kprof_trace.capture.journal.calls import Calls
from kprof_trace.knowledge.frames import short_path
from kprof_trace.model import args, intervals
from kprof_trace.model.args import Arg
from kprof_trace.model.columns import Amounts, Ids, Rows, group_ids, groups, pick, reduce_by
from kprof_trace.model.fields import Field
from kprof_trace.model.memory import ALLOCATION, OUT_OF_MEMORY, Allocations, OutOfMemory
from kprof_trace.model.part import Part
from kprof_trace.model.tables import Events
from kprof_trace.model.tracks import Track, TrackList, gpu_name

TAGS = Tag.ALLOCATION, Tag.TOTALS, Tag.HELD, Tag.OUT_OF_MEMORY, Tag.CAPACITY
_FAILURE_FIGURES = "allocated", "reserved", "device_free", "largest_free"


def decode(calls: Calls, pool: Pool, track_of: Callable[[int, str], Track]) -> Part:
    calls = calls.take(np.argsort(calls.start, kind="stable"))
    changes, failures = calls.take(calls.are(Tag.ALLOCATION)), calls.take(calls.are(Tag.OUT_OF_MEMORY))
    changes, table = _with_totals(changes, calls.take(calls.are(Tag.TOTALS)))
    changes, table = _with_uses(changes, table, calls.take(calls.are(Tag.HELD)))
    capacity, usable = _capacities(changes, calls.take(calls.are(Tag.CAPACITY)), pool)
    both, part, tracks = Calls.concat([changes, failures]), Part(pool), TrackList()
    rows, track, device = np.arange(len(both), dtype=np.int32), *np.zeros((2, len(both)), np.uint32)
    for thread, own in groups(both.thread):
        track[own] = tracks.number(track_of(thread, ""))
    for number, own in groups(both.stream):
        device[own] = pool.intern(gpu_name(number - 1)) if number else 0
    count = len(changes)
    table = replace(table, row=rows[:count], device=device[:count], capacity=capacity, usable=usable)
    figures = {name: args.read(pool, failures.args, name).integers() for name in _FAILURE_FIGURES}
    failed = OutOfMemory.of(rows[count:], device[count:], failures.number, **figures)

    name = np.where(rows < count, pool.intern(ALLOCATION), pool.intern(OUT_OF_MEMORY))
    events = Events.of(both.start, both.start, name, pool.intern("cpu_instant_event"), track, both.args, instant=True)
    values = {
        "Bytes": Arg.of(both.number),
        "Addr": Arg.of(both.id.astype(np.int64), rows < count),
        "Total Allocated": Arg.of(np.append(table.total, failed.allocated)),
        "Total Reserved": Arg.of(np.append(table.reserved, failed.reserved), both.stream > 0),
        "Device Type": Arg.of(np.minimum(both.stream, 1)),
        "Device Id": Arg.of(both.stream.astype(np.int64) - 1),
        Field.ALLOCATED_AT.value: Arg.of_text(part.convert_texts(short_path, both.name)),
    }
    part = replace(part, tracks=tracks.freeze(), events=events, allocations=table, out_of_memory=failed)
    return part.with_args(rows, values)


def _with_totals(changes: Calls, totals: Calls) -> tuple[Calls, Allocations]:
    """A total that was corrected has two records, of which the larger holds. A change that lacks its own is dropped."""
    totals = totals.take(np.lexsort((totals.id, totals.start)))
    found = intervals.latest(totals.stream, totals.start, changes.stream, changes.start)
    is_whole = pick(totals.start, found) == changes.start
    changes, totals = changes.take(is_whole), totals.take(found[is_whole])
    reserved, split = (np.where(changes.stream > 0, half * TOTALS_UNIT, -1) for half in divmod(totals.number, 1 << 32))
    columns = {"bytes": changes.number, "address": changes.id, "reserved": reserved, "fragmented": split}
    return changes, Allocations.of(np.arange(len(changes)), total=totals.id, is_labelled=True, **columns)


def _with_uses(changes: Calls, table: Allocations, held: Calls) -> tuple[Calls, Allocations]:
    """Give its use to each allocation that a tensor was seen to hold, or to its release if it came before the part.

    Tensors that are there all through get one row for each device and use, just before that device's first change.
    """
    use, device = (half.astype(np.uint16) for half in divmod(held.stream, 1 << 8))
    place = group_ids(np.append(changes.stream, device), np.append(changes.id, held.id))[0]
    sides = place[: len(changes)], changes.start, place[len(changes) :], held.start
    before, after = intervals.latest(*sides), intervals.earliest(*sides)
    row = np.where(before >= 0, before, after)
    is_own = (row >= 0) & ((pick(changes.number, row) > 0) == (before >= 0))
    uses = reduce_by(np.minimum, row[is_own], use[is_own].astype(np.int64), len(changes), 255)
    table = replace(table, use=np.where(uses == 255, 0, uses).astype(np.uint8))

    lasting = np.flatnonzero((row < 0) & np.isin(device, changes.stream))
    lasting = lasting[np.argsort(use[lasting], kind="stable")]  # of several uses, the first counts
    lasting = lasting[group_ids(sides[2][lasting])[1]]
    group, firsts = group_ids(device[lasting], use[lasting])
    size, sample = reduce_by(np.add, group, held.number[lasting], len(firsts)), lasting[firsts]
    first = _first_of_each(changes.stream, device[sample])
    at, copied = changes.take(first), table.take(first)
    earlier = replace(at, start=at.start - 1, id=held.id[sample], number=size, name=0 * at.name)
    of_earlier = replace(
        copied,
        bytes=size,
        address=earlier.id.astype(np.int64),
        use=use[sample].astype(np.uint8),
        is_earlier=size > 0,
        total=np.maximum(copied.total - copied.bytes, 0),
    )
    return Calls.concat([earlier, changes]), Allocations.concat([of_earlier, table])


def _first_of_each(devices: Ids, wanted: Ids) -> Rows:
    present, first = np.unique(devices, return_index=True)
    return first[np.searchsorted(present, wanted)]


def _capacities(changes: Calls, stated: Calls, pool: Pool) -> list[Amounts]:
    """The last record of each device holds, since libraries take their own memory as the job goes."""
    last = intervals.latest(
        stated.stream, stated.start, changes.stream, 0 * changes.start + stated.start.max(initial=0)
    )
    return [pick(args.read(pool, stated.args, name).integers(), last).clip(0) for name in ("capacity", "usable")]
