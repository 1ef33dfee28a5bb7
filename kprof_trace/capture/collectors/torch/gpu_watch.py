"""Tells our collector of GPU work what it must know of torch: the start of CUDA, captures, and the job's profilers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from kprof_trace.capture.collectors.torch import accelerators
from kprof_trace.capture.collectors.torch.kineto_session import KinetoSession, is_any_profiler_running
from kprof_trace.capture.context import Context
from kprof_trace.capture.process.patches import Patches


class GpuWatch:
    def __init__(
        self,
        context: Context,
        on_start: Callable[[], None],
        before_profiler: Callable[[], bool],
        after_profiler: Callable[[], None],
    ) -> None:
        """`before_profiler` returns whether we were using CUPTI until then."""
        self._context, self._is_mending = context, False
        self._on_start, self._before_profiler, self._after_profiler = on_start, before_profiler, after_profiler
        self.was_profiling = is_any_profiler_running()
        self._patches, profile = Patches(), torch.autograd.profiler.profile
        for method in ("_prepare_trace", "_start_trace"):
            self._patches.wrap(profile, method, self._begin)
        self._patches.wrap(profile, "__exit__", self._end)
        self.is_capturing = accelerators.GraphCaptures(self._patches, lambda: context.exclusive())
        accelerators.watch_for_start()
        accelerators.listeners.append(self._on_device_start)

    def close(self) -> None:
        self._patches.undo()
        with contextlib.suppress(ValueError):
            accelerators.listeners.remove(self._on_device_start)

    def _on_device_start(self, device: str) -> None:
        if device == "cuda" and torch.version.cuda:
            self._on_start()

    def _begin(self, original: Any, *args: Any, **keywords: Any) -> Any:
        if not self._is_mending and self._before_profiler() and original.__name__ == "_start_trace":
            with self._context.relying_on_torch("giving the job's profiler its warm-up back"):
                self._warm_up_again(original.__self__)
        return original(*args, **keywords)

    def _warm_up_again(self, profile: torch.autograd.profiler.profile) -> None:
        """This profiler warmed up before the recording began, and we have undone that. Only a stop cancels the rest."""
        self._is_mending = True
        try:
            session = KinetoSession(self._context, "cuda", with_operators=False)
            with contextlib.suppress(RuntimeError):
                session.warm_up()
            session.stop()
            profile._prepare_trace()
        finally:
            self._is_mending = False

    def _end(self, original: Any, *exception: Any) -> Any:
        result = original(*exception)
        if original.__self__.enabled and not self._is_mending:
            self._after_profiler()
        return result
