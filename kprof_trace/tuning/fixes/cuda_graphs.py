"""Compiles the model, and replays its kernels as CUDA graphs."""

from __future__ import annotations

from kprof_trace.tuning.fixes.compile import Compile
from kprof_trace.tuning.protocol import Facts


class CudaGraphs(Compile):
    id = "cuda-graphs"
    title = "Compile the model into CUDA graphs"
    needs_gpu = True
    replaces = ("compile",)
    mode = "reduce-overhead"

    @classmethod
    def is_promising(cls, job: Facts) -> bool:
        return False
