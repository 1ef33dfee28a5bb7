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
from kprof_trace.model.timeline import PartSource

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

    def keep(self, frozen: bytes) -> PartSource:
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
