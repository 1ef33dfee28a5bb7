"""What a source of events is: torch, tinygrad and CUDA each implement this."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from kprof_trace.capture.session.host_clock import HostClock
from kprof_trace.capture.session.options import Options
from kprof_trace.model.notes import Ledger
from kprof_trace.model.part import Part
from kprof_trace.model.timeline import Device
from kprof_trace.text import valid_unicode


@dataclass
class Context:
    """What the sources of one recording share."""

    options: Options
    ledger: Ledger = field(default_factory=Ledger)
    clock: HostClock = field(default_factory=HostClock)
    devices: dict[str, Device] = field(default_factory=dict)
    thread_names: dict[str, str] = field(default_factory=dict)  # by tid; the first name seen stays
    raw_files: list[Path] = field(default_factory=list)  # to keep unless their events are safely written
    unconverted: bool = False  # one of them could not be read
    replays: Iterator[int] = field(default_factory=itertools.count)
    dying: bool = False  # the job is being killed, so nothing may wait for a device
    fatal: bool = False  # and it will not run another line
    closing: bool = False  # this part may be the last, so what is still open is saved too

    def name_thread(self, thread: threading.Thread) -> str:
        """Remember a thread's name, and return its tid."""
        self.thread_names.setdefault(str(thread.native_id), valid_unicode(thread.name))
        return str(thread.native_id)


class Source:
    """A recording calls `warm_up` and `start`, then `stop` and `read`; and all four again after each flush.

    Any of them may raise: the source is then noted and closed, and the others go on.
    """

    def __init__(self, context: Context) -> None:
        self.context = context

    def warm_up(self) -> None:
        """Do what is slow about starting."""

    def start(self) -> None:
        """Begin collecting, if it has not begun."""

    def can_stop(self) -> bool:
        """Whether `stop` would work on this thread, at this moment."""
        return True

    def stop(self, last: bool) -> None:
        """Stop collecting. All sources stop before any reads, so that none records another's reading."""

    def read(self) -> Part:
        """Return the events since `start`, in Unix time."""
        return Part()

    def close(self) -> None:
        """Put back everything that was changed."""

    def abandon(self) -> None:
        """Called instead of all the rest in a forked child, which must leave its parent's devices alone."""
        self.close()
