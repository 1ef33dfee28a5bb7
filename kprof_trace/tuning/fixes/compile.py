"""Compiles the model in place, which keeps the names in its checkpoints."""

from __future__ import annotations

from typing import ClassVar

from kprof_trace.tuning.agent.models import Model
from kprof_trace.tuning.fixes.fix import Fix
from kprof_trace.tuning.protocol import Facts


class Compile(Fix):
    id = "compile"
    title = "Compile the model"
    does_nothing = "the job calls no nn.Module that is not compiled already"
    changes_random_stream = True
    compiles = True
    replaces: ClassVar[tuple[str, ...]] = ("cuda-graphs",)
    mode: ClassVar[str | None] = None

    @classmethod
    def is_promising(cls, job: Facts) -> bool:
        return job.has_model

    def on_model(self, model: Model) -> None:
        import torch

        if not model.is_compiled:
            model.call, model.is_compiled = torch.compile(model.call, mode=self.mode), True
            arguments = f'mode="{self.mode}"' if self.mode else ""
            self.edits.append(model.set_up.adding(f"{model.code_of()}.compile({arguments})"))
