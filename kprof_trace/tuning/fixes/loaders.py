"""What the fixes of DataLoaders share."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from kprof_trace.tuning.agent.source import Call
from kprof_trace.tuning.edits import Edit
from kprof_trace.tuning.fixes.fix import Fix, TrainerArguments


class LoaderFix(Fix):
    def changes(self, given: Mapping[str, Any]) -> dict[str, object]:
        """Return the arguments to change, for a DataLoader that is given these."""
        raise NotImplementedError

    def on_torch(self) -> None:
        from torch.utils.data import DataLoader

        self._trainer = TrainerArguments(self.patches)
        self._names = list(inspect.signature(DataLoader).parameters)
        self.patches.wrap(DataLoader, "__init__", self._build)

    def _build(self, original: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        given = dict(zip(self._names, arguments, strict=False)) | keywords
        changes, call = self.changes(given), Call.running(type(original.__self__))  # type: ignore[attr-defined]
        if call and changes.keys().isdisjoint(self._names[: len(arguments)]):
            self.edits += call.with_keywords(changes, keywords)
        elif changes:
            written = ", ".join(f"{name}={value!r}" for name, value in changes.items())
            of_trainer = self._trainer.edits({f"dataloader_{name}": value for name, value in changes.items()})
            self.edits += of_trainer or [Edit(f"DataLoader(..., {written})")]
        changed = given | changes
        by_position = [changed.pop(name) for name in self._names[: len(arguments)]]
        original(*by_position, **changed)
