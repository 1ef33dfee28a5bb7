"""Decides what ends a trial's steps: what ends those of `kprof run`, or else each call of the largest model."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from kprof_trace.capture import active
from kprof_trace.capture.launch.stepping import Stepper
from kprof_trace.capture.process.patches import Patches
from kprof_trace.model.notes import Diagnostics
from kprof_trace.tuning.agent.models import Model
from kprof_trace.tuning.protocol import StepEnd

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Steps:
    def __init__(self, name: str | None, end_step: Callable[[], None]) -> None:
        self.end = StepEnd.NAME if name else StepEnd.MODEL
        self.has_optimizer = False
        self._end_step, self._largest, self._has_stepped = end_step, 0, False
        active.on_step = self._on_marker
        if name:
            _UntracedStepper(name).start(end_step, Diagnostics())
        else:
            Stepper(None).start(self._on_optimizer_step, Diagnostics())

    def watch_torch(self) -> None:
        from torch.optim import Optimizer

        def build(original: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
            self.has_optimizer = True
            self.end = StepEnd.OPTIMIZER if self.end is StepEnd.MODEL else self.end
            original(*arguments, **keywords)

        Patches().wrap(Optimizer, "__init__", build)

    def on_return(self, model: Model) -> None:
        self._largest = max(self._largest, model.size)
        if self.end is StepEnd.MODEL and model.size == self._largest:
            self._step()

    def _on_optimizer_step(self) -> None:
        if self.end is StepEnd.OPTIMIZER:
            self._step()

    def _on_marker(self) -> None:
        """The first marker takes over. Something else may have ended that same step already."""
        if self.end is StepEnd.MARKER or (self.end is not StepEnd.NAME and not self._has_stepped):
            self.end = StepEnd.MARKER
            self._step()
        elif self.end is not StepEnd.NAME:
            self.end = StepEnd.MARKER

    def _step(self) -> None:
        self._has_stepped = True
        self._end_step()


class _UntracedStepper(Stepper):
    """Python's trace hook slows every call. It finds the named function, and a wrapper around that then takes over."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._is_wrapped = self._is_in_wrapper = False

    def _step(self) -> None:
        if not self._is_wrapped:  # so the name is a range's
            sys.settrace(None)
        super()._step()

    def _on_return(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._is_in_wrapper:
            return None
        if not self._is_wrapped:
            self._is_wrapped = True
            self._wrap(frame)
        return super()._on_return(frame, event, argument)

    def _wrap(self, frame: FrameType) -> None:
        """If the job holds the function by another name, the wrapper is never called, and the hook stays."""
        *path, name = frame.f_code.co_qualname.split(".")
        owner: Any = sys.modules.get(frame.f_globals.get("__name__", ""))
        owner = functools.reduce(lambda outer, inner: getattr(outer, inner, None), path, owner)
        is_plain = not frame.f_code.co_flags & _SUSPENDS
        if is_plain and name in getattr(owner, "__dict__", ()):
            self._patches.wrap(owner, name, self._call)

    def _call(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        sys.settrace(None)
        was_inside, self._is_in_wrapper = self._is_in_wrapper, True
        try:
            result = original(*arguments, **keywords)
        finally:
            self._is_in_wrapper = was_inside
        if not was_inside:
            self._step()
        return result
