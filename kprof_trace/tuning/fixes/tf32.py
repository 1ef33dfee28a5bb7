"""Lets float32 matrix products use the tensor cores, with a mantissa of ten bits."""

from __future__ import annotations

from kprof_trace.tuning.agent.source import SetUp
from kprof_trace.tuning.fixes.fix import Fix
from kprof_trace.tuning.protocol import Facts


class Tf32(Fix):
    id = "tf32"
    title = "Allow TF32 for float32 matrix products"
    does_nothing = "it is allowed already"
    needs_gpu = True
    lowers_precision = True

    @classmethod
    def is_promising(cls, job: Facts) -> bool:
        return not job.has_16_bits

    def before_loop(self, set_up: SetUp) -> None:
        import torch

        if torch.backends.cuda.matmul.fp32_precision != "tf32":
            torch.set_float32_matmul_precision("high")
            self.edits.append(set_up.adding('torch.set_float32_matmul_precision("high")', needs="torch"))
