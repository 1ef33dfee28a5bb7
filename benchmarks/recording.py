"""What recording costs the job."""

from __future__ import annotations

import json
import sys

import kprof_trace as kp
from benchmarks.measure import KPROF, Setup, medians, python, ratios, report, require, run

_OPERATORS = """
import sys, time, torch, kprof_trace as kp
def record(count, path):
    x = torch.ones(4)
    started = time.perf_counter()
    is_ours = path.endswith("pftrace")
    with kp.record(path, engine=sys.argv[2]) if is_ours else torch.profiler.profile(record_shapes=True) as profiler:
        for _ in range(count): x.add(x)
    if path.endswith("json"): profiler.export_chrome_trace(path)
    return time.perf_counter() - started
record(100, sys.argv[1])  # neither side is charged for its imports
print(record(100_000, sys.argv[1]))
"""
_RANGES = """
import contextlib, json, sys, timeit, torch, kprof_trace as kp
def cost(opener, context):
    with context:
        timer = timeit.Timer("with opener('forward'): pass", globals={"opener": opener})
        return min(timer.repeat(5, 10_000)) / 10_000 * 1e9
theirs, idle, recording = torch.profiler.record_function, contextlib.nullcontext(), kp.record()
found = [cost(kp.annotate, recording), cost(theirs, torch.profiler.profile())]
found += [cost(kp.annotate, idle), cost(theirs, idle)]
assert list(recording.trace.table("ranges")["name"]).count("forward") == 50_000
print(json.dumps(found))
"""
_ROLLING = """
import sys, torch, kprof_trace as kp
x = torch.ones(4)
with kp.record(sys.argv[1], flush_every=10):
    for _ in range(int(sys.argv[2]) // 5000):
        for _ in range(2500):
            with kp.annotate("work"): x.add(x)
        kp.step()
"""
_MODEL = """
import os, sys, time, torch, torch._dynamo, kprof_trace as kp
from examples import demo
torch.set_num_threads(1)
def train(model, optimizer, slowdown):
    started = time.perf_counter()
    demo.train_step(model, optimizer)
    time.sleep(slowdown * (time.perf_counter() - started))
for path, slowdown in zip(sys.argv[1::2], map(float, sys.argv[2::2])):
    if not os.fork():
        model = demo.build_model()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2): train(model, optimizer, slowdown)
        with kp.record(path):
            for _ in range(5):
                train(model, optimizer, slowdown)
                kp.step()
        os._exit(0)
    assert not os.wait()[1]
"""
_FLUSHES = """
import json, statistics, sys, threading, time, kprof_trace as kp
costs = []
with kp.record(sys.argv[1], flush_every=1):
    for _ in range(3000):
        for _ in range(int(sys.argv[2])):
            thread = threading.Thread(target=kp.mark, args=["request"])
            thread.start(), thread.join()
        kp.mark("x")
        began = time.process_time()
        kp.step()
        costs.append(1000 * (time.process_time() - began))
print(json.dumps([statistics.median(costs[-300:]), statistics.median(costs[10:310])]))
"""
_MODULES = """
import time, torch, kprof_trace as kp
model, x = torch.nn.Sequential(*(torch.nn.Identity() for _ in range(99))), torch.ones(1)
def cost(modules):
    with kp.record(modules=modules) as recording:
        started = time.perf_counter()
        for _ in range(500): model(x)
        took = time.perf_counter() - started
    assert list(recording.trace.table("events")["kind"]).count("module") == 50_000 * modules
    return took / 50_000 * 1e6
print(min(cost(True) for _ in range(3)) - min(cost(False) for _ in range(3)))
"""
_LONG = """
import json, resource, sys, time, torch, kprof_trace as kp
x, count, has_steps = torch.ones(4), int(sys.argv[2]), sys.argv[3] == "True"
with kp.record(sys.argv[1]): x.add(x)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
with kp.record(sys.argv[1]):
    for _ in range(count // 1000):
        for _ in range(1000): x.add(x)
        if has_steps: kp.step()
    stopping = time.perf_counter()
held = time.perf_counter() - stopping
print(json.dumps([(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / count, held]))
"""
_REPEATS, _TRIALS = 4, 20


def operators(setup: Setup) -> None:
    """100,000 small operators to a finished file, against torch.profiler with shapes and its JSON export."""
    paths = [setup.folder / name for name in ("native.pftrace", "kineto.pftrace", "theirs.json")]
    turns = [[float(python(_OPERATORS, path, path.stem).output) for path in paths] for _ in range(setup.repeats)]
    for path in paths:
        found = kp.load(path).table("operators")
        require(sum(args.get("Input Dims") == [[4], [4], []] for args in found["args"]) == 100_000, str(path))
    *engines, theirs = zip(*turns, strict=True)
    for path, ours, target in zip(paths, engines, (0.18, 1.15), strict=False):
        title = f"100k operators, {path.stem}: wall / torch.profiler"
        report(title, ratios(ours, theirs), target, detail=medians(ours, theirs))


