"""What a collector and a session see of a journal, whichever store is behind it."""

from __future__ import annotations

import struct
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from kprof_trace import _native
from kprof_trace._native import Slot, Tag
from kprof_trace.capture.context import Context, Stop
from kprof_trace.model import args
from kprof_trace.model.part import Part
from kprof_trace.model.tables import Step


@dataclass
class Drained:
    """What a journal held, in Unix time."""

    parts: dict[str, Part] = field(default_factory=dict)  # by runtime
    open_events: Part = field(default_factory=Part)  # a later part will have these, but they own work in this one
    provisional: Part = field(default_factory=Part)  # to be saved in case the job dies, and replaced if it does not
    add_stacks: Callable[[Part], Part] = lambda part: part  # takes all the runtimes' events, and adds those of `stacks`


class Journal(ABC):
    slot: ClassVar[Slot]  # by which native collectors know it

    def __init__(self, context: Context) -> None:
        self._context = context
        self._steps_since = self._thread_count = 0

    def write(
        self,
        tag: Tag,
        start: int,
        end: int,
        name: str = "",
        values: Mapping[str, Any] | None = None,
        *,
        number: int = -1,
        stream: int = 0,
    ) -> None:
        """Add a slice of the calling thread, on the raw clock. `journal/layout.h` says what each tag's number is."""
        _native.write_record(self.slot, tag, start, end, number, stream, name, args.simplify(values) if values else {})

    def add_sample(self, name: str, value: float) -> None:
        """Add a sample to a counter, now."""
        now, (bits,) = _native.raw_clock_ns(), struct.unpack("q", struct.pack("d", value))
        self.write(Tag.COUNTER, now, now, name, number=bits)

    def add_step(self, step: Step) -> None:
        _native.write_record(self.slot, Tag.STEP, step.start, step.end, step.number, 0, "", {})
        if buffer := self._context.buffer:
            buffer.header.steps_ended += 1
            if self._thread_count != (count := threading.active_count()):
                self._thread_count = count
                self._context.publish()

    def forget_steps(self) -> None:
        self._steps_since = _native.raw_clock_ns()
        if buffer := self._context.buffer:
            buffer.header.steps_since = self._steps_since

    def note_saved(self, until: int) -> None:  # noqa: B027
        """Note that what was last drained, at this time, is safely in the trace's file."""

    def mark_interruption(self) -> None:  # noqa: B027
        """Note that a signal has come, and may end the open ranges with an exception."""

    @abstractmethod
    def open(self) -> None:
        """Raises TraceError if it cannot be had."""

    @abstractmethod
    def count_events(self) -> int:
        """Estimate, at no cost, how many events `drain` would give."""

    @abstractmethod
    def drain(self, why: Stop, stopped_at: int) -> Callable[[], Drained]:
        """Take what has been written, at once. The functions returned do what is slow, and must be called in order."""

    def close(self) -> None:
        """Free its memory. A buffer's file stays."""
        if self._context.buffer:
            self._context.buffer.close()
