"""What the samples of Python stacks and of the machine cost a job."""

from __future__ import annotations

import json
import math

from benchmarks.measure import Setup, python, report

# The machine's speed drifts, so a short block of steps with the samplers is set against the next one, without them.
# They first run for a random time, to settle at their rate. One pair in three has none, and shows what chance does.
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
percents, spent, sampled = ([], []), 0, 0
for is_on in random.sample([False, True, True] * 30, 90):
    if is_on:
        samplers = _native.Samplers(_native.Slot.HEAP, threading.get_native_id())
        samplers.start_stacks(False, False), samplers.start_cpu(0, "", 0)
    block(random.randint(40, 160))
    before, _, first, after = samplers_ns(), block(2), block(30), samplers_ns()
    if is_on: samplers.stop()
    samplers_ns(), block(25)  # stopping may have moved the job to a cold core
    percents[is_on].append(100 * (first / block(30) - 1))
    spent, sampled = spent + after - before, sampled + first * is_on * 32 / 30
print(json.dumps([*percents, 100 * spent / 1e9 / sampled]))
"""


def cost(setup: Setup) -> None:
    """How much the samplers slow a small transformer, on its own core and with a core to spare."""
    for cores, name in ((1, "one core"), (2, "a spare core")):
        runs = [json.loads(python(_TURNS, cores).output) for _ in range(setup.repeats)]
        control, ours = ([percent for run in runs for percent in run[is_on]] for is_on in (False, True))
        report(f"sampling, {name}: % slower", _median_and_interval(ours), 0.5)
        report(f"sampling, {name}: the same with no samplers", _median_and_interval(control))
        report(f"sampling, {name}: the samplers' CPU time, in %", [run[2] for run in runs])


def _median_and_interval(values: list[float]) -> list[float]:
    """Return the median, between the ends of its 95% confidence interval by the sign test."""
    middle, reach = len(values) // 2, math.ceil(0.98 * math.sqrt(len(values)))
    return sorted(values)[middle - reach : middle + reach + 1 : reach]