def ranges(setup: Setup) -> None:
    """One annotate range against one record_function."""
    columns = list(zip(*(json.loads(python(_RANGES).output) for _ in range(setup.repeats)), strict=True))
    for state, target, (ours, theirs) in (("recording", 0.2, columns[:2]), ("idle", 0.05, columns[2:])):
        report(
            f"annotate, {state}: / record_function", ratios(ours, theirs), target, detail=medians(ours, theirs, "ns")
        )


def modules(setup: Setup) -> None:
    """What modules=True adds to each call of a module."""
    report("modules=True: µs a call", [float(python(_MODULES).output) for _ in range(setup.repeats)])


def long(setup: Setup) -> None:
    """Ten million operators with default options: what each adds to peak memory, and how long stopping takes."""
    path, count = setup.folder / "long.pftrace", 10**7
    for has_steps, name in ((True, "in steps"), (False, "with no steps")):
        turns = (json.loads(python(_LONG, path, count, has_steps).output) for _ in range(setup.repeats))
        sizes, stops = zip(*turns, strict=True)
        require(kp.summarize(path).to_dict()["totals"]["kernels"] == count, str(path))
        report(f"10M operators {name}: peak bytes for each", sizes, 60)
        report(f"10M operators {name}: seconds to stop", stops, 1)


def rolling(setup: Setup) -> None:
    """Peak memory of a rolling recording of ten million events, against one of one million."""
    peaks = []
    for events in (10**7, 10**6):
        peaks.append(python(_ROLLING, setup.folder / "rolling.pftrace", events).peak_bytes / 1e6)
        found = kp.summarize(setup.folder / "rolling.pftrace").to_dict()["totals"]["kernels"]
        require(found == events // 2, f"{found} operators of {events // 2}")
    report(
        "rolling 10M: peak memory / that of 1M", [peaks[0] / peaks[1]], 1.2, detail=medians(peaks[:1], peaks[1:], "MB")
    )


def flushes(setup: Setup) -> None:
    """The last of 3,000 flushes against the first, with and without new threads in each step."""
    for threads in (0, 10):
        path = setup.folder / "flushes.pftrace"
        late, early = zip(
            *(json.loads(python(_FLUSHES, path, threads).output) for _ in range(setup.repeats)), strict=True
        )
        require(len(kp.load(path).table("events")["name"]) >= 3000 * (2 + threads), "the flushed events")
        report(
            f"flush, {threads} new threads: late / early", ratios(late, early), 1.2, detail=medians(late, early, "ms")
        )


def gate(setup: Setup) -> None:
    """How often a 5% gate passes unchanged training of the demo's model, and fails it when 30% slower."""
    sides = {"before": 0, "after": 0, "slower": 0.3}
    verdicts: dict[str, list[str]] = {"after": [], "slower": []}
    for trial in range(_TRIALS):
        folders = {side: setup.folder / f"{side}{trial}" for side in sides}
        for folder in folders.values():
            folder.mkdir()
        # Each run is a process of its own, and the sides take turns.
        runs = [
            (folders[side] / f"{index}.pftrace", delay) for index in range(_REPEATS) for side, delay in sides.items()
        ]
        python(_MODEL, *(item for pair in runs for item in pair))
        for side, found in verdicts.items():
            done = run(KPROF, "compare", folders["before"], folders[side], "--fail-above", 5, "--json", statuses=(0, 1))
            found.append(json.loads(done.output)["gate"]["verdict"])
    report(
        f"5% gate: unchanged code not failed in {_TRIALS}", [_TRIALS - verdicts["after"].count("failed")], at_least=19
    )
    report(f"5% gate: failures of a 30% slowdown in {_TRIALS}", [verdicts["slower"].count("failed")], at_least=19)
    report(f"5% gate: passes of a 30% slowdown in {_TRIALS}", [verdicts["slower"].count("passed")], 1)
    # An inconclusive gate asks for more runs. Two trials together have twice as many.
    for side in verdicts:
        doubled = (
            kp.compare(
                *([setup.folder / f"{name}{trial + n}" for n in (0, 1)] for name in ("before", side)), fail_above=5
            )
            for trial in range(0, _TRIALS, 2)
        )
        failures = sum(found.to_dict()["gate"]["verdict"] == "failed" for found in doubled)
        report(f"5% gate, {2 * _REPEATS} runs of '{side}': failures in {_TRIALS // 2}", [failures])


def startup(setup: Setup) -> None:
    """Importing the package, and kprof --help, against importing NumPy."""
    commands = [sys.executable, "-c", "import numpy"], [sys.executable, "-c", "import kprof_trace"], [KPROF, "--help"]
    theirs, *ours = zip(*([run(*command).wall for command in commands] for _ in range(4 * setup.repeats)), strict=True)
    for name, times in zip(("import kprof_trace", "kprof --help"), ours, strict=True):
        report(f"{name}: wall / import numpy", ratios(times, theirs), 2, detail=medians(times, theirs))
