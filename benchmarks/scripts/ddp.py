"""Two ranks train a wide perceptron with an optimizer that is not fused. Run it with torchrun."""

import clock
import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
layers = nn.Sequential(nn.Linear(1024, 2048), nn.GELU(), nn.Linear(2048, 1024))
model = nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(120):
    batch = torch.randn(16, 1024)
    nn.functional.mse_loss(model(batch), batch).backward()
    optimizer.step()
    optimizer.zero_grad()
    clock.tick()
dist.destroy_process_group()
