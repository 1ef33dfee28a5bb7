"""Has cuDNN time its algorithms for each shape, and keep the fastest."""

from __future__ import annotations

from kprof_trace.tuning.agent.source import SetUp
from kprof_trace.tuning.fixes.fix import Fix
from kprof_trace.tuning.protocol import Facts


class CudnnBenchmark(Fix):
    id = "cudnn-benchmark"
    title = "Let cuDNN choose its algorithms by timing them"
    does_nothing = "it is on already, or the script asks for deterministic results"
    needs_gpu = True

    @classmethod
    def is_promising(cls, job: Facts) -> bool:
        return job.has_convolutions

    def before_loop(self, set_up: SetUp) -> None:
        import torch
        from torch.backends import cudnn

        if not (cudnn.benchmark or cudnn.deterministic or torch.are_deterministic_algorithms_enabled()):
            cudnn.benchmark = True
            self.edits.append(set_up.adding("torch.backends.cudnn.benchmark = True", needs="torch"))
