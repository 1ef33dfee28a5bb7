"""Which accelerator a job uses, found without starting any.

Even `torch.cuda.is_available()` makes CUDA unusable in every child that is forked later.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from kprof_trace.capture.collectors.cupti.library import injected_tool
from kprof_trace.capture.process.patches import Patches

_BUILT_IN = {"cuda": "CUDA", "xpu": "XPU", "mtia": "MTIA", "hpu": "HPU"}  # each runtime, and its profiler activity
_DRIVER_FILES = {"cuda": ("/dev/nvidiactl", "/dev/dxg"), "hip": ("/dev/kfd", "/dev/dxg"), "xpu": ("/dev/dri",)}

# torch cannot take a callback back. So each runtime gets one, and that serves whoever is listening.
_hooked: set[str] = set()
listeners: list[Callable[[str], None]] = []


def in_use() -> str | None:
    """Return the runtime that the job has started, if torch can profile it."""
    return next((name for name, runtime in _runtimes().items() if _is_started(runtime) and can_profile(name)), None)


def available() -> list[str]:
    """List the runtimes that have a device. This starts each one's driver."""
    return [name for name, runtime in _runtimes().items() if runtime.is_available()]


def likeliest() -> str | None:
    """Return the runtime that the job has started, or else one that it could. This may start its driver."""
    if any(getattr(runtime, "_is_in_bad_fork", bool)() for runtime in _runtimes().values()):
        return None  # the driver that its parent started is of no use to a forked child
    return in_use() or next(filter(can_profile, available()), None)


def synchronize(name: str) -> bool:
    """Wait for each of a runtime's devices that is in use, and return whether any is. An idle GPU is left alone."""
    runtime = _runtimes()[name]
    if not _is_started(runtime):
        return False
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", None) if name == "cuda" else None
    if has_context is None:
        runtime.synchronize()
        return True
    busy = list(filter(has_context, range(torch.cuda.device_count())))
    for index in busy:
        torch.cuda.synchronize(index)
    return bool(busy)


def can_profile(name: str) -> bool:
    supported = {activity.name for activity in torch.autograd._supported_activities()}
    return _BUILT_IN.get(name, "PrivateUse1") in supported


def may_be_present() -> bool:
    """Whether this torch could find an accelerator here, judged by the drivers' files."""
    has_plug_in = bool(_runtimes().keys() - {"cuda", "xpu", "mtia"})
    files = [file for build, listed in _DRIVER_FILES.items() if getattr(torch.version, build, None) for file in listed]
    return has_plug_in or any(map(os.path.exists, files))


def may_have_other_than_cuda() -> bool:
    return may_be_present() and (not torch.version.cuda or bool(_runtimes().keys() - {"cuda", "xpu", "mtia"}))


def why_no_records() -> str:
    failure = (
        "CUPTI failed, or torch's first profile in this process was of the CPU alone, after which it records no GPU"
    )
    return injected_tool() or failure


def watch_for_start() -> None:
    """Tell the listeners when the job starts a runtime, which is before its first work there."""
    for name, runtime in _runtimes().items():
        if name not in _hooked and hasattr(runtime, "_lazy_call") and not _is_started(runtime):
            _hooked.add(name)
            runtime._lazy_call(_teller(name))


class GraphCaptures:
    """Knows whether a CUDA graph is being captured. Waiting for the device would then make the capture fail."""

    def __init__(self, patches: Patches, exclusive: Callable[[], AbstractContextManager[None]]) -> None:
        """No capture begins while another thread is inside `exclusive`."""
        self._open: set[int] = set()
        self._exclusive = exclusive
        patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._begin)
        patches.wrap(torch.cuda.CUDAGraph, "capture_end", self._end)

    def __bool__(self) -> bool:
        with contextlib.suppress(RuntimeError):  # after a device fault
            # One that began before we did, or in native code, shows only on its own stream.
            return bool(self._open) or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
        return False

    def _begin(self, original: Any, *args: Any, **keywords: Any) -> Any:
        with self._exclusive():
            self._open.add(id(original.__self__))
        try:
            return original(*args, **keywords)
        except BaseException:
            self._open.discard(id(original.__self__))
            raise

    def _end(self, original: Any, *args: Any, **keywords: Any) -> Any:
        try:
            return original(*args, **keywords)
        finally:
            self._open.discard(id(original.__self__))


def _runtimes() -> dict[str, Any]:
    names = [*_BUILT_IN, torch._C._get_privateuse1_backend_name()]
    return {name: vars(torch)[name] for name in names if name in vars(torch)}


def _is_started(runtime: Any) -> bool:
    """A plug-in that cannot report its start counts as started, since the job has imported it."""
    can_tell = hasattr(runtime, "is_initialized") and hasattr(runtime, "_lazy_call")
    return bool(runtime.is_initialized() if can_tell else runtime.is_available())


def _teller(name: str) -> Callable[[], None]:
    def tell() -> None:
        for listener in list(listeners):
            listener(name)

    return tell
