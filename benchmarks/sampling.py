"""What the samples of Python stacks and of the machine cost a job."""

from __future__ import annotations

import json
import statistics

from benchmarks.measure import Setup, python, ratios, report

# The machine's speed drifts, so the samplers are switched on and off within one process.
_TURNS = """
import json, os, sys, threading, time
from pathlib import Path
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import torch
from kprof_trace import _native
torch.set_num_threads(1)
model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(64, 4, 128), 4, enable_nested_tensor=False)
batch = torch.randn(16, 4, 64)
def block():
    began = time.perf_counter()
    for _ in range(40): model(batch).sum().backward()
    return time.perf_counter() - began
def samplers_ns():
    tasks = [task for task in Path("/proc/self/task").iterdir() if (task / "comm").read_text().startswith("kprof")]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks)
block(), _native.open_heap(_native.Slot.HEAP)
times, spent = ([], []), 0
for is_on in [False, True, True, False] * 15:
    if is_on:
        samplers = _native.Samplers(_native.Slot.HEAP, threading.get_native_id())
        samplers.start_stacks(False, False), samplers.start_cpu(0, "", 0)
    block()
    before = samplers_ns()
    times[is_on].append(block())
    spent += samplers_ns() - before
    if is_on: samplers.stop()
print(json.dumps([*times, spent / 1e9]))
"""


def cost(setup: Setup) -> None:
    """How much the samplers slow a small transformer, on its own core and with a core to spare."""
    for cores, name in ((1, "one core"), (2, "a spare core")):
        runs = [json.loads(python(_TURNS, cores).output) for _ in range(setup.repeats)]
        slower = [100 * (statistics.median(ratios(ours, plain)) - 1) for plain, ours, _ in runs]
        report(f"sampling, {name}: % slower", slower, 0.5)
        report(f"sampling, {name}: the samplers' CPU time, in %", [100 * spent / sum(ours) for _, ours, spent in runs])
