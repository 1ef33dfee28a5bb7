"""The flight recorder's journal. It is a buffer file whose oldest chunks are used again."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

from kprof_trace import _native
from kprof_trace.capture.buffer.own import Buffer, open_ring
from kprof_trace.capture.context import MOST_THREAD_NAMES, Context, Stop
from kprof_trace.capture.journal import excerpts, snapshot
from kprof_trace.capture.journal.base import Drained, Journal
from kprof_trace.capture.journal.decoders import HOST
from kprof_trace.capture.process.announce import say
from kprof_trace.capture.window import Keep
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.tables import Step

_STEPS_FOR_SLOW = 64  # a slow step's neighbours, and as many as the host may be ahead of a device


class RingJournal(Journal):
    slot = _native.Slot.RING

    def __init__(self, context: Context, keep: Keep, beside: Path | None) -> None:
        super().__init__(context)
        self._keep, self._beside = keep, beside and beside.absolute()
        self.recent_steps: deque[Step] = deque(
            maxlen=max(keep.steps, _STEPS_FOR_SLOW if context.options.save_slow else 0)
        )

    def open(self) -> None:
        self._open_buffer()
        self._context.publish()

    def add_step(self, step: Step) -> None:
        if (buffer := self._context.buffer) is None:
            return
        if buffer.is_truncated:
            self._context.between_steps(partial(self._replace, buffer))
            return
        super().add_step(step)
        if (steps := self.recent_steps).maxlen:
            steps.append(step)
            buffer.header.needed_since = steps[0].start if len(steps) == steps.maxlen else 0
        if len(names := self._context.thread_names) > 2 * MOST_THREAD_NAMES:  # a job may start threads for ever
            for tid in list(names)[:-MOST_THREAD_NAMES]:
                del names[tid]

    def forget_steps(self) -> None:
        self.recent_steps.clear()
        super().forget_steps()

    def count_events(self) -> int:
        chunks = self._context.buffer.header.used if self._context.buffer else 0
        return int(chunks * _native.CHUNK_BYTES // (2 * _native.RECORD_BYTES))

    def drain(self, why: Stop, stopped_at: int) -> Callable[[], Drained]:
        if self._context.buffer is None:
            return Drained
        self._context.publish()
        return partial(self._convert, snapshot.copy(self._context.buffer.read, _native.raw_clock_ns()), why)

    def _convert(self, decode: Callable[[], snapshot.Snapshot], why: Stop) -> Drained:
        """A save at a signal is provisional, since a job that lives on will have other last steps."""
        ending = why.signal or ""
        if why.is_last:
            return Drained({HOST: excerpts.part_of(decode(), self._context.diagnostics, ending=ending)})
        return Drained(provisional=excerpts.part_of(decode(), Diagnostics(), ending=ending))

    def _open_buffer(self) -> Buffer:
        context, keep = self._context, self._keep
        context.buffer = open_ring(self._beside, keep.ns, keep_steps=keep.steps, recording=context.recording)
        return context.buffer

    def _replace(self, truncated: Buffer) -> None:
        say(f"{truncated.path} was truncated, so the flight recorder begins another")
        truncated.remove()
        self._context.buffer = None
        self._open_buffer().update(**vars(truncated.metadata))  # some of it, such as the rank, is published only once
