"""Collects through torch's profiler. It decides when that runs for us, and yields to the job's own."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import torch

from kprof_trace.capture.collectors import calibration
from kprof_trace.capture.collectors.base import Collector, Converter, Data
from kprof_trace.capture.collectors.cupti.collector import CuptiCollector
from kprof_trace.capture.collectors.torch import accelerators, kineto_library
from kprof_trace.capture.collectors.torch.calibration import KinetoTrial
from kprof_trace.capture.collectors.torch.kineto_export import KinetoExport
from kprof_trace.capture.collectors.torch.kineto_session import KinetoSession, is_any_profiler_running
from kprof_trace.capture.collectors.torch.kineto_shapes import Shapes
from kprof_trace.capture.collectors.torch.memory.collector import AllocationCollector
from kprof_trace.capture.collectors.torch.native import alignment, build, threads
from kprof_trace.capture.collectors.torch.operators import OperatorCollector
from kprof_trace.capture.context import Context, Stop
from kprof_trace.capture.journal.base import Journal
from kprof_trace.capture.journal.decoders import join
from kprof_trace.capture.options import RecordOptions
from kprof_trace.capture.process.announce import say
from kprof_trace.capture.process.patches import Patches
from kprof_trace.capture.process.uncompiled import nothing, when_compiled
from kprof_trace.errors import RecordingError
from kprof_trace.model.part import Part, concat
from kprof_trace.model.reasons import Reason

_MUCH_TO_CONVERT = 8 << 20  # bytes of JSON. Less is over in about 25 ms, and is better kept out of the next step
_USUAL_EVENTS_PER_SECOND = 15_000
_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
# Sessions that we could not stop: they belong to another thread, or were inherited through a fork.
_strays: list[KinetoSession] = []


def refuse_nesting() -> None:
    """torch lets a second profiler take over from the first, whose export then crashes the process."""
    while _strays and _strays[-1].can_stop_here() and not _strays[-1].device:
        _strays.pop().stop()
    if is_any_profiler_running():
        raise RecordingError(
            "a torch profiler is already running, and torch cannot nest them. "
            "Stop it first, or give it on_trace_ready=kprof_trace.trace_handler(...)"
        )


def _mute_inherited_profiler() -> None:
    """A forked child would go on buffering events that nobody reads. torch's own switch for that logs a warning."""
    patches = Patches()

    def unmute(original: Any, *args: Any, **keywords: Any) -> Any:
        patches.undo()
        torch.autograd._enable_record_function(True)
        return original(*args, **keywords)

    torch.autograd._enable_record_function(False)
    patches.wrap(torch.autograd.profiler.profile, "_prepare_trace", unmute)  # for a profiler of the child's own


def _keep_profiler_past_exit() -> None:
    """torch crashes if it destroys a running profiler at exit, and stopping it in a forked child would call CUPTI.

    A range that waits for a future holds on to its thread's profiler, and this future is never freed.
    """
    future: torch.futures.Future[None] = torch.futures.Future()
    with torch.autograd.profiler.record_function("kprof_trace") as scope:
        scope._call_end_callbacks_on_future(future)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(future))


