"""Tells a listener of each dispatched operator, with its tensors, while the job waits. `watch.h` is the other half."""

from __future__ import annotations

import ctypes
import json
import threading
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from kprof_trace._native import WatchAnswer, WatchEvent, raw_clock_ns
from kprof_trace.capture.collectors.torch.native import build
from kprof_trace.capture.collectors.torch.native.values import signature_of
from kprof_trace.capture.context import Context
from kprof_trace.capture.process import handlers
from kprof_trace.knowledge.operators import is_compiled_graph, is_generated
from kprof_trace.model.reasons import Reason


class NotPlain:
    """Stands for a tensor whose data cannot simply be read: a sparse, nested, batched or meta one, or a subclass."""


@dataclass
class Call:
    id: int
    number: int
    name: str
    overload: str
    inputs: list[Any]
    is_compiled: bool  # it is a generated kernel, or a compiled graph calls it
    is_autocast: bool
    started: int = 0


class Listener(Protocol):
    def before(self, call: Call) -> None: ...

    def after(self, call: Call, outputs: list[Any] | None, duration_ns: int) -> None:
        """`outputs` is None if the operator raised."""


class Watch:
    def __init__(self, context: Context, listener: Listener) -> None:
        self._context, self._listener = context, listener
        self._open: dict[int, Call] = {}
        self._graphs: dict[int, int] = {}  # the thread of each compiled graph that is running
        self._count, self._lock = 0, threading.RLock()
        self._callback = self._on_operator
        # Between two compiled graphs, Dynamo would take any frame for one to compile.
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(Watch._on_operator.__code__, skip)
        build.library().kprof_watch(ctypes.py_object(self._callback))

    def close(self) -> None:
        build.library().kprof_watch(None)

    def _on_operator(self, event: int, id: int, since: int, is_autocast: int, text: bytes) -> int:
        try:
            with torch._C.DisableTorchFunction(), self._context.own_children():
                name, overload, values = json.loads(text.decode(errors="replace"))
                if event == WatchEvent.BEGIN:
                    return self._begin(Call(id, -1, name, overload, values, False, bool(is_autocast)))
                self._graphs.pop(id, None)
                if call := self._open.pop(id, None):
                    since = max(since, _wait_for_devices(call.inputs))
                    with self._lock:
                        self._listener.after(
                            call, _loaded(values) if event == WatchEvent.END else None, since - call.started
                        )
        except Exception as error:
            handlers.reraise_if_the_jobs(error)
            self._context.diagnostics.add(Reason.SOURCE_FAILED, detail=f"watching operators: {error!r}")
        finally:
            self._context.pauses.add(since, now := raw_clock_ns())
            if id in self._open:
                self._open[id].started = now
        return WatchAnswer.IGNORE

    def _begin(self, call: Call) -> WatchAnswer:
        if torch._guards.CompileContext.try_get():
            return WatchAnswer.IGNORE
        if is_compiled_graph(call.name):
            self._graphs[call.id] = threading.get_ident()
            return WatchAnswer.FOLLOW
        call.inputs = _loaded(call.inputs)
        device = next((tensor.device.type for tensor in tensors_in(call.inputs) if not tensor.is_cpu), "cpu")
        if not is_generated(call.name) and not signature_of(call.name, call.overload, device):
            return WatchAnswer.IGNORE
        call.is_compiled = is_generated(call.name) or threading.get_ident() in self._graphs.values()
        with self._lock:
            call.number, self._count = self._count, self._count + 1
            if self._context.options.only in (None, call.number):
                self._open[call.id] = call
                _wait_for_devices(call.inputs)
                self._listener.before(call)
        return WatchAnswer.FOLLOW_ALONE


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _loaded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_loaded, value))
    if not isinstance(value, dict):
        return value
    if not value["handle"]:
        return NotPlain()
    tensor = torch.Tensor(cdata=value["handle"])  # type: ignore[call-overload]
    return tensor.item() if value.get("is_number") else tensor


def _wait_for_devices(values: list[Any]) -> int:
    """Return when the devices of these tensors were done, or 0 if all are on the CPU."""
    devices = {tensor.device for tensor in tensors_in(values) if not tensor.is_cpu}
    if not devices or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return 0
    for device in devices:
        torch.accelerator.current_stream(device).synchronize()
    return raw_clock_ns()
