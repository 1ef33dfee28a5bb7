"""One run of torch's profiler, from warm-up to the JSON file that it exports."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from kprof_trace.capture.session.source import Context
from kprof_trace.capture.torch import accelerators
from kprof_trace.model.reasons import Reason

# Kineto stops collecting GPU records at 128 MB, with only a log line. torch pastes this text into
# Kineto's configuration, where the second line is a setting of its own. Older builds count the
# bytes in 32 bits, so 2047 MB is the most that is safe.
_KINETO_SETTINGS = "kprof_trace\nACTIVITIES_MAX_GPU_BUFFER_SIZE_MB=2047"
_ROCM_SETTINGS = "\nROCTRACER_MAX_EVENTS=10000000"  # ROCm counts events instead
_LOG_WARNINGS, _LOG_NOTHING = "2", "6"
_SETTLE_SECONDS = 0.02


class KinetoSession:
    def __init__(self, context: Context, device: str | None, devices_only: bool) -> None:
        self._context = context
        self._thread = threading.get_ident()
        self.started, self.stopped_at = False, 0
        options = context.options
        self.device = device
        # torch.profiler.profile would import Inductor, which takes seconds.
        self.profile: Any = torch.autograd.profiler.profile(
            use_kineto=True,
            use_cpu=not devices_only,
            use_device=self.device,
            record_shapes=options.shapes or options.ops,
            with_stack=options.stacks,
            profile_memory=options.memory,
            experimental_config=self._experimental_config(),
        )

    def warm_up(self) -> None:
        # Kineto reads this once. It reports a failure of CUPTI, and a full buffer, as warnings, which torch would hide.
        with _default_environment("KINETO_LOG_LEVEL", _LOG_WARNINGS if accelerators.may_be_present() else _LOG_NOTHING):
            self.profile._prepare_trace()

    def start(self) -> None:
        self._thread = threading.get_ident()
        self.profile._start_trace()
        self.started = True

    def can_stop_here(self, *, job_is_dying: bool = False) -> bool:
        """The profiler's state belongs to a thread.

        Autograd puts it back after a backward pass, if the job lives so long.
        """
        in_backward = getattr(torch._C, "_current_graph_task_id", lambda: -1)() != -1
        on_own_thread = self._thread == threading.get_ident() and (job_is_dying or not in_backward)
        return not self.started or self._context.options.threads or on_own_thread

    def stop(self, synchronize: bool = True) -> None:
        if not self.started:
            self.start()  # the only way to undo a warm-up
        if synchronize:
            self._synchronize()
        if self._context.options.threads:
            self._let_other_threads_finish()
        self.profile.use_device = None  # or torch would synchronise, and so make a context on, an idle GPU
        self.started, self.stopped_at = False, time.time_ns()
        self.profile.__exit__(None, None, None)

    def export(self, path: Path) -> None:
        self.profile.export_chrome_trace(str(path))

    def _experimental_config(self) -> Any:
        options = self._context.options
        make = getattr(torch._C._profiler, "_ExperimentalConfig", None)
        if make is None:
            self._context.ledger.add(Reason.TORCH_FEATURE_MISSING, detail="_ExperimentalConfig")
            return None
        wanted: dict[str, object] = {
            "custom_profiler_config": _KINETO_SETTINGS + (_ROCM_SETTINGS if torch.version.hip else "")
        }
        if self.device == "cuda":
            wanted["enable_cuda_sync_events"] = True
        if options.threads:
            wanted["profile_all_threads"] = True
        settings = {name: value for name, value in wanted.items() if _accepts(make, name, value)}
        for name in wanted.keys() - settings.keys():
            self._context.ledger.add(Reason.TORCH_FEATURE_MISSING, detail=name)
        # This skips building Python objects for events. It only saves time, and torch 2.11 lacks it.
        if not options.stacks and _accepts(make, "trace_only", True):
            settings["trace_only"] = True
        return make(**settings)

    def _synchronize(self) -> None:
        """Wait for the devices, because work that is still running has no record."""
        runtime = getattr(torch, self.device, None) if self.device else None
        if runtime is None or not getattr(runtime, "is_initialized", runtime.is_available)():
            return
        in_use = getattr(torch._C, "_cuda_hasPrimaryContext", None) if self.device == "cuda" else None
        try:
            if in_use is None:
                runtime.synchronize()
            for index in filter(in_use, range(runtime.device_count())) if in_use else ():
                runtime.synchronize(index)
        except RuntimeError as error:  # after a device fault, the events before it matter most
            self._context.ledger.add(Reason.SOURCE_FAILED, detail=f"waiting for the device: {error}")

    def _let_other_threads_finish(self) -> None:
        """torch corrupts its heap if another thread records an operator while it stops."""
        toggle = getattr(torch._C._autograd, "_toggle_collection_dynamic", None)
        if toggle is None:
            self._context.ledger.add(Reason.TORCH_FEATURE_MISSING, detail="_toggle_collection_dynamic")
            return
        toggle(False, {torch.profiler.ProfilerActivity.CPU})
        time.sleep(_SETTLE_SECONDS)


def _accepts(make: Any, name: str, value: object) -> bool:
    try:
        make(**{name: value})
    except TypeError:
        return False
    return True


@contextlib.contextmanager
def _default_environment(name: str, value: str) -> Iterator[None]:
    if name in os.environ:
        yield
        return
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