class KinetoCollector(Collector):
    """Kineto starts the GPU's driver, whatever it records. That fixes which GPUs the job can see, and bars them in its
    forked children. So unless it was asked for, Kineto runs only once the job has started a device itself.
    """

    provides = (Data.DEVICE_WORK, Data.OPERATORS, Data.ALLOCATIONS, Data.FRAMES)

    @classmethod
    def check(cls, options: RecordOptions, tasks: Collection[str]) -> None:
        if Data.OPERATORS in tasks and not options.window.is_timed:
            refuse_nesting()

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        options, machine, is_beside_recorder = context.options, context.machine, OperatorCollector in context.collectors
        # It records allocations only with operators. A timer opens and closes its window from a thread that runs none.
        self._with_memory = options.memory and AllocationCollector not in context.collectors
        needs_operators = not is_beside_recorder or (self._with_memory and not options.threads)
        with_operators = needs_operators and not options.window.is_timed
        if self._with_memory and not with_operators:
            detail = "allocations, which it does not record with threads=True, --delay or --duration"
            context.diagnostics.add(Reason.TORCH_FEATURE_MISSING, detail=detail)
        is_needed_on_cpu = with_operators or options.stacks
        awaits_model = is_needed_on_cpu and machine.delays_kineto_until_model(options)
        is_optional = machine.may_delay_kineto(options) and not options.asks_for_kineto
        awaits_device = not is_needed_on_cpu or awaits_model or is_optional
        register = torch.nn.modules.module.register_module_parameter_registration_hook
        self._model_hook = register(when_compiled(nothing)(lambda *_: self._on_model())) if awaits_model else None
        self._threads = threads.Threads(context, build.library()) if is_beside_recorder else None
        self._cpu_seconds_before = 0.0
        self._with_operators, self._awaits_device = with_operators, awaits_device
        self._is_wanted_without_device = is_needed_on_cpu
        if is_needed_on_cpu and (own := context.collectors.get(CuptiCollector)):
            own.retire()
        self._device: str | None = None
        self._session: KinetoSession | None = None
        self._trial: KinetoTrial | None = None
        self._exports: list[KinetoExport] = []
        self._unconverted_bytes = 0
        self._thread = threading.get_ident()  # that the recording runs on
        self._is_collecting = False
        self._is_retired = False  # torch's profiler may not be started again
        # Beside our recorder torch's flag is always set, so from now on only our hooks tell of the job's profilers.
        self._may_run_beside_recorder = awaits_device or not with_operators
        self._job_is_profiling = self._may_run_beside_recorder and is_any_profiler_running()
        self._visible_devices: str | None = None  # when Kineto first ran
        self._patches = Patches()
        for method in ("_prepare_trace", "_start_trace"):
            self._patches.wrap(torch.autograd.profiler.profile, method, self._before_any_profiler)
        self._patches.wrap(torch.autograd.profiler.profile, "__exit__", self._after_any_profiler)
        self._is_capturing_graph = accelerators.GraphCaptures(self._patches, lambda: context.exclusive())
        self._shapes = Shapes(context, lambda: self._session, self._restart, with_operators=with_operators)
        self._taken_early: list[Callable[[], Part]] = []
        accelerators.listeners.append(self._on_device_start)

    def warm_up(self) -> None:
        self._thread = threading.get_ident()
        accelerators.watch_for_start()
        self._open()

    def start(self, journal: Journal) -> None:
        self.context.publish(lacks_operators=self._threads is None)
        self.resume()

    def resume(self) -> None:
        self._is_collecting = True
        self._start_session()
        self._cpu_seconds_before = time.process_time()

    def count_events(self) -> int:
        """Kineto does not say, so the time that the job has computed for stands in."""
        return 0 if self._threads else int((time.process_time() - self._cpu_seconds_before) * _USUAL_EVENTS_PER_SECOND)

    def can_stop(self) -> bool:
        return self._session is None or self._session.can_stop_here()

    def can_be_cut(self, *, between_steps: bool) -> bool:
        """Stopping Kineto would hold the job up."""
        return self._session is None

    def would_harm_by_stopping(self) -> bool:
        return bool(self._is_capturing_graph)

    def stop(self, why: Stop) -> None:
        self._is_collecting = False
        if why.is_last and self._awaits_device and self._device is None and self._is_wanted_without_device:
            self.context.diagnostics.add(Reason.KINETO_NEVER_STARTED)
        session = self._session if self._session and self._session.started else None
        self._export(why, self.context.stopped_at_unix if why.is_last else None)
        if why.is_last and session and (session.with_operators or self.context.options.stacks):
            self._calibrate(session, may_measure=why.may_wait and self._session is None)

    def drain(self) -> Converter:
        read, for_the_recorder = self._take_exports(), self._threads.take() if self._threads else None

        def convert(events: Part) -> Part:
            own = read()
            if for_the_recorder and len(own.events):
                events = alignment.joined(events, for_the_recorder(own))
            elif not for_the_recorder:
                events = join([events, own])
            reasons = (Reason.NO_DEVICE_RECORDS, Reason.PROFILER_TAKEN_OVER)
            lacks_device_work = any(map(self.context.diagnostics.count, reasons)) and accelerators.in_use() is not None
            return replace(events, uses_accelerator=events.uses_accelerator or lacks_device_work)

        return convert

    def has_much_to_convert(self) -> bool:
        return self._unconverted_bytes >= _MUCH_TO_CONVERT

    def close(self) -> None:
        self._unpatch()
        self._release()

    def abandon(self) -> None:
        self._unpatch()
        if self._session is None or not self._session.started:
            return
        kineto_library.take_warnings()
        if self.context.options.stacks:
            sys.setprofile(None)
        if self._session.with_operators:
            _mute_inherited_profiler()
            _keep_profiler_past_exit()
            _strays.append(self._session)
        else:  # its thread is gone, and only this flag of it is left
            torch.autograd.profiler._is_profiler_enabled = False

    def _calibrate(self, session: KinetoSession, *, may_measure: bool) -> None:
        options, operators = self.context.options, session.with_operators
        memory = operators and self._with_memory
        trial = KinetoTrial(operators=operators, shapes=session.shapes, memory=memory, stacks=options.stacks)
        self._trial = trial
        self.context.add_costs(calibration.remembered(trial.key, trial.measure if may_measure else None))
        self._trial = None

    def _take_exports(self) -> Callable[[], Part]:
        exports, self._exports = self._exports, []
        converters, self._taken_early = [*self._taken_early, *(export.take() for export in exports)], []
        self._unconverted_bytes = sum(export.unconverted_bytes for export in exports)
        if any(export.left_operator_open for export in exports):
            self._is_retired = True
            self.context.diagnostics.add(Reason.CUT_INSIDE_OPERATOR)
        return lambda: concat([convert() for convert in converters]) if converters else Part()

    def _start_session(self) -> None:
        if self._is_collecting and self._session is not None and not self._session.started:
            self._session.start()

    def _is_replaced(self) -> bool:
        """Whether our own collector records the GPU, which leaves Kineto nothing to do."""
        own = self.context.collectors.get(CuptiCollector)
        return bool(own and torch.version.cuda and not accelerators.may_have_other_than_cuda() and own.takes_over())

    def _open(self) -> None:
        if self._session is not None or self._is_retired or self._is_replaced():
            return
        # torch sets Kineto up once, for what is first asked of it. A device that the job may yet start is part of that.
        if self._device is None:
            self._device = accelerators.in_use() if self._awaits_device else accelerators.likeliest()
            self._visible_devices = os.environ.get(_VISIBLE_DEVICES)
        if self._awaits_device and self._device is None:
            return
        if self._job_is_profiling:
            self.context.diagnostics.add(Reason.PROFILER_TAKEN_OVER, detail="device work is missing while it ran")
            return
        with_operators = self._with_operators and self._thread == threading.get_ident()
        if with_operators and not self._may_run_beside_recorder:
            refuse_nesting()
        elif self._with_operators and not with_operators:
            missing = "allocations" if self._with_memory else "operators"
            self.context.diagnostics.add(Reason.WRONG_THREAD, detail=f"{missing}, since another thread started the GPU")
        shapes = self._shapes.are_wanted
        self._session = KinetoSession(self.context, self._device, with_operators=with_operators, shapes=shapes)
        try:
            self._session.warm_up()
        except RuntimeError:  # torch 2.11 fails to cancel the warm-up of a profiler of the job's, but a stop does it
            self._session.stop()
            self._session = KinetoSession(self.context, self._device, with_operators=with_operators, shapes=shapes)
            self._session.warm_up()

    def _reopen(self) -> None:
        self._open()
        self._start_session()

    def _export(self, why: Stop, ends_at: int | None) -> None:
        session = self._session
        if session is None or not session.started:
            return
        if not session.can_stop_here(job_is_dying=why.is_fatal):
            if why.is_last or why.is_stuck:
                self.context.diagnostics.add(Reason.WRONG_THREAD)
            return  # a later flush on its own thread collects everything
        synchronized = why.may_wait and not self._is_capturing_graph and session.synchronize()
        try:
            session.stop()
        finally:
            self._session = None
        self._exports.append(KinetoExport(self.context, session, synchronized=synchronized, ends_at=ends_at))

    def _release(self) -> None:
        try:
            if self._session is not None and self._session.can_stop_here():
                self._session.stop()
            elif self._session is not None:
                _strays.append(self._session)
        finally:
            self._session = None

    def _unpatch(self) -> None:
        self._patches.undo()
        self._shapes.close()
        if self._model_hook:
            self._model_hook.remove()
        with contextlib.suppress(ValueError):
            accelerators.listeners.remove(self._on_device_start)

    # These run inside the job's own calls, on any of its threads.

    @contextlib.contextmanager
    def _inside_the_job(self) -> Iterator[None]:
        with self.context.exclusive():
            try:
                yield
            except Exception as error:
                self.context.diagnostics.add(Reason.SOURCE_FAILED, detail=f"torch: {error}")

    def _restart(self) -> None:
        """Start torch's profiler again if that is harmless here, and keep what it has recorded."""
        with self._inside_the_job():
            if self._is_collecting and self.can_stop() and not self.would_harm_by_stopping():
                self._export(Stop(), None)
                self._taken_early = [self._take_exports()]
                self._reopen()

    def _on_model(self) -> None:
        if self._awaits_device and self._thread == threading.get_ident():
            with self._inside_the_job():
                self._awaits_device = False
                self._reopen()

    def _on_device_start(self, device: str) -> None:
        with self._inside_the_job():
            if not accelerators.can_profile(device):
                self.context.diagnostics.add(Reason.TORCH_FEATURE_MISSING, detail=f"a profiler for {device}")
            elif self._awaits_device:
                self._device = self._device or device
                self._reopen()
            elif self._visible_devices != os.environ.get(_VISIBLE_DEVICES):
                self.context.diagnostics.add(reason := Reason.DRIVER_STARTED_EARLY)
                say(f"{reason.meaning}. {reason.advice}")

    def _before_any_profiler(self, original: Any, *args: Any, **keywords: Any) -> Any:
        """Yield to a profiler that the job starts itself, saving what we have first."""
        profile = original.__self__
        threads.note_profiled_thread()
        if not self._is_ours(profile):
            with self._inside_the_job():
                replaced_its_warm_up = self._session is not None and original.__name__ == "_start_trace"
                self._yield_to(profile)
                if replaced_its_warm_up:
                    profile._prepare_trace()
        return original(*args, **keywords)

    def _after_any_profiler(self, original: Any, *exception: Any) -> Any:
        result = original(*exception)
        if not self._is_ours(original.__self__) and original.__self__.enabled:
            with self._inside_the_job():
                self._job_is_profiling = False
                self._reopen()
                if self._session is not None:
                    self.context.gpu_gaps.end()
        return result

    def _is_ours(self, profile: object) -> bool:
        return any(session and session.profile is profile for session in (self._session, self._trial, *_strays))

    def _yield_to(self, profile: torch.autograd.profiler.profile) -> None:
        if self._job_is_profiling or self._is_retired or self._is_replaced():
            return
        self._job_is_profiling = True
        if self._with_operators:
            self._is_retired = True
            self.context.diagnostics.add(Reason.PROFILER_TAKEN_OVER, detail="operators and device work end there")
        elif self._session is not None:
            self.context.diagnostics.add(Reason.PROFILER_TAKEN_OVER, detail="device work is missing while it ran")
            if self._device is not None:
                self.context.gpu_gaps.begin()
        elif not profile.use_device and (device := accelerators.likeliest()):
            # A profile of the CPU alone would set Kineto up without devices, for good.
            self._session = KinetoSession(self.context, device, with_operators=False)
            self._session.warm_up()
        self._export(Stop(is_last=True), time.time_ns())
        self._release()
