"""Copies what a flight recorder's file holds. Its job may be writing meanwhile, or have died doing so."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kprof_trace.capture.flight import layout
from kprof_trace.capture.journal.calls import Calls, pair
from kprof_trace.capture.journal.records import (
    CHUNK_BYTES,
    RECORD,
    RECORDS_AT,
    ChunkHeader,
    Phase,
    Records,
    Texts,
    are_whole,
    decode,
)
from kprof_trace.errors import TraceError
from kprof_trace.model.args import parse_json
from kprof_trace.model.kinds import CATEGORY, Kind
from kprof_trace.text import valid_unicode

Read = Callable[[int, int], bytes]  # takes a size and an offset, as os.pread does
_TIME_LIMIT, _MOST_CHUNKS = 2**61, 1 << 14
_CATEGORIES = (*(CATEGORY[kind] for kind in (Kind.OPERATOR, Kind.RANGE, Kind.MODULE, Kind.GC)), "counter")


@dataclass(frozen=True)
class Snapshot:
    header: layout.Header
    facts: layout.Facts
    calls: Calls  # an open one ends at `now`
    texts: list[bytes]
    now: int
    torn: int  # records

    def with_text(self, test: Callable[[bytes], bool]) -> Calls:
        return self.calls.take(np.array([*map(test, self.texts), False])[self.calls.text])


def header_of(read: Read) -> tuple[layout.Header, layout.Facts]:
    """Raises TraceError, without the file's name."""
    raw = read(ctypes.sizeof(layout.Header), 0)
    header = layout.Header.from_buffer_copy(raw.ljust(ctypes.sizeof(layout.Header), b"\0"))
    if header.magic != layout.MAGIC:
        raise TraceError("is not a flight recorder's buffer of this version")
    times = (header.began_at, header.alive_at, header.forgotten_until, header.keep_ns, header.unix_offset)
    for place in (header.facts_place & 1, 1 - (header.facts_place & 1)):
        facts = _facts(read(layout.FACTS_BYTES, layout.FACTS_AT[place]).partition(b"\0")[0])
        if facts and all(0 <= time < _TIME_LIMIT for time in times):
            return header, facts
    raise TraceError("has a damaged header")


def take(read: Read, now: int | None, since: int = 0) -> Snapshot:
    """`now` is None once the job has ended. Chunks that were full before `since` are left out."""
    header, facts = header_of(read)
    chunks = [_copy(read, (index + 1) * CHUNK_BYTES, since) for index in range(min(header.used, _MOST_CHUNKS))]
    header.forgotten_until = header_of(read)[0].forgotten_until

    texts: Texts = {}
    decoded = [_decoded(chunk, texts) for chunk in chunks if chunk]
    records = Records.concat([Records.of(), *(found for found, _ in decoded)])
    is_sound = np.array([*map(_is_sound, texts), False])[records.text] | (records.phase == Phase.END)
    is_sound &= (records.phase <= Phase.INSTANT) & (records.time >= header.began_at) & (records.time < _TIME_LIMIT)
    is_sound &= (records.phase != Phase.WHOLE) | ((records.call >= header.began_at) & (records.call <= records.time))
    torn = int((~is_sound).sum()) + sum(count for _, count in decoded)
    if now is None:
        now = max(header.alive_at, int(records.time.max(where=is_sound, initial=header.began_at)) + 1)
    found = pair(records.take(is_sound & (records.time <= now)), now)
    return Snapshot(header, facts, _without_ended(found) if torn else found, list(texts), now, torn)


def _copy(read: Read, offset: int, since: int) -> bytes | None:
    """The count of records is read before them, and the chunk must be in the same use afterwards."""
    before = read(RECORDS_AT, offset)
    if len(before) < RECORDS_AT or 0 < ChunkHeader.from_buffer_copy(before).retired_at < since:
        return None
    rest = read(CHUNK_BYTES - RECORDS_AT, offset + RECORDS_AT)
    return before + rest if any(before[:8]) and read(8, offset) == before[:8] else None


def _decoded(chunk: bytes, texts: Texts) -> tuple[Records, int]:
    header = ChunkHeader.from_buffer_copy(chunk)
    raw = np.frombuffer(chunk, RECORD, min(header.published, (len(chunk) - RECORDS_AT) // RECORD.itemsize), RECORDS_AT)
    whole = raw[are_whole(header, raw)]
    return decode(header, whole, lambda at: chunk[at:], texts), len(raw) - len(whole)


def _is_sound(text: bytes) -> bool:
    if text in (layout.STEP, layout.DEVICE_STEP, layout.PAUSE):
        return True
    event = parse_json((b"{%b}" % text).decode(errors="replace"))
    if not isinstance(event, dict) or not event.keys() <= {"cat", "name", "args"} or b"\n" in text:
        return False
    return event.get("cat") in _CATEGORIES and isinstance(event.get("name"), str)


def _without_ended(found: Calls) -> Calls:
    """A call whose end was torn looks open. It is not, if it began inside one that has ended."""
    is_kept = np.ones(len(found), bool)
    for thread in np.unique(found.thread[found.is_open]).tolist():
        own = np.flatnonzero((found.thread == thread) & (found.phase == Phase.BEGIN))
        ended_until = np.maximum.accumulate(np.where(found.is_open[own], 0, found.end[own]))
        is_kept[own] = ~found.is_open[own] | (ended_until <= found.time[own])
    return found.take(is_kept)


def _facts(text: bytes) -> layout.Facts | None:
    def number(value: Any, least: int = 0) -> int:
        if type(value) is not int or not least <= value < 2**31:
            raise ValueError
        return value

    try:
        found = layout.Facts(**json.loads(text))
        return replace(
            found,
            pid=number(found.pid),
            keep_steps=number(found.keep_steps),
            rank=None if found.rank is None else number(found.rank),
            world_size=None if found.world_size is None else number(found.world_size, 1),
            thread_names=tuple((number(tid), valid_unicode(name)) for tid, name in found.thread_names),
            notes=tuple((valid_unicode(key), number(count), valid_unicode(more)) for key, count, more in found.notes),
            host=valid_unicode(found.host),
            device=valid_unicode(found.device),
            output=found.output + "",
        )
    except (ValueError, TypeError, AttributeError, RecursionError):
        return None
