"""Makes the full recording of some steps that `kprof dump --steps` asks of a job with a flight recorder.

The request and the answer go through the buffer's header: see `flight/outside.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from kprof_trace._native import raw_clock_ns
from kprof_trace.capture.buffer import layout
from kprof_trace.capture.buffer.layout import Answer
from kprof_trace.capture.buffer.own import Buffer
from kprof_trace.capture.collectors.group import Collectors
from kprof_trace.capture.context import Context, Stop
from kprof_trace.capture.journal.heap import HeapJournal
from kprof_trace.capture.output.sink import Sink
from kprof_trace.capture.output.step_outputs import StepOutput
from kprof_trace.model.tables import Step

_ASKER_TIMEOUT_NS = 5 * 10**9  # a request is dropped if its command has been silent for so long


class OnDemandRecordings(StepOutput):
    def __init__(self, context: Context) -> None:
        self._context = context
        self._collectors: Collectors | None = None  # of the recording that is being made
        self._steps_left = self._since = 0

    def on_step(self, step: Step) -> None:
        buffer, collectors = self._context.buffer, self._collectors
        if buffer is None or not (collectors or buffer.header.asked_steps):
            return
        is_wanted = step.end - buffer.header.asker_seen_at < _ASKER_TIMEOUT_NS
        if collectors is None:
            if is_wanted:
                self._answer(buffer, self._start, Answer.RECORDING)
            return
        collectors.add_step(step._replace(start=max(step.start, self._since)))
        self._steps_left -= 1
        if not is_wanted and collectors.can_stop():
            self._answer(buffer, lambda _: self.close(), Answer.FAILED)
        elif self._steps_left <= 0 and collectors.can_stop():
            self._answer(buffer, self._save, Answer.SAVED)

    def close(self) -> None:
        if collectors := self._collectors:
            self._collectors = None
            collectors.close()
            collectors.context.raw_files.discard()

    def abandon(self) -> None:
        if self._collectors:
            self._collectors.abandon()

    def _answer(self, buffer: Buffer, action: Callable[[Buffer], None], answer: Answer) -> None:
        def act() -> None:
            try:
                action(buffer)
            except BaseException:
                buffer.header.answer = Answer.FAILED
                self.close()
                raise
            buffer.header.answer = answer

        self._context.between_steps(act)

    def _start(self, buffer: Buffer) -> None:
        header, own = buffer.header, self._context
        self._steps_left, header.asked_steps, header.answer = header.asked_steps, 0, Answer.RECORDING
        options = replace(own.options, shapes=True, keep_last=None, save_slow=None)
        context = Context(options, thread_names=own.thread_names, recording=own.recording, exclusive=own.exclusive)
        self._sink = Sink(context, layout.answer_path(buffer.path), rolling=False, is_for_one_rank=True)
        self._collectors = Collectors(context, HeapJournal(context))
        self._collectors.open()
        self._collectors.start()
        self._since = raw_clock_ns()

    def _save(self, buffer: Buffer) -> None:
        assert self._collectors
        why = Stop(is_last=True)
        part, _ = self._collectors.drain(why)()
        self._sink.add(part, why)
        self.close()
