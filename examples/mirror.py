"""Run each operator of a small residual net again in tinygrad, and compare times and results. tinygrad needs clang."""

import torch
from torch import nn

import kprof_trace as kp


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x + super().forward(x)).relu()


block = Residual(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1))
head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)
model = nn.Sequential(nn.Conv2d(3, 16, 7, 2, 3), nn.MaxPool2d(2), block, *head).eval()
images = torch.randn(8, 3, 64, 64)

with torch.no_grad(), kp.record("mirror.pftrace", mirror="tinygrad") as recording:
    model(images)
print(kp.summarize(recording.trace))
