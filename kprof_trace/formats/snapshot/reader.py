"""Lays out a memory snapshot: its allocations, its failures, and the passes of training that their stacks show."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from kprof_trace import _native
from kprof_trace._native import Pool
from kprof_trace.formats.input_file import InputFile
from kprof_trace.formats.protocol import Imported
from kprof_trace.formats.snapshot.stacks import Pass, Stacks
from kprof_trace.model import args
from kprof_trace.model.args import Arg
from kprof_trace.model.columns import Column, Ids, Times, group_ids, run_ends, run_starts
from kprof_trace.model.fields import Field, Mark
from kprof_trace.model.kinds import CATEGORY, Kind, Trait
from kprof_trace.model.memory import ALLOCATION, OUT_OF_MEMORY, Allocations, OutOfMemory, Use
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.part import Part, concat
from kprof_trace.model.reasons import Reason
from kprof_trace.model.tables import Events, Step
from kprof_trace.model.timeline import Clock, Device, Producer, Rank
from kprof_trace.model.tracks import Role, Track, gpu_name

_LATEST_US = 2**61 // 1000


def read(file: InputFile) -> Imported:
    pool, diagnostics = Pool(), Diagnostics()
    try:
        devices, frames, members, ends = _native.decode_snapshot(b"".join(file.chunks()))
    except ValueError as error:
        raise file.error(str(error)) from None
    devices = {number: changes for number, changes in devices.items() if len(changes["bytes"])}
    if not devices:
        raise file.error("is a memory snapshot in which nothing is allocated")
    is_timed = all(0 <= time < _LATEST_US for one in devices.values() for time in _extremes(one))
    first = min((time for one in devices.values() for time in _extremes(one)), default=0) * is_timed
    diagnostics.add(
        Reason.ONLY_MEMORY,
        detail="" if is_timed and first else "it has no history, which _record_memory_history() turns on",
    )
    rank = Rank(producer=Producer("torch memory snapshot"), devices=tuple(Device(gpu_name(one)) for one in devices))
    described = Stacks(pool, frames, members, ends)
    parts = [_of_device(pool, number, devices.pop(number), described, first) for number in list(devices)]
    steps = max((part.steps for part in parts), key=len)
    return Imported([(rank, replace(concat(parts), steps=steps))], diagnostics, None if first else Clock.LOCAL)


def _extremes(changes: dict[str, Any]) -> list[int]:
    times = changes["time_us"][changes["lasting"] :]
    return [int(times.min()), int(times.max())] if len(times) else []


def _times(changes: dict[str, Any], first_us: int) -> Times:
    """Entries are in order, and many share a microsecond, so each is moved to be 2 ns after the one before at least."""
    place = np.maximum(np.arange(len(changes["bytes"])) + 1 - changes["lasting"], 0)
    stated = 1000 * (np.maximum(changes.pop("time_us"), first_us) if first_us else place)
    return np.asarray(np.maximum.accumulate(stated - 2 * place) + 2 * place)


def _of_device(pool: Pool, number: int, changes: dict[str, Any], stacks: Stacks, first_us: int) -> Part:
    time, size, stack, failed = _times(changes, first_us), changes["bytes"], changes["stack"], changes["failure_row"]
    rows, device = np.arange(len(time), dtype=np.int32), pool.intern(gpu_name(number))
    is_lasting, of_pass = rows < changes["lasting"], stacks.of_pass[stack]
    use = np.select([of_pass == Pass.SETUP, is_lasting & (of_pass == Pass.UPDATE)], [Use.PARAMETERS, Use.OPTIMIZER])
    use[is_lasting & (stack == 0)] = Use.OTHER
    figures = size, changes["total"], changes["reserved"], changes["address"]
    failures = OutOfMemory.of(failed, device, *(cells[failed] for cells in figures), changes["largest_free"])

    line = stacks.line[stack] * (size > 0)
    alike, firsts = group_ids(size, line)
    values = {"Bytes": Arg.of(size[firsts]), Field.ALLOCATED_AT.value: Arg.of_text(line[firsts])}
    handles = args.with_args(pool, np.zeros(len(firsts), np.uint32), values)[alike]
    events = Events.of(time, time, pool.intern(ALLOCATION), pool.intern("cpu_instant_event"), 0, handles, True)
    events.name[failed] = pool.intern(OUT_OF_MEMORY)

    track, later = (
        Track("", f"passes on {gpu_name(number)}", Role.THREAD, thread=number),
        slice(changes["lasting"], None),
    )
    span = Events.of(time[:1] - 1, time[-1:] + 1, pool.intern("memory history"), pool.intern("overhead"))
    slices = [Part(pool, (track._replace(name="snapshot", role=Role.ASYNC),), span)]
    slices += [_passes(pool, track, time[later], size[later], of_pass[later], stacks)] if of_pass[later].any() else []
    totals = {key: changes.pop(key) for key in ("address", "total", "reserved", "fragmented")}
    allocations = Allocations.of(rows, device, size, use=use * (size > 0), **totals).drop_in_place(failed)
    return concat([Part(pool, (track,), events, allocations=allocations, out_of_memory=failures), *slices])


def _passes(pool: Pool, track: Track, time: Times, size: Column, of_pass: Ids, stacks: Stacks) -> Part:
    """A run of allocations in one pass is a slice. It takes in the releases that follow it, and are of that pass."""
    made = np.flatnonzero(size > 0)
    first, last = made[run_starts(of_pass[made])], made[run_ends(of_pass[made])]
    run_end = np.flatnonzero(run_ends(of_pass))
    last, kind = run_end[np.searchsorted(run_end, last)], of_pass[first]
    titles = "forward", "backward", f"Optimizer.step#{stacks.optimizer}.step", "model setup"
    is_range = kind == Pass.UPDATE
    events = Events.of(
        time[first],
        time[last] + 1,
        np.array([*map(pool.intern, titles)])[kind],
        pool.intern(CATEGORY[Kind.RANGE]),
        kind=np.where(is_range, Kind.RANGE, Kind.OPERATOR),
        traits=np.select([kind == Pass.BACKWARD, is_range], [Trait.BACKWARD, Trait.OPTIMIZER_STEP]),
    )
    part = Part(pool, (track,), events, steps=tuple(_steps(events.start, kind)))
    return part.with_mark(np.arange(len(events)), Mark.DERIVED, "from the stacks of its allocations")


def _steps(start: Times, kind: Ids) -> Iterator[Step]:
    """A step begins with a forward pass that follows an update, or a backward pass if updates seldom allocate."""
    closing = Pass.UPDATE if (kind == Pass.UPDATE).sum() > 1 else Pass.BACKWARD
    forward = np.flatnonzero(kind == Pass.FORWARD)
    begins = start[forward[run_starts(np.searchsorted(np.flatnonzero(kind == closing), forward))]] - 1
    yield from map(Step, range(len(begins)), begins[:-1].tolist(), begins[1:].tolist())
