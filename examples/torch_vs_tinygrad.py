"""Compare one computation in torch and in tinygrad, and put both on one timeline. tinygrad needs clang."""

import os
import subprocess
import sys

os.environ.setdefault("DEV", "CPU")
os.environ.setdefault("HCQ2", "1")  # makes tinygrad's CPU backend time its kernels

import tinygrad
import torch

import kprof_trace as kp

x = torch.rand(256, 256)
tiny_x = tinygrad.Tensor(x.numpy()).realize()


def in_torch() -> None:
    (x @ x).relu().sum(dim=1)


@tinygrad.TinyJit
def jitted(x: tinygrad.Tensor) -> tinygrad.Tensor:
    return (x @ x).relu().sum(axis=1).realize()


def in_tinygrad() -> None:
    jitted(tiny_x)
    tinygrad.Device.default.synchronize()


# The first three steps warm up. tinygrad times only a JIT that it captured while recording, so they are cut later.
for name, function in (("torch", in_torch), ("tinygrad", in_tinygrad)):
    with kp.record(sources=[name]) as recording:
        for _ in range(13):
            with kp.annotate("layer"):
                function()
            recording.step()
    recording.trace.select(steps="3:").save(f"{name}.pftrace")

command = ["compare", "torch.pftrace", "tinygrad.pftrace", "-o", "both.pftrace"]
subprocess.run([sys.executable, "-m", "kprof_trace", *command], check=True)
