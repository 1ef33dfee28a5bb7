"""One run of a recording, from its start to its stop. Once it has started, nothing here raises into the job."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

from kprof_trace._native import Tag, raw_clock_ns
from kprof_trace.capture import active
from kprof_trace.capture.collectors.group import Collectors
from kprof_trace.capture.context import Stop
from kprof_trace.capture.output.sink import Sink
from kprof_trace.capture.output.step_outputs import StepOutput
from kprof_trace.capture.process.announce import reporting_failure
from kprof_trace.capture.process.exits import Exits
from kprof_trace.capture.process.interrupts import Interrupts
from kprof_trace.capture.process.uncompiled import nothing, uncompiled, when_compiled
from kprof_trace.capture.session.background import Background
from kprof_trace.capture.session.cuts import Cuts
from kprof_trace.capture.session.deaths import Deaths
from kprof_trace.capture.session.saving import Save
from kprof_trace.capture.window import Timer
from kprof_trace.errors import RecordingError
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.reasons import Reason
from kprof_trace.model.tables import Step

_claim = threading.RLock()
_LOCK_SECONDS = 2  # that a dying job waits for a thread that is itself stuck in a flush
_SECONDS_BEFORE_HANDLER = 0.005  # that the backup may take
_HURRY_SECONDS = 120  # after a signal, the job may be racing to save its own state for so long


class StepFinder(Protocol):
    """Ends steps for a program that may not know that it is recorded."""

    name: str | None  # of the function or range that ends a step, if the user chose one
    found: int

    def start(self, end_step: Callable[[], None], diagnostics: Diagnostics) -> None: ...

    def close(self) -> None: ...


class Session:
    def __init__(
        self,
        collectors: Collectors,
        sink: Sink,
        outputs: Sequence[StepOutput],
        step_finder: StepFinder | None,
        *,
        yields: bool,
    ) -> None:
        """With `yields`, the program did not ask for this session, which stops if the program starts its own."""
        self.sink, self.collectors, self._outputs = sink, collectors, outputs
        self.is_finished = False  # nothing more is collected, though the last part may still be on its way
        self._context = context = collectors.context
        self._window, self._timer = context.options.window, Timer(context.options.window)
        self._cuts = Cuts(collectors.journal, are_wanted=not (self._window.keep or self._window.flush_every))
        self._step_finder, self._yields = step_finder, yields
        self._diagnostics = context.diagnostics
        self.deaths = Deaths(lambda: (self._step, self._step_start))
        self._interrupts = Interrupts(self)
        self._exits = Exits(self.stop_and_wait, self._at_abrupt_exit, self.deaths.note_exit_status)
        self._lock, self._background = threading.RLock(), Background()
        context.exclusive, context.between_steps = self._exclusive, self._between_steps
        context.on_process_group = sink.learn_rank
        self._is_running = self._is_collecting = self._is_saved = False
        self._flush_is_due = self._end_is_due = False
        self._step = self._step_start = self._opened = 0
        self._first_step: int | None = 0  # the first that is recorded whole; None while a timer has cut into one
        self._hurried_until = 0.0
        self._unsaved_signal: str | None = None

    def start(self) -> None:
        with _claim:
            if active.session is not None:
                active.session.yield_to_another()
            self.collectors.open()
            for output in self._outputs:
                output.open()
            self.sink.open()
            active.session, self._is_running = self, True
        try:
            with self._interrupts.deferred():
                self._exits.open()
                self._interrupts.open()
                self._approach_window()
                if self._step_finder:
                    self._step_finder.start(self._end_step, self._diagnostics)
                self._timer.start(lambda: self._open_window(None), self._close_window)
                if self.sink.finalizer.may_be_recalled:
                    self._timer.watch(self.sink.finalizer.is_recalled, self._close_window)
        except BaseException:  # a signal handler raised it, and the block that would have stopped us will never run
            self.stop(after_exception=True)
            raise

    def stop(self, after_exception: bool = False) -> None:
        """After a signal, a long save goes on beside the job, which may have a checkpoint to write."""
        if not self._is_running:
            return
        try:
            try:
                self._background.wait(unless=self._is_hurried)
            finally:
                with self._exclusive():  # another thread may be closing the window, and not have begun to save
                    if not self.is_finished and (not self._is_collecting or self._window.is_cut_short_at(self._step)):
                        self._diagnostics.add(Reason.WINDOW_NOT_REACHED, detail=f"it had {self._step} steps")
                    self._finish(Stop(is_last=True, after_exception=after_exception))
            self._background.wait(unless=self._is_hurried)
        finally:
            with self._interrupts.deferred():
                self._timer.cancel()
                self._interrupts.close()
                self._release()

    def stop_and_wait(self) -> None:
        """The process is about to end."""
        self.deaths.note_process_ends()
        self.stop()
        self._background.wait()

    @property
    def is_running(self) -> bool:
        return self._is_running

    @property
    def steps(self) -> int:
        return self._step

    def await_save(self) -> None:
        self._background.wait()

    # What markers and other sessions call: see `active.Listener`.

    def step(self) -> None:
        with self._lock:
            if self._step_finder is None or self._accept_own_step(self._step_finder):
                self._end_step()

    def yield_to_another(self) -> None:
        if not self._yields:
            raise RecordingError("another recording is already running, and recordings cannot be nested")
        if not self.is_finished:
            self._diagnostics.add(Reason.PROFILER_TAKEN_OVER, detail="kprof_trace.record()")
        self.stop()

    def abandon(self) -> None:
        """A forked child records nothing, and never touches its parent's file.

        Any lock may have been held at the fork.
        """
        self._lock, self._background = threading.RLock(), Background()
        self._context.buffer, self._is_saved = None, True
        self._interrupts.close(forked=True)
        self._release()
        for output in self._outputs:
            output.abandon()
        self.collectors.abandon()
        self.sink.finalizer.abandon()

    # Steps and the window.

    def _accept_own_step(self, finder: StepFinder) -> bool:
        """The program marks its own steps after all. Stop finding them, and take back the ones found.

        Returns whether the program's call ends a step. It does not if the user named another end, or if it is too late
        to take anything back: the last step found then stands for it.
        """
        if finder.name is not None:
            return False
        finder.close()
        self._step_finder = None
        if finder.found:
            if self._window.depends_on(finder.found) or self._cuts.count:
                return False
            self.collectors.journal.forget_steps()
            for output in self._outputs:
                output.forget_steps()
            self._step, self._step_start = 0, self._opened
        return True

    @when_compiled(nothing)
    def _end_step(self) -> None:
        now = raw_clock_ns()
        if not self._is_running or self.is_finished:
            return
        with self._lock:
            if self.sink.finalizer.merges_ranks:  # it may talk to other ranks, and catches what goes wrong with that
                with self._interrupts.deferred():
                    self.sink.on_step()
            else:
                self.sink.on_step()
            step = Step(self._step, self._step_start, max(now, self._step_start))
            self._step, self._step_start = step.number + 1, step.end
            if self._is_collecting and self._first_step is not None:
                self._cuts.cancel()
                self.collectors.add_step(step)
                for output in self._outputs:
                    output.on_step(step)
            if signal := self._unsaved_signal:  # the job has caught what its handler raised, and goes on
                self._unsaved_signal = None
                self.after_handler(signal, is_stuck=False)
            if self._first_step is None:
                self._first_step = self._step
            elif self._end_is_due or self._window.closes_with(self._step):
                self._close_window()
            elif not self._is_collecting:
                self._approach_window()
            elif self._flush_is_due or self._window.flushes_after(self._step - self._first_step):
                self._flush_is_due = self.collectors.would_harm_by_stopping()
                if not self._flush_is_due:
                    self._flush(Stop())
            elif self._cuts.is_due and self._may_cut(between_steps=True):
                self._flush(Stop(is_cut=True))

    def _between_steps(self, action: Callable[[], None]) -> None:
        with self._exclusive():
            paused = raw_clock_ns()
            with reporting_failure("the flight recorder could not save"):
                action()
            self._step_start = self.collectors.add_pause(paused)

    def _approach_window(self) -> None:
        """Outside the window nothing runs, but for a warm-up during the step before it."""
        if self._window.warms_up_in(self._step):
            with self._exclusive():
                self.collectors.warm_up()
        elif self._window.opens_with(self._step):
            self._open_window(self._step)

    def _open_window(self, first_step: int | None) -> None:
        with self._exclusive():
            if not self.is_finished and not self._is_collecting:
                self.sink.open_backup()
                self.collectors.start()
                self._is_collecting, self._first_step = True, first_step
                self._cuts.watch(self._cut_mid_step)
                self._opened = self._step_start = raw_clock_ns()

    def _close_window(self) -> bool:
        """Returns False if it must be tried again: a longer window is better than an empty one, or a broken job."""
        self._end_is_due, save = True, None
        with self._exclusive():
            if self.collectors.can_stop():
                save = self._finish(Stop(is_last=True))
        # Ranks that talk to each other must do so in step.
        if save and (not save.runs_beside_job or self.sink.finalizer.merges_ranks):
            self._background.wait(unless=self._is_hurried)
        return self.is_finished

    # Saving. What takes long runs on another thread, so that the job's signal handlers need not wait for it.

    def _may_cut(self, *, between_steps: bool) -> bool:
        is_free = self._is_collecting and not self._background.is_busy and not self._is_hurried()
        return is_free and self.collectors.can_be_cut(between_steps=between_steps)

    def _cut_mid_step(self) -> None:
        with self._lock, reporting_failure():
            if self._may_cut(between_steps=False):
                save = self._collect(Stop(is_cut=True, is_mid_step=True))
                self.collectors.start()
                self._background.start(save.run)

    def _flush(self, why: Stop) -> None:
        self._background.wait(unless=self._is_hurried)
        if self._background.is_busy or (self._is_hurried() and self.collectors.has_many_events()):
            self._flush_is_due = True  # the backup has it all meanwhile
            return
        try:
            with self._exclusive():
                if self.is_finished:
                    return
                save = self._collect(why)
                if save.runs_beside_job:
                    self.collectors.start()
                if save.is_long:
                    self._background.start(save.run)
                else:
                    save.run()
            if not save.runs_beside_job:
                self._background.wait(unless=self._is_hurried)
                self._background.take_span()  # it is part of the pause
        finally:
            with self._interrupts.deferred(), uncompiled():
                if not self.is_finished:
                    self.collectors.start()
                    self._step_start = self.collectors.add_pause(self._step_start)

    def _finish(self, why: Stop) -> Save | None:
        """Stop collecting, and save or begin to save."""
        if self.is_finished:
            return None
        with self._exclusive():
            if self.is_finished:
                return None
            self._cuts.cancel()
            was_collecting, self._is_collecting, save = self._is_collecting, False, None
            try:
                with reporting_failure():
                    if (finder := self._step_finder) is not None:
                        finder.close()
                        if finder.name is not None and not finder.found:
                            self._diagnostics.add(Reason.STEP_NAME_UNSEEN, detail=finder.name)
                    if was_collecting:
                        self.deaths.write(self.collectors.journal)
                    if self.sink.finalizer.is_wanted():
                        save = self._collect(why)
                    elif buffer := self._context.buffer:
                        buffer.remove()
            finally:
                self.is_finished = True
                for output in self._outputs:
                    with reporting_failure("the flight recorder could not save"):
                        output.close()
                self.collectors.close()
                if save and (save.is_long or self.sink.finalizer.waits_for_others):
                    save.announce(is_hurried=self._is_hurried())
                    self._background.start(partial(self._complete, save))
                else:
                    self._complete(save)
            return save

    def _complete(self, save: Save | None) -> None:
        try:
            if save:
                save.complete()
        finally:
            self.sink.finalizer.close()
            self._is_saved = True
            if not self._is_running:
                self._exits.close()

    def _collect(self, why: Stop) -> Save:
        if span := self._background.take_span():
            self.collectors.journal.write(Tag.SAVE, *span)
        return Save(self.collectors, self.sink, why, is_beside_job=why.is_cut and self._cuts.add())

    # The end of the job: see `interrupts.Listener`, and `Exits`.

    def before_handler(self, signal: str, is_stuck: bool) -> None:
        """Take no lock here, and next to no time."""
        if not self._is_hurried():  # signals that keep coming must not put off flushes for ever
            self._hurried_until = time.monotonic() + _HURRY_SECONDS
        if self.is_finished:
            return
        with reporting_failure():
            self._diagnostics.add(Reason.INTERRUPTED, detail=signal)
            self._diagnostics.add(Reason.MAIN_THREAD_STUCK, is_stuck)
            self.collectors.mark_interruption(signal)
            self.deaths.note_signal(signal)
            self._context.catch_up(_SECONDS_BEFORE_HANDLER)

    def after_handler(self, signal: str, is_stuck: bool) -> None:
        """The job may live on, and so does the session. A provisional file is written only if that is quick."""
        paused = 0
        if self._lock.acquire(blocking=False):
            try:
                if self._is_collecting and not self._background.is_busy and not self.collectors.has_many_events():
                    paused = raw_clock_ns()
                    with self._exclusive(), reporting_failure():
                        self._collect(Stop(signal=signal, is_stuck=is_stuck)).run()
            finally:
                self._lock.release()
        if not is_stuck:  # a stuck thread is inside an operator, and its own handler comes later
            self._resume()
            if paused and self._is_collecting:  # so that the save is not taken for a slow step
                self.collectors.journal.write(Tag.PAUSE, paused, raw_clock_ns())

    def after_exception(self, signal: str) -> None:
        self._unsaved_signal = signal
        self._resume()

    def _resume(self) -> None:
        if self._is_collecting and not self._background.is_busy:
            with self._interrupts.deferred(), self._lock, uncompiled():
                self.collectors.start()

    def before_death(self, cause: str, is_stuck: bool) -> None:
        self.deaths.note_process_ends(is_by_signal=cause.startswith("SIG"))
        self._background.wait()
        if self._lock.acquire(timeout=_LOCK_SECONDS):
            try:
                self._finish(Stop(is_last=True, signal=cause, is_stuck=is_stuck))
            finally:
                self._lock.release()
        self._background.wait()

    def _at_abrupt_exit(self, function: str) -> None:
        if not self.is_finished:
            self.collectors.mark_interruption(function)
        self.before_death(function, is_stuck=False)

    def _is_hurried(self) -> bool:
        return time.monotonic() < self._hurried_until

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        if not self.is_finished:
            self._background.wait()  # the job's handlers can run during this wait, though not during the next
        with self._interrupts.deferred(), self._lock, uncompiled():
            if not self.is_finished:
                self._background.wait()
            yield

    def _release(self) -> None:
        self._is_running = self._is_collecting = False
        if self._step_finder:
            self._step_finder.close()
        if self._is_saved:
            self._exits.close()
        if active.session is self:
            active.session = None


def _after_fork() -> None:
    global _claim
    _claim = threading.RLock()
    if active.session is not None:
        active.session.abandon()


os.register_at_fork(after_in_child=_after_fork)
