"""Jobs for a GPU, and what every recording of one must show."""

import shutil
import textwrap

import kprof_trace as kp
from tests.support import Seen, python, rows

PRELUDE = "import os, sys, threading, time, torch, kprof_trace as kp\n"
# CUDA and cuBLAS have started.
MATRIX = PRELUDE + "x = torch.ones(1024, 1024, device='cuda')\n(x @ x).sin(), torch.cuda.synchronize()\n"
STEPS, BATCH_BYTES = 6, 32 * 3 * 32 * 32 * 4
# A script that knows nothing of kprof_trace. Given a number of seconds, it trains for that long.
CONVNET = f"""
import sys, time, torch
from torch import nn
device = "cuda" if torch.cuda.is_available() else "cpu"
layers = nn.Conv2d(3, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(64, 64, 3)
model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
data = torch.utils.data.TensorDataset(torch.randn({32 * STEPS}, 3, 32, 32), torch.randint(10, ({32 * STEPS},)))
until = time.time() + float(sys.argv[1] if sys.argv[1:] else 0)
while True:
    for images, labels in torch.utils.data.DataLoader(data, 32):
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
    if time.time() > until:
        break
"""


def job(folder, prelude, source, **options):
    return python(folder, prelude + textwrap.dedent(source), **options)


def recorded(folder, prelude, source, **options):
    job(folder, prelude, source, **options)
    return kp.load(folder / "run.pftrace")


def operators(trace):
    """The operator of each kernel that ran on a GPU, in order."""
    return [row["operator"] for row in rows(trace.table("kernels")) if row["device"].startswith("GPU")]


def serious_notes(trace):
    return [note.reason for note in trace.notes if note.severity in ("loss", "warning")]


def assert_joined_in_perfetto(path):
    """Each kernel and copy has an arrow from a launch, which lies inside an operator on its thread."""
    if not shutil.which("node"):  # a machine that is only borrowed for its GPU may not run Perfetto's engine
        return
    seen = Seen(path)
    work = [one for one in seen.slices if one.category in ("kernel", "gpu_memcpy")]
    launches = {(target.row, target.ts): source for source, target in seen.arrows}
    names = {one.name for one in seen.slices if one.category == "cpu_op"}
    assert {one.category for one in work} == {"kernel", "gpu_memcpy"}
    strays = [launch for one in work if (launch := launches[one.row, one.ts]).parent not in names]
    assert not strays, strays[:3]
