"""Finds steps in a program that marks none: after each optimizer step, or each run of a named function or range."""

from __future__ import annotations

import dis
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from kprof_trace.capture import markers
from kprof_trace.capture.process.announce import say
from kprof_trace.capture.process.imports import ImportWatcher
from kprof_trace.capture.process.patches import Patches
from kprof_trace.capture.process.uncompiled import nothing, when_compiled
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.reasons import Reason
from kprof_trace.util.text import counted

if TYPE_CHECKING:
    from torch.optim import Optimizer

_RETURNS = {dis.opmap[name] for name in ("RETURN_VALUE", "RETURN_CONST") if name in dis.opmap}


class Stepper:
    """A `session.StepFinder`."""

    def __init__(self, name: str | None) -> None:
        self.name, self.found = name, 0
        self._end_step: Callable[[], None] = nothing
        self._patches, self._imports = Patches(), ImportWatcher()
        self._nesting = threading.local()
        self._optimizer: Callable[[], Any] = lambda: None
        self._matches: dict[tuple[str, str], bool] = {}
        self._open = False
        self._diagnostics = Diagnostics()

    def start(self, end_step: Callable[[], None], diagnostics: Diagnostics) -> None:
        self._end_step, self._diagnostics, self._open = end_step, diagnostics, True
        self._imports.when_imported("torch", self._attach_to_torch)
        if self.name is not None:
            self._patches.wrap(markers, "make_range", self._make_range)
            threading.settrace(self._on_call)
            sys.settrace(self._on_call)

    def close(self) -> None:
        self._open = False
        self._imports.close()
        self._patches.undo()
        if threading.gettrace() == self._on_call:
            threading.settrace(None)

    @when_compiled(nothing)
    def _step(self) -> None:
        self.found += 1
        self._end_step()

    def _attach_to_torch(self) -> None:
        import torch

        if self.name is not None:
            self._patches.wrap(torch.autograd.profiler.record_function, "__exit__", self._leave_torch_range)
        elif "profile_hook_step" in vars(torch.optim.Optimizer):
            # torch's public hook runs inside its own range for the step, where a flush would cut that range.
            self._patches.wrap(torch.optim.Optimizer, "profile_hook_step", self._wrap_optimizer_step)
        else:
            self._diagnostics.add(Reason.TORCH_FEATURE_MISSING, detail="finding the optimizer's steps")

    def _wrap_optimizer_step(self, original: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
        hooked = original(function)

        @when_compiled(hooked)
        @functools.wraps(hooked)
        def step(optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
            depth = getattr(self._nesting, "depth", 0)  # one optimizer may wrap another
            self._nesting.depth = depth + 1
            try:
                result = hooked(optimizer, *arguments, **keywords)
            finally:
                self._nesting.depth = depth
            if not depth:
                self._stepped(optimizer)
            return result

        return step

    def _stepped(self, optimizer: Optimizer) -> None:
        """Of several optimizers, as in a GAN, only the first counts."""
        if self._optimizer() is None:
            self._optimizer = weakref.ref(optimizer)
        if not self._open:
            return
        if self._optimizer() is not optimizer:
            self._warn_once(
                Reason.SEVERAL_OPTIMIZERS,
                lambda: f"{_title(self._optimizer())} ends them, and {_title(optimizer)} does not",
            )
            return
        from torch import cuda

        if cuda.is_initialized() and cuda.is_current_stream_capturing():
            self._warn_once(Reason.STEP_IN_GRAPH, lambda: _title(optimizer))
        self._step()

    def _warn_once(self, reason: Reason, detail: Callable[[], str]) -> None:
        """The user hears at once, since the window that they asked for may never come."""
        if not self._diagnostics.count(reason):
            self._diagnostics.add(reason, detail=detail())
            say(f"{reason.meaning}: {detail()}. {reason.advice}")

    def _leave_torch_range(self, original: Any, *exception: Any) -> Any:
        result = original(*exception)
        if original.__self__.name == self.name:
            self._step()
        return result

    def _make_range(self, original: Callable[..., Any], name: object, args: dict[str, Any]) -> Any:
        made = original(name, args)
        # A function that is decorated with its own name must not end two steps.
        return _SteppingRange(made, self._range_ended) if name == self.name else made

    def _range_ended(self, stepped_before: int) -> None:
        if stepped_before == _SteppingRange.function_steps:
            self._step()

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self._open:
            sys.settrace(None)
            return None
        code = frame.f_code
        key = code.co_filename, code.co_qualname
        if key not in self._matches:
            self._matches[key] = self._is_named(code, frame.f_globals.get("__name__", ""))
        if not self._matches[key] or (frame.f_back and frame.f_back.f_code is code) or self._is_shadowed(frame):
            return None
        frame.f_trace_lines = False
        return self._on_return

    def _is_named(self, code: CodeType, module: str) -> bool:
        stem = os.path.basename(code.co_filename).removesuffix(".py")
        names = (f".{prefix}.{code.co_qualname}" for prefix in (module, stem))
        is_internal = str(module).startswith(("kprof_trace", *(() if "." in str(self.name) else ("torch._",))))
        return not is_internal and any(name.endswith(f".{self.name}".replace(":", ".")) for name in names)

    def _is_shadowed(self, frame: FrameType) -> bool:
        """If the script has a function of that name, it is the one that is meant, and not a library's method."""
        own = vars(sys.modules["__main__"]).get(str(self.name))
        return callable(own) and frame.f_code.co_qualname != getattr(own, "__qualname__", frame.f_code.co_qualname)

    def _on_return(self, frame: FrameType, event: str, argument: Any) -> Any:
        # A coroutine also "returns" each time that it waits.
        if event == "return" and frame.f_code.co_code[frame.f_lasti] in _RETURNS:
            _SteppingRange.function_steps += 1
            self._step()
        return self._on_return


def _title(optimizer: Optimizer) -> str:
    size = sum(tensor.numel() for group in optimizer.param_groups for tensor in group["params"])
    return f"{type(optimizer).__name__} with {counted(size, 'parameter')}"


class _SteppingRange:
    function_steps = 0

    def __init__(self, inner: Any, ended: Callable[[int], None]) -> None:
        self._inner, self._ended, self._before = inner, ended, 0

    def __enter__(self) -> Any:
        self._before = self.function_steps
        return self._inner.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._inner.__exit__(*exception)
        self._ended(self._before)

    def __call__(self, function: Any) -> Any:
        return self._inner(function)
