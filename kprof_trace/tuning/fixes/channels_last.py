"""Stores convolutions' weights with their channels last, so that their inputs and outputs are too."""

from __future__ import annotations

from kprof_trace.tuning.agent.models import Model
from kprof_trace.tuning.fixes.fix import Fix
from kprof_trace.tuning.protocol import Facts


class ChannelsLast(Fix):
    id = "channels-last"
    title = "Put the channels last"
    does_nothing = "the model has no 2D convolutions, or has their channels last already"

    @classmethod
    def is_promising(cls, job: Facts) -> bool:
        return job.has_convolutions

    def on_model(self, model: Model) -> None:
        import torch

        weights = (one for one in model.module.parameters() if one.dim() == 4)
        if model.has_convolutions and not all(one.is_contiguous(memory_format=torch.channels_last) for one in weights):
            model.module.to(memory_format=torch.channels_last)
            code = f"{model.code_of()}.to(memory_format=torch.channels_last)"
            self.edits.append(model.set_up.adding(code, needs="torch"))
