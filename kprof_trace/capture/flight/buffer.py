"""Makes and removes this process's flight recorder file."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import errno
import functools
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from kprof_trace import _native
from kprof_trace.capture.flight import layout
from kprof_trace.capture.journal.records import CHUNK_BYTES
from kprof_trace.capture.process import hidden
from kprof_trace.errors import TraceError, file_error
from kprof_trace.model import args
from kprof_trace.model.columns import FOREVER
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import CATEGORY, Kind

_SIZE_VARIABLE, _USUAL_MB, _MB_RANGE = "KPROF_BUFFER_MB", 64, range(2, 4097)


class Buffer:
    def __init__(self, beside: Path | None, keep_ns: int, facts: layout.Facts) -> None:
        """Raises TraceError. No descriptor stays open, since the job may close any."""
        if sys.platform != "linux":
            raise TraceError("keep_last works only on Linux")
        size, folder = _size(), beside.parent if beside else Path(tempfile.gettempdir())
        try:
            descriptor, name = tempfile.mkstemp(layout.SUFFIX, f"{beside.name[:100] if beside else 'kprof'}.", folder)
        except OSError as error:
            raise file_error(folder, "be written", error) from None
        self.path, self._facts = Path(name), facts
        try:
            _reserve(descriptor, size)
            now = _native.raw_clock_ns()
            times = {"began_at": now, "alive_at": now, "unix_offset": time.time_ns() - now, "keep_ns": keep_ns}
            first = layout.Header(layout.MAGIC, size // CHUNK_BYTES - 1, needed_since=FOREVER * bool(keep_ns), **times)
            os.pwrite(descriptor, _encoded(facts), layout.FACTS_AT[0])
            os.pwrite(descriptor, bytes(first), 0)
            with hidden.signals_blocked():  # it starts a thread
                self.address = _native.attach_flight(descriptor, size, _range_text)
        except OSError as error:
            self.path.unlink()
            raise file_error(self.path, f"hold a buffer of {size >> 20} MB", error) from None
        finally:
            os.close(descriptor)
        self.header = layout.Header.from_address(self.address)

    def read(self, size: int, offset: int) -> bytes:
        return ctypes.string_at(self.address + offset, size)

    def learn(self, **changes: Any) -> None:
        if (facts := dataclasses.replace(self._facts, **changes)) == self._facts:
            return
        self._facts, text, place = facts, _encoded(facts), 1 - self.header.facts_place
        if len(text) <= layout.FACTS_BYTES:
            ctypes.memmove(self.address + layout.FACTS_AT[place], text, len(text))
            self.header.facts_place = place

    def remove(self) -> None:
        _native.detach_flight()
        for path in (self.path, layout.answer_path(self.path)):
            with contextlib.suppress(OSError):
                path.unlink()


def _size() -> int:
    text = os.environ.get(_SIZE_VARIABLE, "").strip() or str(_USUAL_MB)
    if not text.isdecimal() or int(text[:9]) not in _MB_RANGE:
        raise TraceError(f"{_SIZE_VARIABLE}: {text!r} is not a number from {_MB_RANGE[0]} to {_MB_RANGE[-1]}")
    return int(text) << 20


def _reserve(descriptor: int, size: int) -> None:
    """A write to a mapping that the disk has no room for would kill the job."""
    try:
        os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
            raise
        with open(descriptor, "wb", closefd=False) as file:
            file.write(bytes(size))


def _encoded(facts: layout.Facts) -> bytes:
    return json.dumps(vars(facts)).encode() + b"\0"


def _range_text(name: object, values: dict[str, Any]) -> bytes:
    kind = Kind.MODULE if Field.MODULE_CLASS in values else Kind.RANGE
    opening = _opening(kind, str(name))
    return b'%b,"args":%b' % (opening, args.to_json(values).encode()) if values else opening


@functools.lru_cache(1024)
def _opening(kind: Kind, name: str) -> bytes:
    return f'"cat":"{CATEGORY[kind]}","name":{args.to_json(name)}'.encode()
