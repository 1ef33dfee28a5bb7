"""List every operator with its values, and draw what fed what."""

import subprocess
import sys

import torch

import kprof_trace as kp

x, weight = torch.randn(64, 32), torch.randn(16, 32)
with kp.record("ops.pftrace", ops=True):
    hidden = x @ weight.t()
    hidden[:8].clamp_(max=0.5)
    hidden.sum(dim=1)

for command in (["summary", "--ops"], ["graph"], ["graph", "-o", "ops.dot"]):
    subprocess.run([sys.executable, "-m", "kprof_trace", *command, "ops.pftrace"], check=True)
