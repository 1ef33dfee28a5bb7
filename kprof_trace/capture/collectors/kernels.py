"""`kernel_code` and `isolate`: keeps compiled kernels' code, and times them alone on copies of their inputs."""

from __future__ import annotations

import contextlib
import os
import re
import statistics
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from kprof_trace._native import raw_clock_ns
from kprof_trace.capture.collectors.base import Collector
from kprof_trace.capture.context import Context, Stop
from kprof_trace.capture.options import RecordOptions
from kprof_trace.capture.process import handlers
from kprof_trace.errors import TraceError
from kprof_trace.model.builder import PartBuilder, known
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.model.tracks import Role, Track

_TRACK = Track("", "compiled kernels", Role.ASYNC)
_DEFAULT_MB = 1024
_LEAST_RUNS, _MOST_RUNS, _SECONDS = 5, 200, 0.1

Timer = Callable[[], float]  # runs something once, and returns how many nanoseconds that took


@dataclass
class Trial:
    """One kernel, on copies of the inputs of one call."""

    name: str
    kernel_id: str
    file: str  # of the graph that it is in
    device: str
    bytes: int
    run: Timer
    make_copier: Callable[[int], Timer]  # for a plain copy on its device, that reads and writes so many bytes in all


def copy_budget() -> int:
    text = os.environ.get("KPROF_ISOLATE_MB") or str(_DEFAULT_MB)
    if not re.fullmatch(r"\s*\d{1,9}(\.\d*)?\s*", text):
        raise TraceError(f"KPROF_ISOLATE_MB: {text!r} is not a number of megabytes")
    return int(float(text) * 1e6)


class KernelCollector(Collector):
    provides = ("compiled kernels",)

    @classmethod
    def check(cls, options: RecordOptions, tasks: Collection[str]) -> None:
        if options.isolate is not None:
            copy_budget()

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._wanted = None if context.options.isolate is None else re.compile(context.options.isolate)
        self._room = copy_budget() if self._wanted else 0
        self.device_waits: set[Callable[[], None]] = set()  # one for each runtime
        self._coded: set[str] = set()
        self._tried: set[str] = set()
        self._code: list[tuple[int, str, str, dict[str, Any]]] = []
        self._trials: list[Trial] = []
        self._why, self._stopped = Stop(), 0

    def add_code(self, name: str, kernel_id: str, describe: Callable[[], dict[str, Any]]) -> None:
        """Keep a kernel's source and IR, if that was asked for and has not been done."""
        if self.context.options.kernel_code and kernel_id not in self._coded:
            self._coded.add(kernel_id)
            with self.pause(name):
                self._code.append((raw_clock_ns(), name, kernel_id, describe()))

    def wants_trial(self, name: str, kernel_id: str) -> bool:
        return bool(self._wanted and kernel_id not in self._tried and self._wanted.search(name))

    def add_trial(self, name: str, kernel_id: str, copied_bytes: int, make: Callable[[], Trial]) -> None:
        self._tried.add(kernel_id)
        if copied_bytes > self._room:
            self.context.diagnostics.add(Reason.KERNEL_NOT_ISOLATED, detail=f"{name}: no room for its copies")
            return
        self._room -= copied_bytes
        with self.pause(name):
            self._trials.append(make())

    @contextlib.contextmanager
    def pause(self, name: str) -> Iterator[None]:
        """Block the job. Its devices finish first, since time that is cut out would be missing from their kernels."""
        for wait in self.device_waits:
            wait()
        since = raw_clock_ns()
        try:
            with self.context.own_children():
                yield
            for wait in self.device_waits:  # or the job's next kernel would queue behind our work
                wait()
        except Exception as error:
            handlers.reraise_if_the_jobs(error)
            self.context.diagnostics.add(Reason.SOURCE_FAILED, detail=f"inspecting {name}: {error!r}")
        finally:
            self.context.pauses.add(since, raw_clock_ns())

    def can_be_cut(self, *, between_steps: bool) -> bool:
        return not self.context.options.looks_into_kernels

    def stop(self, why: Stop) -> None:
        self._why, self._stopped = why, raw_clock_ns()

    def read(self) -> Part:
        """All collectors have stopped, so none records the trials."""
        if not self.context.options.looks_into_kernels:
            return Part()
        builder, (kernels, self._code) = PartBuilder(), (self._code, [])
        values: dict[str, Any]
        for when, name, kernel_id, code in kernels:
            values = {Field.KERNEL_ID: kernel_id, Field.SOURCE: code.pop("source"), Field.IR: code}
            builder.add(_TRACK, Kind.OTHER, name, when, None, values, category="kernel_code")
        if self._why.is_last and self._wanted:
            for trial, metrics in self._results():
                values = {Field.KERNEL_ID: trial.kernel_id, Field.ISOLATED: metrics}
                builder.add(_TRACK, Kind.OTHER, trial.name, self._stopped, None, values, category="kernel_alone")
        part = builder.build(self.context.diagnostics).retimed(self.context.clock.from_raw)
        return part.with_events(traits=part.events.traits | Trait.ASIDE)

    def close(self) -> None:
        self._trials.clear()

    def _results(self) -> Iterator[tuple[Trial, dict[str, Any]]]:
        diagnostics = self.context.diagnostics
        if not self._tried:
            diagnostics.add(Reason.KERNEL_NOT_ISOLATED, detail="no compiled kernel that ran matches the pattern")
        if not self._why.may_wait:
            diagnostics.add(Reason.KERNEL_NOT_ISOLATED, len(self._trials), detail="a signal stopped the job")
        while self._trials and self._why.may_wait:
            trial = self._trials.pop(0)
            try:
                with self.context.own_children():
                    times = _timed(trial.run)
                    trial.run = float  # this frees its copies, whose room the plain copy takes
                    copy_ns = statistics.median(_timed(trial.make_copier(trial.bytes)))
            except Exception as error:
                diagnostics.add(Reason.KERNEL_NOT_ISOLATED, detail=f"{trial.name}: {error!r}")
                continue
            metrics = {"ns": round(statistics.median(times)), "runs": len(times), "copy_ns": round(copy_ns)}
            yield trial, known(file=trial.file or None, device=trial.device, bytes=trial.bytes, **metrics)


def _timed(run: Timer) -> list[float]:
    run()  # to warm up
    times, deadline = list[float](), time.monotonic() + _SECONDS
    while len(times) < _LEAST_RUNS or (len(times) < _MOST_RUNS and time.monotonic() < deadline):
        times.append(run())
    return times
