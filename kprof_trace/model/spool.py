"""Keeps parts that are not in use: compressed, and on disk once there are many.

A trace therefore never depends on its input files staying as they were, and memory follows the
largest part. Only what this process or its own workers pickled is ever unpickled.
"""

from __future__ import annotations

import pickle
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from isal import isal_zlib

from kprof_trace.errors import file_error
from kprof_trace.model.part import Part
from kprof_trace.model.timeline import PartLoader, held

_MEMORY_BYTES = 64 << 20

Blob = Callable[[], bytes]


class Spool:
    def __init__(self) -> None:
        import tempfile

        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def put(self, data: bytes) -> Blob:
        try:
            with self._lock:
                offset = self._file.seek(0, 2)
                self._file.write(data)
        except OSError as error:
            raise file_error("the temporary folder (TMPDIR)", "be written", error) from None
        return _Stored(self, offset, len(data))

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    def keep(self, frozen: bytes) -> PartLoader:
        """Store the result of `freeze`."""
        return partial(_thaw, self.put(frozen))


@dataclass(frozen=True)
class _Stored:
    spool: Spool
    offset: int
    size: int

    def __call__(self) -> bytes:
        return self.spool.read(self.offset, self.size)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (bytes, self())  # another process cannot reach this spool


def freeze(part: Part) -> bytes:
    return isal_zlib.compress(pickle.dumps(part, pickle.HIGHEST_PROTOCOL), 1)


def _thaw(blob: Blob) -> Part:
    part: Part = pickle.loads(isal_zlib.decompress(blob()))
    return part


class Shelf:
    """Holds parts as they are made. The newest stays in memory, and the ones before it go to a spool."""

    def __init__(self) -> None:
        self._spool: Spool | None = None
        self._stored: list[PartLoader] = []
        self._newest: Part | None = None

    def add(self, part: Part) -> None:
        self.put_away()
        self._newest = part

    def put_away(self) -> None:
        """Spool the newest part too."""
        if self._newest is not None:
            self._spool = self._spool or Spool()
            self._stored.append(self._spool.keep(freeze(self._newest)))
            self._newest = None

    def loaders(self) -> list[PartLoader]:
        return [*self._stored] if self._newest is None else [*self._stored, held(self._newest)]
