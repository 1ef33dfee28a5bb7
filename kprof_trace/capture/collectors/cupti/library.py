"""Finds CUPTI, and turns its activity records on and off. The numbers are those of cupti_activity.h."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kprof_trace import _native
from kprof_trace.capture.process import hidden
from kprof_trace.knowledge import cupti

_NAMES = ("libcupti.so.13", "libcupti.so.12")
_KNOWN_VERSIONS = (range(18, 29), range(130000, 130600))  # of its API, in CUDA 12.0 to 12.9 and 13.0 to 13.5
_DRIVER, _RUNTIME, _KERNEL = 4, 5, 10  # kinds of activity
_OTHER_KINDS = (1, 2, 17, 22, 36, 38)  # copies, memsets, overheads, copies between GPUs, events and waits
_DOMAINS = {_DRIVER: (1, "cuptiActivityEnableDriverApi"), _RUNTIME: (2, "cuptiActivityEnableRuntimeApi")}
_MOST_CALLS = 1500  # in one domain
_USUAL_THREAD_IDS, _SYSTEM_THREAD_IDS = 0, 1
_HAS_SUBSCRIBER = 39
_INJECTIONS = ("NSYS_PROFILING_SESSION_ID", "CUDA_INJECTION64_PATH", "NV_COMPUTE_PROFILER_PERFWORKS_DIR")


class CuptiError(Exception):
    """Says why CUPTI cannot be used."""


class CuptiTakenError(CuptiError):
    """Another tool uses it."""


def injected_tool() -> str | None:
    """CUPTI serves one tool at a time. Those that inject themselves into a process say so in its environment."""
    variable = next(filter(os.environ.get, _INJECTIONS), None)
    return variable and f"another tool, such as nsys or ncu, holds CUPTI ({variable} is set)"


def has_cuda_torch() -> bool:
    return bool(getattr(sys.modules.get("torch.version"), "cuda", None))


class Cupti:
    """The process's one CUPTI. It records for as long as it has any user."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library, self._users, self._lock = library, set[object](), threading.RLock()
        self._calls: dict[int, list[int]] = {}  # that are turned on, by their kind
        self._was_free = False
        self._call("cuptiGetVersion", ctypes.byref(version := ctypes.c_uint32()))
        self.version = version.value
        if not any(self.version in known for known in _KNOWN_VERSIONS):
            raise CuptiError(f"the records of CUPTI's version {self.version} are not known; it needs CUDA 12.0 to 13.5")

    def acquire(self, user: object) -> None:
        with self._lock:
            if not self._users:
                self._turn_on()
            self._users.add(user)

    def release(self, user: object) -> bool:
        """Return whether another tool had taken CUPTI meanwhile. Its settings are then left alone."""
        with self._lock:
            is_last = self._users == {user}
            self._users.discard(user)
            is_taken = is_last and self._was_free and not self._is_free()
            if is_last:
                self._turn_off(is_taken)
            return is_taken

    def flush(self, *, is_forced: bool) -> None:
        with self._lock:
            _native.flush_cupti(is_forced)

    def _turn_on(self) -> None:
        if tool := injected_tool():
            raise CuptiTakenError(tool)
        # Kineto stays subscribed after its first profile, though it then records nothing.
        self._was_free = self._is_free()
        if not self._was_free and not has_cuda_torch():
            raise CuptiTakenError("another tool holds CUPTI")
        names = self._wanted_calls()
        functions = ("cuptiActivityFlushAll", "cuptiActivityGetNextRecord", "cuptiActivityGetNumDroppedRecords")
        flush, next_record, dropped = (
            ctypes.cast(self._library[name], ctypes.c_void_p).value or 0 for name in functions
        )
        with hidden.signals_blocked():  # CUPTI starts a thread too
            _native.start_cupti(
                flush, next_record, dropped, {kind << 32 | id: name for (kind, id), name in names.items()}
            )
            try:
                self._enable(list(names))
            except CuptiError:
                self._turn_off(is_taken=False)
                raise

    def _enable(self, calls: list[tuple[int, int]]) -> None:
        self._call("cuptiActivityRegisterTimestampCallback", ctypes.c_void_p(_native.CUPTI_RAW_CLOCK))
        self._call("cuptiSetThreadIdType", _SYSTEM_THREAD_IDS)
        self._call("cuptiActivityRegisterCallbacks", *map(ctypes.c_void_p, _native.CUPTI_BUFFER_CALLBACKS))
        self._try("cuptiActivityEnableCudaEventDeviceTimestamps", 0)  # timing each event would slow the GPU
        self._call("cuptiActivityEnable", _KERNEL)
        for kind in _OTHER_KINDS:
            self._try("cuptiActivityEnable", kind)
        for kind, (_, switch) in _DOMAINS.items():
            if hasattr(self._library, switch):
                self._calls[kind] = [id for own, id in calls if own == kind and self._try(switch, id, 1)]
            else:  # before CUDA 12.5 it is all calls or none, and the core drops the others
                self._call("cuptiActivityEnable", kind)

    def _turn_off(self, is_taken: bool) -> None:
        calls, self._calls = self._calls, {}
        if not is_taken:
            for kind, ids in calls.items():
                for id in ids:
                    self._try(_DOMAINS[kind][1], id, 0)
            for kind in (_KERNEL, *_OTHER_KINDS, *_DOMAINS):
                self._try("cuptiActivityDisable", kind)
            _native.flush_cupti(True)  # so that the next client is handed no buffer of ours
            self._try("cuptiSetThreadIdType", _USUAL_THREAD_IDS)
            self._try("cuptiActivityRegisterTimestampCallback", ctypes.c_void_p(_native.CUPTI_DEFAULT_CLOCK))
        _native.stop_cupti()

    def _is_free(self) -> bool:
        """Every tool is meant to subscribe. We do not stay subscribed, since that would make a later one fail."""
        subscriber, never_called = ctypes.c_void_p(), ctypes.c_void_p(_native.CUPTI_RAW_CLOCK)
        status = self._library.cuptiSubscribe(ctypes.byref(subscriber), never_called, None)
        if not status:
            self._library.cuptiUnsubscribe(subscriber)
        return bool(status != _HAS_SUBSCRIBER)

    def _wanted_calls(self) -> dict[tuple[int, int], str]:
        """Under torch, waits go through the runtime, and those of the driver would be our own."""
        has_torch = has_cuda_torch()
        return {
            (kind, id): name
            for (kind, id), name in self._used_calls.items()
            if not (kind == _DRIVER and has_torch and cupti.is_about_waits(name))
        }

    @functools.cached_property
    def _used_calls(self) -> dict[tuple[int, int], str]:
        found, name = {}, ctypes.c_char_p()
        for kind, (domain, _) in _DOMAINS.items():
            for id in range(1, _MOST_CALLS):
                if not self._library.cuptiGetCallbackName(domain, id, ctypes.byref(name)) and name.value:
                    found[kind, id] = re.sub(r"_v\d+", "", name.value.decode())
        return {key: name for key, name in found.items() if cupti.is_used(name)}

    def _call(self, name: str, *arguments: Any) -> None:
        if status := self._library[name](*arguments):
            self._library.cuptiGetResultString(status, ctypes.byref(text := ctypes.c_char_p()))
            raise CuptiError(f"{name} gave {(text.value or b'').decode() or status}")

    def _try(self, name: str, *arguments: Any) -> bool:
        return hasattr(self._library, name) and not getattr(self._library, name)(*arguments)


@functools.cache
def load() -> Cupti:
    """Use the CUPTI that the job has loaded. A job without torch may have none, and gets one that is installed."""
    for name in _NAMES:
        with contextlib.suppress(OSError):
            return Cupti(ctypes.CDLL(name, os.RTLD_NOLOAD))
    if has_cuda_torch():
        raise CuptiError("this torch has not loaded CUPTI as a library")
    for path in _installed():
        with contextlib.suppress(OSError):
            return Cupti(ctypes.CDLL(path))
    raise CuptiError("CUPTI is not installed: pip install nvidia-cuda-cupti, or nvidia-cuda-cupti-cu12 for CUDA 12")


def _installed() -> Iterator[str]:
    """Those of pip come first, since a torch that is imported later would want its own."""
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
    for name in _NAMES:
        yield from (str(path) for folder in sys.path for path in Path(folder).glob(f"nvidia/*/lib/{name}"))
    for name in _NAMES:
        yield from (name, str(toolkit / "lib64" / name), str(toolkit / "extras" / "CUPTI" / "lib64" / name))


os.register_at_fork(after_in_child=load.cache_clear)
