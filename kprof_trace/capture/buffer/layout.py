"""A buffer's file: a header as long as a chunk, and then the chunks of a journal.

The flight recorder writes straight to it, as a ring. Any other recording keeps it as a backup of what is in memory.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from kprof_trace import _native

SUFFIX = ".flight"
VERSIONS = {b"kprof flight %d" % version: version for version in range(1, _native.LAYOUT_VERSION + 1)}  # by magic
MAGIC = list(VERSIONS)[-1]
# The metadata is JSON that ends with a zero. It is written to each of two places in turn, so that one is always whole.
METADATA_AT, METADATA_BYTES = (1 << 16, 1 << 17), 1 << 16


class Answer(IntEnum):
    """How far a job is with the full recording that another process has requested."""

    NONE = 0
    RECORDING = 1
    SAVED = 2
    FAILED = 3


class Header(ctypes.Structure):
    """`_native/journal/layout.h` defines and explains the fields."""

    _fields_ = (
        ("magic", ctypes.c_char * _native.MAGIC_BYTES),
        *((name, ctypes.c_int64) for name in _native.HEADER_FIELDS),
    )


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """The names of the fields are stored in the file."""

    pid: int
    host: str
    output: str  # the name of the file that `record` was given, in the buffer's folder
    keep_steps: int = 0  # or it keeps a time, or everything
    is_backup: bool = False  # `needed_since` is then when its events were last saved in `file`
    file: str = ""  # the name of this process's own trace
    recording: str = ""  # its id
    process: str = ""  # tells it from any other that has this pid
    rank: int | None = None
    world_size: int | None = None
    thread_names: tuple[tuple[int, str], ...] = ()
    device: str = ""  # that times the steps
    gpus: tuple[tuple[str, ...], ...] = ()  # each one's name, model and properties, if their work is recorded here
    offloads: bool = False  # torch uses an accelerator
    notes: tuple[tuple[str, int, str], ...] = ()
    event_costs: tuple[tuple[str, float], ...] = ()  # fields of `EventCosts`
    starts_ranks: bool = False  # whose files it would have merged
    lacks_operators: bool = False  # Kineto has them
    # The annotations that were open at the last save, since a backup reuses the room of their first records. Each is
    # its id, start, thread, name, and arguments as JSON.
    open_ranges: tuple[tuple[int, int, int, str, str], ...] = ()
    # For a save that had begun: Kineto's files, and what it takes to join them to the journal.
    exports: tuple[str, ...] = ()
    cupti_threads: tuple[tuple[int, ...], ...] = ()  # as `threads.Thread`
    clock: tuple[tuple[int, ...], ...] = ()  # times, each with its offset to Unix time


def name_prefix(output: str, rank: int | None = None) -> str:
    """Return how a buffer's name begins.

    The rank is in it so that each of thousands need not open the buffers of all the others.
    """
    return f"{output[:100]}." + ("" if rank is None else f"rank{rank}-")


def saved_path(buffer: Path) -> Path:
    """Return the path of a hard link to what a killed run had saved, which keeps it when the next run replaces it."""
    return buffer.with_name(f".{buffer.name}.saved")


def answer_path(buffer: Path) -> Path:
    """Return where a job puts a recording that was requested. The requester cannot choose the path."""
    return buffer.with_name(f".{buffer.name}.pftrace")
