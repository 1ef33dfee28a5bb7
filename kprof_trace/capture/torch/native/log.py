"""Starts, drains and stops one of the recorder's logs."""

from __future__ import annotations

import ctypes
from enum import IntEnum

import numpy as np

from kprof_trace.capture.journal.records import CHUNK_BYTES, RECORD, RECORDS_AT, ChunkHeader, Records, Texts, decode

_Read = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_uint32)


class Channel(IntEnum):
    EVENTS = 0
    VALUES = 1
    FLIGHT = 2  # it writes to a ring, and is not drained


class Log:
    def __init__(
        self, library: ctypes.PyDLL, channel: Channel, *, shapes: bool = False, ids: bool = False, ring: int = 0
    ) -> None:
        self._library, self._channel = library, int(channel)
        library.kprof_drain.restype = ctypes.c_uint64
        library.kprof_start(self._channel, shapes + 2 * ids, ctypes.c_void_p(ring))

    def stop(self) -> None:
        self._library.kprof_stop(self._channel)

    def drain(self, texts: Texts) -> tuple[Records, int]:
        """Return the new records, and how many were lost. Their texts are added to those given."""
        found, errors = [Records.of()], []

        def read(chunk: int, first: int, stop: int) -> None:
            try:
                raw = ctypes.string_at(chunk + RECORDS_AT + first * RECORD.itemsize, (stop - first) * RECORD.itemsize)
                header, records = ChunkHeader.from_address(chunk), np.frombuffer(raw, RECORD)
                found.append(decode(header, records, lambda at: ctypes.string_at(chunk + at, CHUNK_BYTES - at), texts))
            except BaseException as error:  # ctypes would print it, and go on
                errors.append(error)

        lost = self._library.kprof_drain(self._channel, _Read(read))
        if errors:
            raise errors[0]
        return Records.concat(found), lost
