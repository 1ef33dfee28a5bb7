"""Record a fused kernel of Inductor's and one of tinygrad's: their arguments, their speed alone, and their code."""

import os
import subprocess
import sys

os.environ.setdefault("DEV", "CPU")
os.environ.setdefault("HCQ2", "1")  # makes tinygrad's CPU backend time its kernels

import tinygrad
import torch

import kprof_trace as kp

x, bias = torch.randn(512, 1024), torch.randn(1024)
tiny_x, tiny_bias = (tinygrad.Tensor(tensor.numpy()).realize() for tensor in (x, bias))
compiled = torch.compile(lambda x, bias: (x + bias).relu().sum(-1))

with kp.record("kernels.pftrace", ops=True, isolate="fused|^r_", kernel_code=True):
    for _ in range(3):
        compiled(x, bias)
        (tiny_x + tiny_bias).relu().sum(-1).numpy()

for command, *arguments in (["summary", "--ops"], ["kernel", "fused"], ["kernel", "r_", "-o", "uops.dot"]):
    subprocess.run([sys.executable, "-m", "kprof_trace", command, "kernels.pftrace", *arguments], check=True)
