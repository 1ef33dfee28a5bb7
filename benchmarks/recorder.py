"""What our own recorder and the flight recorder cost the job."""

from __future__ import annotations

import json
import statistics

import kprof_trace as kp
from benchmarks.measure import Setup, medians, python, ratios, report, require

_TRAINING = """
import sys, time, torch, kprof_trace as kp
torch.set_num_threads(1)
layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
model, x = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), torch.randn(2, 8, 32)
optimizer = torch.optim.AdamW(model.parameters())
def record(steps, path):
    started = time.perf_counter()
    is_theirs = path.endswith("json")
    with torch.profiler.profile(record_shapes=True) if is_theirs else kp.record(path, enabled="." in path) as profiler:
        for _ in range(steps):
            model(x).square().mean().backward()
            optimizer.step(), optimizer.zero_grad(), profiler.step()
    if is_theirs: profiler.export_chrome_trace(path)
    return time.perf_counter() - started
record(2, sys.argv[1])  # no side is charged for its imports
print(record(100, sys.argv[1]))
"""
_LAUNCHES = """
import sys, time, torch, kprof_trace as kp
x = torch.ones(4, device="cuda")
def record(count, path):
    started = time.perf_counter()
    is_theirs = path.endswith("json")
    ours = kp.record(path, engine="native", enabled="." in path)
    with torch.profiler.profile(record_shapes=True) if is_theirs else ours as profiler:
        for _ in range(count): x.add(x)
        torch.cuda.synchronize()
    if is_theirs: profiler.export_chrome_trace(path)
    return time.perf_counter() - started
record(100, sys.argv[1])  # no side is charged for its imports
print(record(50_000, sys.argv[1]))
"""
_BLOCKING = """
import json, sys, time, torch, kprof_trace as kp
from kprof_trace.capture.collectors.torch.kineto_session import KinetoSession
spent, x = [], torch.ones(4)
for name in ("stop", "export"):
    def timed(*given, original=getattr(KinetoSession, name), **more):
        started = time.perf_counter()
        original(*given, **more)
        spent.append(time.perf_counter() - started)
    setattr(KinetoSession, name, timed)
found = []
with kp.record(sys.argv[1], engine="kineto", steps=(0, 3), flush_every=1):
    for _ in range(3):
        for _ in range(100_000): x.add(x)
        time.sleep(1)
        started = time.perf_counter()
        kp.step()
        found.append((time.perf_counter() - started) / sum(spent[-2:]))
print(json.dumps(found[1:]))
"""
# Two copies of one generation take turns, token by token, so that both meet the same state of the machine.
_GENERATION = """
import json, sys, time, torch, transformers, kprof_trace as kp
from kprof_trace._native import Slot
from kprof_trace.capture.collectors.torch.native.log import Log
torch.set_num_threads(1)
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
class Turns(transformers.StoppingCriteria):
    def __call__(self, ids, scores):
        if self.is_on: kp.step()
        if ids.shape[1] > 9: times[self.is_on].append(time.perf_counter() - self.since)
        self.switch(not self.is_on)
        return torch.zeros(1, dtype=torch.bool)
    def switch(self, is_on):
        own = Log(Slot.RING, shapes=sys.argv[2] == "True")
        if not is_on: own.stop()
        self.is_on, self.since = is_on, time.perf_counter()
times, turns = ([], []), Turns()
with kp.record(sys.argv[1], keep_last=20):
    for turn in range(16):
        turns.switch(turn % 2 == 1)
        model.generate(torch.arange(8)[None], min_new_tokens=41, max_new_tokens=41, do_sample=False, pad_token_id=0,
                       stopping_criteria=[turns])
print(json.dumps(times))
"""
_RING = """
import sys, torch, kprof_trace as kp
x = torch.ones(4)
with kp.record(sys.argv[1], keep_last=10):
    for step in range(int(sys.argv[2]) // 1000):
        for _ in range(1000): x.add(x, alpha=step)
        kp.step()
"""


def training(setup: Setup) -> None:
    """100 steps of a small transformer to a finished file, against torch.profiler with shapes and its export."""
    paths = setup.folder / "training.pftrace", setup.folder / "training.json", "none"
    turns = [[float(python(_TRAINING, path).output) for path in paths] for _ in range(setup.repeats)]
    counts = {len(kp.load(path).table("operators")["name"]) for path in paths[:2]}
    require(len(counts) == 1, f"the operators differ: {counts}")
    ours, theirs, plain = zip(*turns, strict=True)
    report("record training: wall / torch.profiler", ratios(ours, theirs), 0.18, detail=medians(ours, theirs))
    report("the job alone: wall / torch.profiler", ratios(plain, theirs), detail=medians(plain, theirs))


def launches(setup: Setup) -> None:
    """50,000 launches on a GPU to a finished file with engine="native", against torch.profiler and its export."""
    if python("import torch; print(torch.cuda.is_available())").output.strip() != "True":
        print("launches: skipped, since there is no GPU")
        return
    paths = setup.folder / "launches.pftrace", setup.folder / "launches.json", "none"
    turns = [[float(python(_LAUNCHES, path).output) for path in paths] for _ in range(setup.repeats)]
    for path in paths[:2]:
        require(list(kp.load(path).table("kernels")["operator"]).count("aten::add") == 50_000, str(path))
    ours, theirs, plain = zip(*turns, strict=True)
    report("50k launches, native: wall / torch.profiler", ratios(ours, theirs), 0.35, detail=medians(ours, theirs))
    report("the job alone: wall / torch.profiler", ratios(plain, theirs), detail=medians(plain, theirs))


def blocking(setup: Setup) -> None:
    """How long Kineto's flush and window's end block the job, against torch's own stop and export."""
    path = setup.folder / "blocking.pftrace"
    found = zip(*(json.loads(python(_BLOCKING, path).output) for _ in range(setup.repeats)), strict=True)
    require(kp.summarize(path).to_dict()["totals"]["kernels"] == 300_000, str(path))
    for name, shares in zip(("flush", "window's end"), found, strict=True):
        report(f"Kineto's {name}: blocked / torch's stop and export", shares)


def generation(setup: Setup) -> None:
    """How much keep_last slows DistilGPT2's generation. It needs transformers, and downloads the model."""
    path = setup.folder / "generation.pftrace"
    for shapes, target in ((False, 1.5), (True, None)):
        turns = [json.loads(python(_GENERATION, path, shapes).output) for _ in range(setup.repeats)]
        require(len(kp.load(path).table("steps")["step"]) == 20, str(path))
        percents = [100 * (statistics.median(ratios(ours, plain)) - 1) for plain, ours in turns]
        detail = medians(*([1000 * time for time in times] for times in turns[-1][::-1]), "ms")
        report(f"keep_last, DistilGPT2, shapes={shapes}: % slower", percents, target, detail=detail)


def ring(setup: Setup) -> None:
    """Peak memory under keep_last for ten million operators, against one million."""
    path = setup.folder / "ring.pftrace"
    peaks = [python(_RING, path, operators).peak_bytes / 1e6 for operators in (10**7, 10**6)]
    require(len(kp.load(path).table("operators")["name"]) == 10_000, str(path))
    report(
        "keep_last 10M: peak memory / that of 1M",
        [peaks[0] / peaks[1]],
        1.05,
        detail=medians(peaks[:1], peaks[1:], "MB"),
    )
