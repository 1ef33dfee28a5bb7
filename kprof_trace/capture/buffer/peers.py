"""The buffers of other processes, living or dead."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import re
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kprof_trace._native import CHUNK_BYTES, TIME_LIMIT
from kprof_trace.capture.buffer import layout
from kprof_trace.capture.process import identity
from kprof_trace.errors import TraceError, file_error
from kprof_trace.formats import registry
from kprof_trace.model.event_costs import EventCosts
from kprof_trace.model.timeline import Origin, Rank
from kprof_trace.util.text import valid_unicode

Read = Callable[[int, int], bytes]  # takes a size and an offset, as os.pread does
_RING_SILENCE_SECONDS, _BACKUP_SILENCE_SECONDS = 0.35, 1.6  # a living job writes to its header three times in this


class PeerBuffer:
    """Another process's buffer. Every error names it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self.opened() as read:
            self.header, self.metadata = header_of(read)

    @property
    def given(self) -> Path:
        """The path that its recording was given, which all ranks may share."""
        return self.path.with_name(Path(self.metadata.output).name or f"{self.path.stem}.pftrace")

    @property
    def output(self) -> Path:
        """The file that a clean exit would have written."""
        if name := Path(self.metadata.file).name:
            return self.path.with_name(name)
        return identity.path_for(self.given, Rank(self.metadata.rank, self.metadata.world_size))

    @property
    def began(self) -> float:
        """When the buffer was made, in Unix seconds."""
        return float(self.header.began_at + self.header.unix_offset) / 1e9

    @property
    def last_alive(self) -> float:
        return float(self.header.alive_at + self.header.unix_offset) / 1e9

    @property
    def is_local(self) -> bool:
        return self.metadata.host == socket.gethostname()

    def is_in_use(self, *, may_wait: bool = True) -> bool:
        """A process on another host, or in another container, is known only by its heartbeat."""
        if (is_alive := identity.is_alive(self.metadata.pid, self.metadata.process)) is not None:
            return is_alive
        silence = _BACKUP_SILENCE_SECONDS if self.metadata.is_backup else _RING_SILENCE_SECONDS
        if abs(time.time() - self.last_alive) > silence:
            return False
        if not may_wait:
            return True
        time.sleep(silence)
        return bool(PeerBuffer(self.path).header.alive_at != self.header.alive_at)

    def has_saved_to(self, path: Path) -> bool:
        found = registry.provenance_of(path) if path.is_file() else None
        return found is not None and found.origin == Origin.RECORDING and self.metadata.recording in found.recordings

    def keep_what_it_saved(self) -> None:
        """Link to the job's trace, lest a later run replace it. A backup lacks the events that were flushed there."""
        if self.metadata.is_backup and self.has_saved_to(self.output):
            with contextlib.suppress(OSError):
                os.link(os.path.realpath(self.output), layout.saved_path(self.path))

    def free_unused_room(self) -> None:
        """Shrink the file if its job is known to be dead. A ring reserves all of its size, and may have used little."""
        if identity.is_alive(self.metadata.pid, self.metadata.process) is False:
            with contextlib.suppress(OSError):
                os.truncate(self.path, min((max(self.header.used, 0) + 1) * CHUNK_BYTES, self.path.stat().st_size))

    @contextlib.contextmanager
    def opened(self) -> Iterator[Read]:
        try:
            with open(self.path, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as file:
                yield partial(os.pread, file.fileno())
        except OSError as error:
            raise file_error(self.path, "be read", error) from None
        except TraceError as error:
            raise TraceError(f"{self.path}: {error}") from None


def beside(path: Path, rank: int | None) -> list[PeerBuffer]:
    """Return the buffers of recordings that were given this path. Those whose names have another rank stay closed."""
    found, names = [], list[str]()
    pattern = rf"({re.escape(layout.name_prefix(path.name, rank))}|{re.escape(layout.name_prefix(path.name))})\w+"
    with contextlib.suppress(OSError):
        names = os.listdir(path.parent)
    for name in sorted(name for name in names if re.fullmatch(pattern + re.escape(layout.SUFFIX), name)):
        with contextlib.suppress(TraceError):
            found.append(PeerBuffer(path.with_name(name)))
    return found


def header_of(read: Read) -> tuple[layout.Header, layout.Metadata]:
    """Raises TraceError, without the file's name."""
    raw = read(ctypes.sizeof(layout.Header), 0)
    header = layout.Header.from_buffer_copy(raw.ljust(ctypes.sizeof(layout.Header), b"\0"))
    if header.magic not in layout.VERSIONS:
        raise TraceError("is not a flight recorder's buffer of this version")
    times = (header.began_at, header.alive_at, header.forgotten_until, header.keep_ns, header.unix_offset)
    for slot in (header.metadata_slot & 1, 1 - (header.metadata_slot & 1)):
        metadata = _metadata(read(layout.METADATA_BYTES, layout.METADATA_AT[slot]).partition(b"\0")[0])
        if metadata and all(0 <= time < TIME_LIMIT for time in times):
            return header, metadata
    raise TraceError("has a damaged header")


def _metadata(text: bytes) -> layout.Metadata | None:
    def number(value: Any, least: int = 0, limit: int = 2**31) -> int:
        if type(value) is not int or not least <= value < limit:
            raise ValueError
        return value

    def rows(values: Any, width: int) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(number(row[at], 0, TIME_LIMIT) for at in range(width)) for row in values)

    try:
        found = layout.Metadata(**json.loads(text))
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
            gpus=tuple(tuple(map(valid_unicode, (name, model, more))) for name, model, more in found.gpus),
            recording=valid_unicode(found.recording),
            process=found.process + "",
            output=found.output + "",
            file=found.file + "",
            exports=tuple(path + "" for path in found.exports),
            cupti_threads=rows(found.cupti_threads, 3),
            open_ranges=tuple(
                (number(id, 0, 2**64), number(start, 0, TIME_LIMIT), number(tid), valid_unicode(name), values + "")
                for id, start, tid, name, values in found.open_ranges
            ),
            clock=rows(found.clock, 2),
            event_costs=tuple(EventCosts(**dict(found.event_costs)).known().items()),
        )
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return None
