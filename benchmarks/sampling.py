"""What the samples of Python stacks and of the machine cost a job."""

from __future__ import annotations

import json
import math

from benchmarks.measure import Setup, python, ratios, report

# The machine's speed drifts, so short blocks of steps take turns within one process, in a random order: one with no
# samplers, one with them, and a second with none, which shows what chance alone does.
_TURNS = """
import json, os, random, sys, threading, time
from pathlib import Path
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import torch
from kprof_trace import _native
torch.set_num_threads(1)
model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(64, 4, 128), 4, enable_nested_tensor=False)
batch = torch.randn(16, 4, 64)
def block(steps):
    began = time.perf_counter()
    for _ in range(steps): model(batch).sum().backward()
    return time.perf_counter() - began
def samplers_ns():
    tasks = [task for task in Path("/proc/self/task").iterdir() if (task / "comm").read_text().startswith("kprof")]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks)
block(40), _native.open_heap(_native.Slot.HEAP)
times, spent = ([], [], []), 0
for _ in range(60):
    for turn in random.sample(range(3), 3):
        if turn == 1:
            samplers = _native.Samplers(_native.Slot.HEAP, threading.get_native_id())
            samplers.start_stacks(False, False), samplers.start_cpu(0, "", 0)
        block(10)
        before = samplers_ns()
        times[turn].append(block(30))
        spent += samplers_ns() - before
        if turn == 1: samplers.stop(), time.sleep(0.002)  # for its threads to go
print(json.dumps([*times, spent / 1e9]))
"""


def cost(setup: Setup) -> None:
    """How much the samplers slow a small transformer, on its own core and with a core to spare."""
    for cores, name in ((1, "one core"), (2, "a spare core")):
        runs = [json.loads(python(_TURNS, cores).output) for _ in range(setup.repeats)]
        plain, ours, control = ([time for run in runs for time in run[turn]] for turn in range(3))
        report(f"sampling, {name}: % slower", _median_and_interval(ours, plain), 0.5)
        report(f"sampling, {name}: the same with no samplers", _median_and_interval(control, plain))
        report(f"sampling, {name}: the samplers' CPU time, in %", [100 * run[3] / sum(run[1]) for run in runs])


def _median_and_interval(ours: list[float], plain: list[float]) -> list[float]:
    """Return the median slowdown in percent, between the ends of its 95% confidence interval by the sign test."""
    percents = sorted(100 * (ratio - 1) for ratio in ratios(ours, plain))
    middle, reach = len(percents) // 2, math.ceil(0.98 * math.sqrt(len(percents)))
    return percents[middle - reach : middle + reach + 1 : reach]
