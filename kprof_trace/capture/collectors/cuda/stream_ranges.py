"""Registers the GPUs in use, and times `annotate(stream=...)` ranges. It never moves Kineto's times."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from kprof_trace.capture.collectors.base import Collector, Converter
from kprof_trace.capture.collectors.cuda import devices
from kprof_trace.capture.collectors.cuda.driver import Driver
from kprof_trace.capture.collectors.cuda.timer import ContextTimer, StreamRange
from kprof_trace.capture.context import Context, Stop
from kprof_trace.capture.journal.decoders import join
from kprof_trace.capture.process import handlers
from kprof_trace.model import args
from kprof_trace.model.builder import PartBuilder
from kprof_trace.model.clocks import ClockFit
from kprof_trace.model.kinds import Kind
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.model.tracks import Role, device_track, gpu_name

_TIMEOUT_SECONDS = 30  # at the end, for ranges whose work is still running


class StreamRangeCollector(Collector):
    provides = ("stream ranges",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._driver: Driver | None = None
        self._timers: dict[int, tuple[Any, ContextTimer]] = {}  # by context
        self._lock = threading.RLock()
        self._builder = PartBuilder()
        self._fits: dict[int, ClockFit] = {}
        self._shown: set[int] = set()
        self._since = 0

    def resume(self) -> None:
        self._since = time.perf_counter_ns()

    def begin_range(self, name: object, values: dict[str, Any], stream: object) -> Callable[[], None] | None:
        """Begin to time a range on a stream. Returns the function that ends it, or None if it cannot be timed."""
        if not self._since:
            return None
        try:
            with self._lock:
                driver = self._driver = self._driver or Driver()
                handle, context = driver.context_of(stream)
                with driver.inside(context):
                    self._refuse_capture(driver, handle)
                    if int(context) not in self._timers:
                        self._timers[int(context)] = context, ContextTimer(driver)
                    timed = self._timers[int(context)][1].begin(str(name), args.plain(values), handle)
            return partial(self._end_range, driver, context, timed)
        except Exception as error:
            self._note(error)
            return None

    def can_be_cut(self, *, between_steps: bool) -> bool:
        return between_steps or not self._timers

    def stop(self, why: Stop) -> None:
        with self._lock:
            for context, timer in self._timers.values():
                assert self._driver is not None
                cause = "still running at the end"
                try:
                    with self._driver.inside(context):
                        timer.read_events(_TIMEOUT_SECONDS if why.is_last and why.may_wait else 0)
                except devices.CudaError as error:  # after a device fault, no event can be read
                    cause = str(error)
                done, unfinished = timer.take()
                if fit := timer.fit():
                    self._fits[timer.ordinal] = fit
                if why.is_last:
                    self.context.diagnostics.add(Reason.STREAM_RANGE_UNTIMED, unfinished, detail=cause)
                for timed in done:
                    name = f"CUDA stream {timed.stream:#x} · ranges" if timed.stream else "default stream · ranges"
                    track = device_track(gpu_name(timer.ordinal), name, Role.RANGES)
                    self._builder.add(track, Kind.DEVICE_RANGE, timed.name, *timed.times, timed.args)

    def drain(self) -> Converter:
        """GPUs are registered late, after Kineto has said what it knows of them."""
        builder, self._builder, since = self._builder, PartBuilder(), self._since
        to_unix_time = self.context.clock.from_perf_counter

        def finish(events: Part) -> Part:
            with contextlib.suppress(devices.CudaError):  # as after a device fault
                self._register(builder, since)
            return join([events, builder.build(self.context.diagnostics).retimed(to_unix_time)])

        return finish

    def close(self) -> None:
        with self._lock:
            self._since = 0
            while self._timers and self._driver:
                context, timer = self._timers.popitem()[1]
                with contextlib.suppress(devices.CudaError), self._driver.inside(context):  # it may have failed
                    timer.close()

    def abandon(self) -> None:
        self._since = 0

    def _end_range(self, driver: Driver, context: Any, timed: StreamRange) -> None:
        try:
            with self._lock:
                if int(context) in self._timers:
                    with driver.inside(context):
                        self._refuse_capture(driver, timed.stream, self._timers[int(context)][1])
                        self._timers[int(context)][1].end(timed)
        except Exception as error:
            self._note(error)

    def _refuse_capture(self, driver: Driver, stream: int, begun_on: ContextTimer | None = None) -> None:
        """An event recorded now would become a node of the job's graph."""
        if driver.is_capturing(stream):
            if begun_on:
                begun_on.open_count -= 1
            raise devices.CudaError("the stream was being captured into a graph")

    def _note(self, error: Exception) -> None:
        handlers.reraise_if_the_jobs(error)
        detail = "cuda-bindings is not installed" if isinstance(error, ImportError) else str(error)
        self.context.diagnostics.add(Reason.STREAM_RANGE_UNTIMED, detail=detail)

    def _register(self, builder: PartBuilder, since: int) -> None:
        for ordinal in sorted({*devices.in_use(), *self._fits}):
            device = self.context.register(replace(devices.describe(ordinal), fit=self._fits.get(ordinal)))
            if ordinal not in self._shown:
                self._shown.add(ordinal)
                builder.add_registration(device, since)
