"""Which kernels of a compiled model matter, and how fast they move data. Compiling needs a C++ compiler."""

import torch

import kprof_trace as kp


@torch.compile
def block(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    hidden = x @ weight
    return torch.sigmoid(hidden) * hidden + x


x, weight = torch.randn(2048, 128), torch.randn(128, 128)
block(x, weight)
with kp.record() as recording:
    for _ in range(3):
        block(x, weight)
        recording.step()
print(kp.summarize(recording.trace))
