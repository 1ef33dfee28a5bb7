"""`save_slow`: gives each of the slowest steps a file of its own, with the step before it and the step after."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kprof_trace._native import raw_clock_ns
from kprof_trace.analysis import stalls
from kprof_trace.capture.collectors.cuda.step_times import StepTimeCollector
from kprof_trace.capture.collectors.cupti.collector import CuptiCollector
from kprof_trace.capture.context import Context
from kprof_trace.capture.journal import excerpts, snapshot
from kprof_trace.capture.journal.ring import RingJournal
from kprof_trace.capture.output.step_outputs import StepOutput
from kprof_trace.capture.process import identity
from kprof_trace.capture.process.announce import say
from kprof_trace.formats import overwriting
from kprof_trace.model.reasons import Reason
from kprof_trace.model.tables import Step
from kprof_trace.model.timeline import Origin
from kprof_trace.util.text import duration

_MOST_FILES = 10
_LEAST_HISTORY, _HISTORY = 5, 51  # steps
_TOO_SMALL = ", but the buffer held only the end of it: raise KPROF_BUFFER_MB"


class _Slow(NamedTuple):
    time: int
    number: int
    median: float


class SlowStepFiles(StepOutput):
    def __init__(self, context: Context, ring: RingJournal, factor: float, path: Path) -> None:
        self._context, self._ring, self._factor, self._path = context, ring, factor, path.absolute()
        self._times: deque[int] = deque(maxlen=_HISTORY)
        self._waiting: deque[_Slow] = deque()  # for the step after them to end
        self._saved: list[_Slow] = []

    def open(self) -> None:
        self._context.collectors[StepTimeCollector].on_time = self._observe

    def on_step(self, step: Step) -> None:
        if self._waiting and self._waiting[0].number < step.number:
            self._context.between_steps(partial(self._save_before, step.number))

    def forget_steps(self) -> None:
        self._times.clear()
        self._waiting.clear()
        self._saved.clear()

    def close(self) -> None:
        self._save_before(sys.maxsize)

    def _observe(self, step: Step) -> None:
        if len(self._times) >= _LEAST_HISTORY and step.time > (limit := stalls.threshold(self._times, self._factor)):
            self._waiting.append(_Slow(step.time, step.number, limit / self._factor))
        self._times.append(step.time)

    def _save_before(self, number: int) -> None:
        """Only the slowest are kept, so a new one may replace the file of a milder one, or get none itself."""
        while self._waiting and self._waiting[0].number < number:
            slow = self._waiting.popleft()
            self._saved = sorted([*self._saved, slow], reverse=True)
            mildest = self._saved.pop() if len(self._saved) > _MOST_FILES else None
            if mildest is not slow:
                self._save(slow)
            if mildest:
                self._context.diagnostics.add(Reason.SLOW_STEP_UNSAVED)
            if mildest and mildest is not slow:
                with contextlib.suppress(OSError):
                    self._path_of(mildest).unlink()

    def _save(self, slow: _Slow) -> None:
        around = [step for step in self._ring.recent_steps if abs(step.number - slow.number) <= 1]
        if around and (buffer := self._context.buffer):
            if cupti := self._context.collectors.get(CuptiCollector):
                cupti.deliver(may_wait=True)
            self._context.publish()
            taken = snapshot.take(buffer.read, raw_clock_ns(), around[0].start)
            timeline = excerpts.timeline_of(taken, bounds=(around[0].start, around[-1].end))
            overwriting.save(replace(timeline, origin=Origin.SLOW_STEP), self._path_of(slow))
            is_whole = all(taken.header.forgotten_until <= step.start for step in around if step.number == slow.number)
            times = f"{duration(slow.time)}, against a median of {duration(slow.median)}"
            say(f"step {slow.number} took {times}; wrote {self._path_of(slow)}" + ("" if is_whole else _TOO_SMALL))

    def _path_of(self, slow: _Slow) -> Path:
        return identity.tagged(identity.path_for(self._path, identity.this_rank()), f"slow{slow.number}")
