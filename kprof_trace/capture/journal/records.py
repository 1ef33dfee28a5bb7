"""A journal's chunks and records, as `journal.h` lays them out."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from kprof_trace.model.columns import Column, Ids, Mask, Rows, Table, Times, column

CHUNK_BYTES, _TEXT_UNIT = 1 << 18, 4
RECORD = np.dtype(
    [
        *(("time", "i8"), ("call", "i8"), ("sequence", "i8")),
        *(("forward_thread", "u2"), ("phase", "u2"), ("text", "u2"), ("check", "u2")),
    ]
)
Texts = dict[bytes, int]  # each with its number


class Phase(IntEnum):
    BEGIN = 0
    END = 1
    WHOLE = 2  # a slice from `call` to `time`
    INSTANT = 3


class ChunkHeader(ctypes.Structure):
    _fields_ = (
        ("serial", ctypes.c_uint64),
        ("published", ctypes.c_uint32),
        ("thread", ctypes.c_uint32),
        ("retired_at", ctypes.c_int64),
        ("torch_thread", ctypes.c_uint32),
        ("private", ctypes.c_char * 36),
    )


RECORDS_AT = ctypes.sizeof(ChunkHeader)


@dataclass(frozen=True, eq=False)
class Records(Table):
    time: Times = column(np.int64)
    call: Ids = column(np.int64)
    sequence: Ids = column(np.int64)
    forward_thread: Ids = column(np.uint16)
    phase: Column = column(np.uint16)
    text: Rows = column(np.int32)  # a number in the texts that come with them, or -1
    thread: Ids = column(np.uint32)
    torch_thread: Ids = column(np.uint16)


def decode(header: ChunkHeader, raw: Column, text_at: Callable[[int], bytes], texts: Texts) -> Records:
    """Their texts are added to those given."""
    places, place = np.unique(raw["text"], return_inverse=True)
    numbers = [texts.setdefault(text_at(at * _TEXT_UNIT), len(texts)) if at else -1 for at in places.tolist()]
    return Records.of(
        **{name: raw[name] for name in ("time", "call", "sequence", "forward_thread", "phase")},
        text=np.array(numbers, np.int32)[place],
        thread=header.thread,
        torch_thread=header.torch_thread & 0xFFFF,
    )


def are_whole(header: ChunkHeader, raw: Column) -> Mask:
    """Repeat the writer's check."""
    words = raw.view(np.uint64).reshape(-1, 4)
    hashed = np.full(len(raw), header.serial, np.uint64)
    for word in (*words.T[:3], words[:, 3] & np.uint64(2**48 - 1)):
        hashed = (hashed ^ word) * np.uint64(0x2545F4914F6CDD1D)
    return np.asarray(hashed >> np.uint64(48) == raw["check"])
