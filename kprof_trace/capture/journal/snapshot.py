"""Copies what a buffer's file holds. Its job may be writing meanwhile, or have died doing so."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from kprof_trace import _native
from kprof_trace._native import Chunks, Phase, Pool, Tag
from kprof_trace.capture.buffer import layout
from kprof_trace.capture.buffer.peers import Read, header_of
from kprof_trace.capture.journal import version1
from kprof_trace.capture.journal.calls import Calls, read_calls
from kprof_trace.model import args

_MOST_CHUNKS = 1 << 14


@dataclass(frozen=True)
class Snapshot:
    header: layout.Header
    metadata: layout.Metadata
    pool: Pool
    calls: Calls  # an open one ends at `now`
    now: int
    torn: int  # how many records were damaged

    @property
    def steps(self) -> Calls:
        return self.calls.take(self.calls.are(Tag.STEP))


def take(read: Read, now: int | None, since: int = 0) -> Snapshot:
    """`now` is None once the job has ended. Chunks that were full before `since` are left out."""
    return copy(read, now, since)()


def copy(read: Read, now: int | None, since: int = 0) -> Callable[[], Snapshot]:
    """This is `take`, but what is slow is left to the function returned."""
    header, metadata = header_of(read)
    chunks = _native.copy_chunks(read, min(max(header.used, 0), _MOST_CHUNKS), since)
    header.forgotten_until = header_of(read)[0].forgotten_until
    return partial(_decode, header, metadata, chunks, now)


def _decode(header: layout.Header, metadata: layout.Metadata, chunks: Chunks, now: int | None) -> Snapshot:
    pool, version, until = Pool(), layout.VERSIONS[header.magic], now or _native.TIME_LIMIT
    still_open = _open_at_last_save(pool, metadata)
    calls, torn = read_calls(
        pool, chunks, still_open=still_open, version=version, began_at=header.began_at, until=until
    )
    if version == 1:
        calls = version1.migrate(pool, calls)
    is_known = calls.are(*Tag)
    calls, torn = calls.where(is_known).without_steps_before(header.steps_since), torn + int((~is_known).sum())
    if now is None:
        now = max(header.alive_at, int(calls.end.max(initial=header.began_at)) + 1)
    calls = calls.ending_at(now)
    return Snapshot(header, metadata, pool, _without_ended(calls) if torn else calls, now, torn)


def _open_at_last_save(pool: Pool, metadata: layout.Metadata) -> Calls:
    """If a range's first record is still there, the reader takes that instead."""
    if not metadata.open_ranges:
        return Calls.of()
    ids, starts, tids, names, texts = zip(*metadata.open_ranges, strict=True)
    handles = [args.pack(pool, values) if isinstance(values, dict) else 0 for values in map(args.parse_json, texts)]
    return Calls.of(
        starts,
        is_open=True,
        id=ids,
        tag=Tag.ANNOTATION,
        phase=Phase.BEGIN,
        name=[*map(pool.intern, names)],
        args=handles,
        thread=tids,
    )


def _without_ended(calls: Calls) -> Calls:
    """A call whose end was torn looks open. It is not, if it began inside one that has ended."""
    is_kept = np.ones(len(calls), bool)
    for thread in np.unique(calls.thread[calls.is_open]).tolist():
        own = np.flatnonzero((calls.thread == thread) & (calls.phase == Phase.BEGIN))
        ended_until = np.maximum.accumulate(np.where(calls.is_open[own], 0, calls.end[own]))
        is_kept[own] = ~calls.is_open[own] | (ended_until <= calls.start[own])
    return calls.take(is_kept)
