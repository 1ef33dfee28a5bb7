"""Runs the model's products and convolutions in bfloat16."""

from __future__ import annotations

from kprof_trace.tuning.agent.models import Model
from kprof_trace.tuning.fixes.fix import Fix
from kprof_trace.tuning.protocol import Facts


class Autocast(Fix):
    id = "autocast"
    title = "Compute in bfloat16"
    does_nothing = "the model is not in float32, or its GPU has no bfloat16; float16 needs a GradScaler, by hand"
    lowers_precision = True
    changes_random_stream = True

    @classmethod
    def is_promising(cls, job: Facts) -> bool:
        return job.has_model and not job.has_16_bits

    def on_model(self, model: Model) -> None:
        import torch

        weight = next(model.module.parameters())
        device, name = weight.device.type, model.code_of()
        is_supported = device != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
        if weight.dtype is torch.float32 and is_supported and not torch.is_autocast_enabled(device):
            model.module.forward = torch.autocast(device, torch.bfloat16)(model.module.forward)
            code = f'{name}.forward = torch.autocast("{device}", torch.bfloat16)({name}.forward)'
            self.edits.append(model.set_up.adding(code, needs="torch"))
