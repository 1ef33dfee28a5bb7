"""Lets torch keep the GPU memory that it has been given."""

from __future__ import annotations

from collections.abc import Callable

from kprof_trace.tuning.agent.source import Call, SetUp
from kprof_trace.tuning.fixes.fix import Fix


class NoEmptyCache(Fix):
    id = "no-empty-cache"
    title = "Stop emptying the allocator's cache"
    does_nothing = "the script's own loop does not call torch.cuda.empty_cache()"
    needs_gpu = True

    def on_torch(self) -> None:
        import torch

        self._is_in_loop = False
        self.patches.wrap(torch.cuda, "empty_cache", self._empty)

    def before_loop(self, set_up: SetUp) -> None:
        self._is_in_loop = True

    def _empty(self, original: Callable[[], None]) -> None:
        import torch

        call = Call.running(torch.cuda.empty_cache) if self._is_in_loop else None
        if call is None:
            original()
        elif call.removed() not in self.edits:
            self.edits.append(call.removed())
