"""Outside the window, runs those collectors for the length of a capture that its nodes' call sites come from."""

from __future__ import annotations

import contextlib

import torch

from kprof_trace._native import Slot
from kprof_trace.capture.collectors.lines import LineCollector
from kprof_trace.capture.collectors.torch.modules import ModuleCollector
from kprof_trace.capture.collectors.torch.native.scopes import ScopeCollector
from kprof_trace.capture.context import Context


class StandIns:
    """Each starts only if the recording's own is not running, which then serves the capture too."""

    def __init__(self, context: Context) -> None:
        self._context, self._running = context, contextlib.ExitStack()
        self._modules = ModuleCollector(context)  # it keeps the modules' names from one capture to the next

    def start(self) -> None:
        context = self._context
        if not torch.autograd.profiler._is_profiler_enabled:
            self._running.callback((scopes := ScopeCollector(context)).close)
            scopes.open()
        if context.options.modules and not ModuleCollector.is_attached():
            self._running.callback(self._modules.detach)
            self._modules.attach()
        if context.options.stacks:
            self._running.callback((lines := LineCollector(context)).close)
            lines.warm_up()
            lines.follow(Slot.CAPTURE)

    def stop(self) -> None:
        self._running.close()
