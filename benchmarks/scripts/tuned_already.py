"""A job with nothing to gain: large products, with a fused optimizer. Its argument adds a share to each step."""

import sys
import time

import torch
from torch import nn

slowdown = float(sys.argv[1]) if sys.argv[1:] else 0
model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512))
optimizer = torch.optim.SGD(model.parameters(), 0.001, fused=True)
batch = torch.randn(1024, 512)
for _ in range(2000):
    began = time.perf_counter()
    nn.functional.mse_loss(model(batch), batch).backward()
    optimizer.step()
    optimizer.zero_grad()
    until = began + (time.perf_counter() - began) * (1 + slowdown)
    while time.perf_counter() < until:
        pass
