"""Pins a DataLoader's batches, and copies them to the GPU without waiting."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from kprof_trace.capture.process.uncompiled import when_compiled
from kprof_trace.tuning.agent.source import Call
from kprof_trace.tuning.fixes.loaders import LoaderFix


class PinMemory(LoaderFix):
    id = "pin-memory"
    title = "Pin the batches, and copy them without waiting"
    does_nothing = "the copies are not of a DataLoader's batches, or those are pinned already"
    needs_gpu = True

    def changes(self, given: Mapping[str, Any]) -> dict[str, object]:
        return {} if given.get("pin_memory") else {"pin_memory": True}

    def on_torch(self) -> None:
        import torch
        from torch.utils.data._utils import pin_memory

        super().on_torch()
        self._is_changed: dict[object, bool] = {}  # for each place that copies
        self._pinned = weakref.WeakValueDictionary[int, Any]()  # by the loaders
        self.patches.wrap(pin_memory, "pin_memory", self._pin)
        for name in ("to", "cuda"):
            setattr(torch.Tensor, name, self._without_waiting(getattr(torch.Tensor, name)))

    def _pin(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        pinned = original(*arguments, **keywords)
        if hasattr(pinned, "is_pinned"):
            self._pinned[id(pinned)] = pinned
        return pinned

    def _without_waiting(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Only a loader's batches are safe: a script may refill a buffer that it has pinned itself."""

        @when_compiled(original)
        def copy(tensor: Any, /, *arguments: Any, **keywords: Any) -> Any:
            caller = sys._getframe(1)
            place = caller.f_code, caller.f_lasti
            if self._is_changed.get(place):
                return original(tensor, *arguments, **keywords | {"non_blocking": True})
            result = original(tensor, *arguments, **keywords)
            if place not in self._is_changed and result.is_cuda and not tensor.is_cuda:
                is_batch = id(tensor) in self._pinned and "non_blocking" not in keywords and len(arguments) < 3
                call = Call.running_method("to", "cuda") if is_batch else None
                self._is_changed[place] = call is not None
                self.edits += call.with_keywords({"non_blocking": True}, keywords) if call else []
            return result

        return copy
