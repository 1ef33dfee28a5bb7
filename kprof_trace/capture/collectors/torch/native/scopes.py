"""Makes torch open the scopes that it opens only for its own profiler, such as those of compiled graphs and kernels."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kprof_trace.capture.collectors.base import Collector
from kprof_trace.capture.collectors.torch.native import build
from kprof_trace.capture.collectors.torch.operators import OperatorCollector
from kprof_trace.capture.context import Stop
from kprof_trace.capture.journal.base import Journal
from kprof_trace.capture.process.patches import Patches

_PROFILER = torch.autograd.profiler


class ScopeCollector(Collector):
    """The scopes cost each compiled kernel's launch some Python, which is too much for a flight recorder."""

    provides = ("scopes of compiled code",)
    _patches: Patches | None = None

    def start(self, journal: Journal) -> None:
        if OperatorCollector in self.context.collectors:  # Kineto has torch open them anyway
            self.open()

    def open(self) -> None:
        self._patches, self._job_is_profiling = Patches(), bool(getattr(_PROFILER, "_is_profiler_enabled", False))
        with self.context.relying_on_torch("the scopes of compiled code"):
            scope = _scope_maker(build.library(), torch._C._profiler._RecordFunctionFast)
            self._patches.set(torch._C._profiler, "_RecordFunctionFast", scope)
            self._patches.wrap(_PROFILER, "_set_is_profiler_enabled", self._on_switch)
            _PROFILER._is_profiler_enabled = True

    def stop(self, why: Stop) -> None:
        if why.is_last:
            self.close()

    def close(self) -> None:
        if self._patches:
            self._patches.undo()
            self._patches, _PROFILER._is_profiler_enabled = None, self._job_is_profiling

    def _on_switch(self, original: Callable[[bool], None], enable: bool) -> None:
        self._job_is_profiling = enable
        original(True)


def _scope_maker(library: ctypes.PyDLL, torchs_own: Callable[..., Any]) -> Callable[..., Any]:
    enter, leave = library.kprof_enter, library.kprof_exit
    enter.restype, leave.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    is_profiling = torch.autograd._profiler_enabled

    class Scope:
        def __init__(
            self, name: str, input_values: Sequence[Any] = (), keyword_values: Mapping[str, Any] | None = None
        ) -> None:
            self._name, self._inputs, self._keywords = name, input_values, keyword_values or {}
            self._theirs = torchs_own(name, input_values, dict(self._keywords))  # which also checks the arguments
            self._calls: list[int | None] = []

        def __enter__(self) -> None:
            if is_profiling():
                self._calls.append(None)
                self._theirs.__enter__()
                return
            keywords = {key: value for key, value in self._keywords.items() if isinstance(value, str | int | float)}
            texts: list[bytes] = []  # keeps the strings alive during the call
            inputs = [*map(_as_input, self._inputs), *(_as_keyword(value, texts) for value in keywords.values())]
            types = b"".join(code for code, _ in inputs)
            numbers = (ctypes.c_int64 * len(inputs))(*(number for _, number in inputs))
            keys = (ctypes.c_char_p * len(inputs))(*[None] * len(self._inputs), *(key.encode() for key in keywords))
            name, is_range = self._name.encode(errors="replace"), keywords.get("scope") == "user_scope"
            self._calls.append(enter(name, is_range, types, numbers, keys) or 0)

        def __exit__(self, *exception: object) -> None:
            if (call := self._calls.pop()) is None:
                self._theirs.__exit__(*exception)
            else:
                leave(call)

    return Scope


def _as_input(value: object) -> tuple[bytes, int]:
    """Return a value's type and number, as `value_of` in recorder.cpp takes them."""
    if isinstance(value, torch.Tensor):
        return b"t", value._cdata
    return (b"i", value) if type(value) is int else (b"?", 0)


def _as_keyword(value: str | float, texts: list[bytes]) -> tuple[bytes, int]:
    if isinstance(value, str):
        texts.append(value.encode(errors="replace"))
        return b"s", ctypes.c_void_p.from_buffer(ctypes.c_char_p(texts[-1])).value or 0
    if isinstance(value, float):
        return b"f", struct.unpack("q", struct.pack("d", value))[0]
    return b"b" if isinstance(value, bool) else b"i", value
