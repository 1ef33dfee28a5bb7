"""Compare a model with its compiled self, and put both on one timeline. Compiling needs a C++ compiler."""

import subprocess
import sys

import torch

import kprof_trace as kp


def block(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    hidden = x @ weight
    return torch.sigmoid(hidden) * hidden + x


x, weight = torch.randn(2048, 128), torch.randn(128, 128)
for name, function in (("eager", block), ("compiled", torch.compile(block))):
    function(x, weight)  # compile and warm up outside the recording
    with kp.record(f"{name}.pftrace") as recording:
        for _ in range(20):
            with kp.annotate("block"):
                function(x, weight)
            recording.step()

command = ["compare", "eager.pftrace", "compiled.pftrace", "-o", "both.pftrace"]
subprocess.run([sys.executable, "-m", "kprof_trace", *command], check=True)
