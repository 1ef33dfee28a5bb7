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

        if model.is_compiled or isinstance(model.module, torch.jit.ScriptModule):
            return
        model.is_compiled, name, options = True, model.code_of(), [f'mode="{self.mode}"'] * bool(self.mode)
        # On one of torch's own layers or containers, Module.compile finds no code that Dynamo would compile.
        if type(model.module).forward.__module__.startswith("torch.nn.modules."):
            model.module.forward = torch.compile(model.module.forward, mode=self.mode)
            code = f"{name}.forward = torch.compile({', '.join([f'{name}.forward', *options])})"
            self.edits.append(model.set_up.adding(code, needs="torch"))
        else:
            model.call = torch.compile(model.call, mode=self.mode)
            self.edits.append(model.set_up.adding(f"{name}.compile({', '.join(options)})"))
