"""A tinygrad JIT across two devices. `HCQ2=1 DEV=CPU` times real kernels with no GPU, and needs clang."""

import os

os.environ.setdefault("DEV", "CPU")
os.environ.setdefault("HCQ2", "1")

from tinygrad import Device, Tensor, TinyJit

import kprof_trace as kp

FIRST, SECOND = Device.DEFAULT, f"{Device.DEFAULT}:1"


@TinyJit
def pipeline(x: Tensor) -> Tensor:
    hidden = (x @ x).relu().contiguous().to(SECOND)
    return (hidden @ hidden).sum(axis=1).realize()


with kp.record("tinygrad.pftrace") as recording:
    x = Tensor.ones(256, 256, device=FIRST).contiguous().realize()
    for _ in range(5):
        with kp.annotate("pipeline"):
            pipeline(x)
            # tinygrad keeps only the last replay's timings between two synchronisations.
            Device[FIRST].synchronize()
            Device[SECOND].synchronize()
        recording.step()
