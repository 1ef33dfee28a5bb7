"""One run of torch's profiler, from warm-up to the JSON file that it exports."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kprof_trace.capture.collectors.torch import accelerators, kineto_library
from kprof_trace.capture.collectors.torch.memory.collector import AllocationCollector
from kprof_trace.capture.context import Context
from kprof_trace.capture.process import hidden
from kprof_trace.model.reasons import Reason

# Kineto stops collecting GPU records at 128 MB, with only a log line. torch pastes this text into
# Kineto's configuration, where the second line is a setting of its own. Older builds count the
# bytes in 32 bits, so 2047 MB is the most that is safe.
_KINETO_SETTINGS = "kprof_trace\nACTIVITIES_MAX_GPU_BUFFER_SIZE_MB=2047"
_ROCM_SETTINGS = "\nROCTRACER_MAX_EVENTS=10000000"  # ROCm counts events instead

# torch's profiler belongs to the thread that starts it, and sees only that thread's operators. Device records and
# Python frames come from every thread. So a session without operators runs here, where any thread can start and stop
# it, and the job never meets it. The thread is never ended: Kineto would give its name to the next with its pthread id.
own_thread = hidden.Worker()


def is_any_profiler_running() -> bool:
    """Ask both ways: torch's function misses a profiler of another thread, and its flag misses NVTX and ITT."""
    return bool(getattr(torch.autograd.profiler, "_is_profiler_enabled", False) or torch.autograd._profiler_enabled())


class KinetoSession:
    def __init__(self, context: Context, device: str | None, *, with_operators: bool, shapes: bool = False) -> None:
        self._context = context
        self._thread = threading.get_ident()
        self.device, self.with_operators, self.shapes = device, with_operators, with_operators and shapes
        self.started, self.stopped_at = False, 0
        options = context.options
        # torch.profiler.profile would import Inductor, which takes seconds.
        self.profile = torch.autograd.profiler.profile(
            use_kineto=True,
            use_cpu=with_operators or options.stacks,
            use_device=self.device,
            record_shapes=self.shapes,
            with_stack=options.stacks,
            profile_memory=with_operators and options.memory and AllocationCollector not in context.collectors,
            experimental_config=self._experimental_config(),
        )

    def warm_up(self) -> None:
        self._run(lambda: kineto_library.prepare(self.profile._prepare_trace, self._context.diagnostics))

    def start(self) -> None:
        self._thread = threading.get_ident()
        self._run(self.profile._start_trace)
        self.started = True

    def can_stop_here(self, *, job_is_dying: bool = False) -> bool:
        """Inside a backward pass only a dying job can stop, since autograd restores the profiler afterwards."""
        if not self.started or not self.with_operators:
            return True
        in_backward = getattr(torch._C, "_current_graph_task_id", lambda: -1)() != -1
        return self._thread == threading.get_ident() and (job_is_dying or not in_backward)

    def synchronize(self) -> bool:
        """Wait for the devices, because work that is still running has no record. Returns whether any is in use."""
        try:
            return self.device is not None and accelerators.synchronize(self.device)
        except RuntimeError as error:  # after a device fault, the events before it matter most
            self._context.diagnostics.add(Reason.DEVICE_FAILED, detail=str(error).partition("\n")[0])
            return False

    def stop(self) -> None:
        if not self.started:
            self.start()  # the only way to undo a warm-up
        self.profile.use_device = None  # or torch would synchronise, and so make a context on, an idle GPU
        self.started, self.stopped_at = False, time.time_ns()
        try:
            self._run(lambda: self.profile.__exit__(None, None, None))
        finally:
            for warning in kineto_library.take_warnings():
                # With no device, Kineto warns only that it found none.
                self._context.diagnostics.add(Reason.PROFILER_WARNING, self.device is not None, detail=warning)

    def export(self, path: Path) -> None:
        self.profile.export_chrome_trace(str(path))

    def _run(self, action: Callable[[], object]) -> None:
        if self.with_operators:
            action()
        else:
            own_thread.run(action)

    def _experimental_config(self) -> Any:
        make = getattr(torch._C._profiler, "_ExperimentalConfig", None)
        if make is None:
            self._context.diagnostics.add(Reason.TORCH_FEATURE_MISSING, detail="_ExperimentalConfig")
            return None
        wanted: dict[str, object] = {
            "custom_profiler_config": _KINETO_SETTINGS + (_ROCM_SETTINGS if torch.version.hip else "")
        }
        if self.device == "cuda":
            wanted["enable_cuda_sync_events"] = True
        settings = {name: value for name, value in wanted.items() if _accepts(make, name, value)}
        for name in wanted.keys() - settings.keys():
            self._context.diagnostics.add(Reason.TORCH_FEATURE_MISSING, detail=name)
        # This skips building Python objects for events. It only saves time, and torch 2.11 lacks it.
        if not self._context.options.stacks and _accepts(make, "trace_only", True):
            settings["trace_only"] = True
        return make(**settings)


def _accepts(make: Any, name: str, value: object) -> bool:
    try:
        make(**{name: value})
    except TypeError:
        return False
    return True
