"""Two CUDA streams, copies and a graph. This needs an NVIDIA GPU and `cuda-bindings`."""

import sys

import torch

import kprof_trace as kp

if not torch.cuda.is_available():
    sys.exit("This example needs a CUDA device.")

copying, computing = torch.cuda.Stream(), torch.cuda.Stream()
batch = torch.randn(2048, 2048).pin_memory()
x, weight = torch.zeros(2048, 2048, device="cuda"), torch.randn(2048, 2048, device="cuda")
(x @ weight).relu()  # cuBLAS sets itself up on first use, which a capture does not allow
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = (x @ weight).relu()

with kp.record("cuda.pftrace") as recording:
    for _ in range(3):
        copying.wait_stream(computing)
        with torch.cuda.stream(copying), kp.annotate("upload", stream=copying):
            x.copy_(batch, non_blocking=True)
        computing.wait_stream(copying)
        with torch.cuda.stream(computing), kp.annotate("replay", stream=computing):
            graph.replay()
        recording.step()
