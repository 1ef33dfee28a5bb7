"""Has Adam, AdamW and SGD update each parameter in one pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kprof_trace.tuning.agent.source import Call
from kprof_trace.tuning.edits import Edit
from kprof_trace.tuning.fixes.fix import Fix, TrainerArguments


class FusedOptimizer(Fix):
    id = "fused-optimizer"
    title = "Fuse the optimizer"
    does_nothing = "the job builds no unfused Adam, AdamW or SGD of torch's"

    def on_torch(self) -> None:
        from torch import optim

        self._trainer = TrainerArguments(self.patches)
        for kind in (optim.Adam, optim.AdamW, optim.SGD):
            self.patches.wrap(kind, "__init__", self._build)

    def _build(self, original: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        kind = type(original.__self__)  # type: ignore[attr-defined]
        if keywords.get("fused") or not kind.__module__.startswith("torch.optim."):
            return original(*arguments, **keywords)
        changes = {"foreach": False} if keywords.get("foreach") else {}
        changes["fused"] = True
        if call := Call.running(kind):
            self.edits += call.with_keywords(changes, keywords)
        else:
            of_trainer = self._trainer.edits({"optim": "adamw_torch_fused"}) if kind.__name__ == "AdamW" else []
            self.edits += of_trainer or [Edit(f"torch.optim.{kind.__name__}(..., fused=True)")]
        return original(*arguments, **keywords | changes)
