"""`record()` and the life of a recording: start, steps, flushes and stop."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from kprof_trace import writers
from kprof_trace._native import raw_clock_ns
from kprof_trace.capture import markers
from kprof_trace.capture.process.interrupts import Interrupts
from kprof_trace.capture.process.uncompiled import uncompiled
from kprof_trace.capture.session.collector import Collector
from kprof_trace.capture.session.options import Options, checked_flush, checked_sources, checked_window
from kprof_trace.errors import RecordingError, TraceError
from kprof_trace.formats.output_file import check_writable
from kprof_trace.model.event_types import Event
from kprof_trace.model.part import Step
from kprof_trace.model.reasons import Reason
from kprof_trace.model.spans import Numbers
from kprof_trace.trace import StrPath, Trace

if TYPE_CHECKING:
    from kprof_trace.capture.cuda.source import CudaSource

_claim = threading.RLock()
_LOCK_SECONDS = 2  # that the watchdog waits for a thread that is itself stuck in a flush


def record(
    path: StrPath | None = None,
    *,
    shapes: bool = True,
    stacks: bool = False,
    memory: bool = False,
    ops: bool = False,
    threads: bool = False,
    sources: Iterable[str] | str | None = None,
    steps: Numbers | None = None,
    flush_every: int | None = None,
    all_ranks: bool = False,
    enabled: bool = True,
) -> Recording:
    """Record a block of code into a trace. docs/recording.md explains the options."""
    if not enabled:
        return Recording(None, None)
    checked = checked_sources(sources), checked_window(steps), checked_flush(flush_every)
    options = Options(shapes, stacks, memory, ops, threads, *checked, all_ranks)
    return Recording(None if path is None else Path(path), options)


class Recording:
    """Use it as a context manager, or call `start` and `stop`."""

    def __init__(self, path: Path | None, options: Options | None) -> None:
        self._path, self._options = path, options
        self._collector: Collector | None = None
        self._interrupts = Interrupts(self._on_signal)
        self._running = self._collecting = False
        self._lock = threading.RLock()
        self._step = self._step_start = 0
        self._first_step: int | None = 0  # the one at which collecting began
        self._trace: Trace | None = None

    @property
    def path(self) -> Path | None:
        """The file that this process writes. In a distributed job it has the rank in its name."""
        return self._collector.path if self._collector else self._path

    @property
    def trace(self) -> Trace | None:
        """What was recorded, once the recording is over. None before that, and with `enabled=False`."""
        if self._trace is None and self._collector and self._collector.finished:
            self._trace = Trace(self._collector.timeline())
        return self._trace

    def start(self) -> Self:
        options = self._options
        if options is None:
            return self
        if self._path is not None:
            if writers.format_of(self._path) != "pftrace" and options.flush_every:
                raise TraceError(f"{self._path}: flush_every needs a .pftrace file, since JSON cannot be appended to")
            check_writable(self._path)
        with _claim:
            if markers.active is not None:
                markers.active._make_way()
            if "torch" in options.sources and sys.modules.get("torch") is not None:
                from kprof_trace.capture.torch.source import refuse_nesting

                refuse_nesting()
            self._collector, self._trace = self._new_collector(options), None
            markers.active, self._running, self._step = self, True, 0
        atexit.register(self.stop)
        self._interrupts.open()
        with self._exclusive():
            self._begin_step(self._collector, options)
        return self

    @markers.when_compiled(markers.nothing)
    def step(self) -> None:
        """End the current step and begin the next."""
        now = raw_clock_ns()
        collector, options = self._collector, self._options
        if not (self._running and collector and options) or collector.finished:
            return
        with self._lock:
            collector.on_step()
            if self._collecting and self._first_step is not None:
                now = max(now, self._step_start)
                collector.host.add_step(Step(self._step, self._step_start, now))
            self._step += 1
            self._step_start = now
            if self._first_step is None:
                self._first_step = self._step
            elif self._step >= _window_end(options):
                if collector.sources.can_stop():  # else a longer window is better than an empty one
                    self._finish()
            elif not self._collecting:
                self._begin_step(collector, options)
            elif options.flush_every and (self._step - self._first_step) % options.flush_every == 0:
                with self._exclusive():
                    collector.flush()
                    self._step_start = raw_clock_ns()
                    collector.host.add_pause(now, self._step_start)

    def add(self, event: Event) -> None:
        """Add an event of the event API. A wrong one raises TraceError at once."""
        if self._running and self._collector:
            self._collector.events.add(event)

    def stop(self) -> None:
        """Save the trace. A failure is reported on stderr, and never raised into the job."""
        collector, options = self._collector, self._options
        if not (self._running and collector and options):
            return
        with self._interrupts.held():
            try:
                if not collector.finished and (not self._collecting or self._step < _window_end(options) < sys.maxsize):
                    collector.context.ledger.add(Reason.WINDOW_NOT_REACHED, detail=f"it had {self._step} steps")
                self._finish()
            finally:
                self._release()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._collector and kind is not None and kind is not SystemExit:
            self._collector.failing = True
        self.stop()

    def _new_collector(self, options: Options) -> Collector:
        if not options.all_ranks:
            return Collector(self._path, options)
        from kprof_trace.capture.distributed.gathering import GatheringCollector

        return GatheringCollector(self._path, options)

    def _make_way(self) -> None:
        """Called when another recording wants to start."""
        raise RecordingError("another recording is already running, and recordings cannot be nested")

    def _begin_stream_range(self, name: object, args: dict[str, Any], stream: object) -> Callable[[], None] | None:
        source = self._collector and self._collector.sources.get("cuda")
        return cast("CudaSource", source).begin_range(name, args, stream) if source else None

    def _sample(self, name: object, value: Any) -> None:
        if self._collector:
            self._collector.host.add_sample(name, value)

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._interrupts.held(), self._lock, uncompiled():
            yield

    def _begin_step(self, collector: Collector, options: Options) -> None:
        """Outside the window nothing runs, but for a warm-up during the step before it."""
        first = options.steps.start if options.steps else 0
        if self._step == first - 1:
            with self._exclusive():
                collector.warm_up()
        elif self._step == first:
            self._collect(collector, first)

    def _collect(self, collector: Collector, first_step: int | None) -> None:
        """Begin collecting. With no first step, the one that is under way is not whole, and is no step."""
        with self._exclusive():
            if not collector.finished:
                collector.start()
                self._collecting, self._step_start, self._first_step = True, raw_clock_ns(), first_step

    def _finish(self) -> None:
        with self._exclusive():
            self._collecting = False
            if self._collector and not self._collector.finished:
                self._collector.finish()

    def _on_signal(self, number: int, fatal: bool, stuck: bool) -> None:
        """If the job may live on, as after Ctrl-C, save what there is and go on recording."""
        collector = self._collector
        if collector is None or not self._lock.acquire(timeout=_LOCK_SECONDS if stuck else -1):
            return
        try:
            if not collector.finished and (self._collecting or fatal):
                with uncompiled():
                    collector.interrupt(signal.Signals(number).name, fatal, stuck)
        finally:
            self._lock.release()

    def _release(self, forked: bool = False) -> None:
        self._running = self._collecting = False
        self._interrupts.close(forked)
        atexit.unregister(self.stop)
        if markers.active is self:
            markers.active = None

    def _abandon(self) -> None:
        """A forked child records nothing, and never touches its parent's file."""
        self._lock = threading.RLock()
        self._release(forked=True)
        if self._collector:
            self._collector.abandon()


def _window_end(options: Options) -> int:
    return options.steps.stop if options.steps else sys.maxsize


def _after_fork() -> None:
    global _claim
    _claim = threading.RLock()
    if markers.active is not None:
        markers.active._abandon()


os.register_at_fork(after_in_child=_after_fork)
