"""`kprof summary`, `merge`, `compare` and `explain`."""

from __future__ import annotations

import importlib.util
import json
import re
import statistics
import sys
from pathlib import Path

import kprof_trace as kp
from benchmarks import inputs
from benchmarks.measure import KPROF, Setup, medians, python, ratios, report, require, run
from kprof_trace.api import loading

_HTA = """
import os, sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
times, kernels = analysis.get_temporal_breakdown(visualize=False), analysis.get_gpu_kernel_breakdown(visualize=False)
print(len(times), len(kernels[1]), flush=True)
os._exit(0)
"""
_HTA_PATH = """
import os, sys
from hta.trace_analysis import TraceAnalysis
graph, found = TraceAnalysis(trace_dir=sys.argv[1]).critical_path_analysis(rank=0, annotation="", instance_id=None)
assert found and graph.critical_path_nodes
os._exit(0)
"""
_RANKS = 256


def summary(setup: Setup) -> None:
    """A 60 MB trace, against HolisticTraceAnalysis's time and kernel breakdowns."""
    if importlib.util.find_spec("hta") is None:
        print("summary: skipped, since HolisticTraceAnalysis is not installed (it is in the bench extra)")
        return
    folder = setup.folder / "hta"
    folder.mkdir()
    source = inputs.repeat(setup.traces[0], folder / "rank0.json", size=60 * 10**6)
    kernels = len(re.findall(r'"cat": ?"(?:kernel|gpu_memcpy|gpu_memset)"', source.path.read_text()))
    if not kernels:
        print("summary: skipped, since HolisticTraceAnalysis needs a GPU trace: give one with --traces")
        return
    pairs = [(run(KPROF, "summary", source.path, "--json"), python(_HTA, folder)) for _ in range(min(setup.repeats, 3))]
    require(json.loads(pairs[0][0].output)["totals"]["kernels"] == kernels, "the summary's kernels")
    require(all(map(int, pairs[0][1].output.split()[-2:])), "HolisticTraceAnalysis's tables")
    ours, theirs = ([pair[side].wall for pair in pairs] for side in (0, 1))
    report("summary of 60 MB: wall of HTA / ours", ratios(theirs, ours), at_least=25, detail=medians(ours, theirs))


def _many_ranks(setup: Setup, count: int) -> tuple[Path, int]:
    """Return a folder of ranks, and how many events each has: at least 100,000."""
    source = inputs.repeat(setup.traces[0], setup.folder / "one.json", events=100_000)
    # With no rank in the metadata, the links' names give the ranks.
    source.path.write_text(source.path.read_text().replace('"distributedInfo"', '"unused"'))
    (folder := setup.folder / f"ranks{count}").mkdir()
    for rank in range(count):
        (folder / f"rank{rank}.json").symlink_to(source.path)
    return folder, source.events


def merge(setup: Setup) -> None:
    """Peak memory of merging 256 ranks."""
    folder, events = _many_ranks(setup, _RANKS)
    done = run(KPROF, "merge", folder, "-o", setup.folder / "merged.pftrace")
    expected = sum(len(part.events) for _, part in loading.read(folder / "rank0.json").load())
    found = [len(part.events) for _, part in loading.read(setup.folder / "merged.pftrace").load()]
    require(found == [expected] * _RANKS, "the merged ranks")
    detail = f"{events:,} events each, in {done.wall:.0f} s"
    report(f"merge {_RANKS} ranks: peak MB", [done.peak_bytes / 1e6], 1000, detail=detail)


def names(setup: Setup) -> None:
    """Comparing traces with 20,000 range names, against one summary."""
    common = {"ph": "X", "cat": "user_annotation", "pid": 1, "tid": 1}
    events = [common | {"name": f"request {n}", "ts": 1 + 10 * n, "dur": 5} for n in range(20_000)]
    events += [common | {"name": f"ProfilerStep#{n}", "ts": 20_000 * n, "dur": 20_000} for n in range(10)]
    path = setup.folder / "names.json"
    path.write_text(json.dumps({"schemaVersion": 1, "traceEvents": events}))
    pairs = [(run(KPROF, "compare", path, path).wall, run(KPROF, "summary", path).wall) for _ in range(setup.repeats)]
    ours, theirs = zip(*pairs, strict=True)
    report("compare of 20,000 names: wall / summary", ratios(ours, theirs), detail=medians(ours, theirs))


def groupings(setup: Setup) -> None:
    """Each grouping of a million events against converting them, and of four million against one."""
    for trace in setup.traces:
        small, large = (inputs.repeat(trace, setup.folder / f"{n}.json", events=n * 10**6).path for n in (1, 4))
        for by in ("operator", "shape", "module", "line", "range"):
            commands = [("summary", path, "--by", by, "--json") for path in (small, large)]
            commands.insert(1, ("convert", small, "-o", setup.folder / "out.pftrace"))
            turns = [[run(KPROF, *command) for command in commands] for _ in range(setup.repeats)]
            found = json.loads(turns[0][0].output)
            require(sum(row["self_ns"] for row in found["groups"]) == found["totals"]["total_ns"], "the groups' sum")
            ours, theirs, larger = ([turn[side].cpu for turn in turns] for side in range(3))
            report(f"--by {by}, {trace.name}: CPU / convert", ratios(ours, theirs), 3, detail=medians(ours, theirs))
            report("  4M events / 1M", ratios(larger, ours), 4.4)


def explain(setup: Setup) -> None:
    """Against HolisticTraceAnalysis's critical path; a million events against converting them; and 64 ranks."""
    trace = setup.traces[0]
    if importlib.util.find_spec("hta") is not None:
        (folder := setup.folder / "path").mkdir()
        source = inputs.repeat(trace, folder / "rank0.json", size=60 * 10**6).path
        pairs = [
            (run(KPROF, "explain", source, "--json").wall, python(_HTA_PATH, folder).wall) for _ in range(setup.repeats)
        ]
        ours, theirs = zip(*pairs, strict=True)
        report("explain of 60 MB: wall of HTA / ours", ratios(theirs, ours), at_least=10, detail=medians(ours, theirs))
    source = inputs.repeat(trace, setup.folder / "million.json", events=10**6).path
    commands = ("explain", source, "--json"), ("convert", source, "-o", setup.folder / "out.pftrace")
    turns = [[run(KPROF, *command) for command in commands] for _ in range(setup.repeats)]
    found = json.loads(turns[0][0].output)
    require(sum(row["total_ns"] for row in found["path"]) == found["span_ns"], "the path's sum")
    ours_cpu, theirs_cpu = ([turn[side].cpu for turn in turns] for side in (0, 1))
    report("explain 1M events: CPU / convert", ratios(ours_cpu, theirs_cpu), 2.5, detail=medians(ours_cpu, theirs_cpu))
    folder, events = _many_ranks(setup, 64)
    done = run(KPROF, "explain", folder, "--json")
    require(len(json.loads(done.output)["idle"]) == 64, "the ranks' idle time")
    report(
        "explain 64 ranks: peak MB",
        [done.peak_bytes / 1e6],
        2000,
        detail=f"{events:,} events each, in {done.wall:.0f} s",
    )


def launchers(setup: Setup) -> None:
    """explain of 4,000 threads that each launch ten kernels, against 1,000."""
    paths = []
    for count in (1000, 4000):
        events = []
        for call in range(1, 10 * count + 1):
            host, link = {"ph": "X", "pid": 1, "tid": 1 + call % count}, {"args": {"correlation": call}}
            events += [
                host | {"cat": "cpu_op", "name": "aten::mm", "ts": 20 * call, "dur": 16},
                host | link | {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": 20 * call + 5, "dur": 5},
                host | link | {"cat": "kernel", "name": "gemm", "pid": 0, "tid": 7, "ts": 20 * call + 12, "dur": 15},
            ]
        paths.append(setup.folder / f"threads{count}.json")
        paths[-1].write_text(json.dumps({"schemaVersion": 1, "traceEvents": events}))
    turns = [[run(KPROF, "explain", path, "--json") for path in paths] for _ in range(setup.repeats)]
    found = json.loads(turns[0][1].output)
    require(sum(row["total_ns"] for row in found["path"]) == found["span_ns"], "the path's sum")
    few, many = ([turn[side].cpu for turn in turns] for side in (0, 1))
    report("explain, CPU: 4,000 threads / 1,000", ratios(many, few), 4.4, detail=medians(many, few))


def waste(setup: Setup) -> None:
    """For each sort of wasted work: the step, the predicted and the measured one after its fix, and the error."""
    import torch

    from benchmarks import wasted

    torch.set_num_threads(1)
    for name in wasted.FINDINGS:
        print(wasted.measure(name, setup.repeats), flush=True)


def fixes(setup: Setup) -> None:
    """The step time that explain predicts for each planted fault's fix, against that of the fixed job."""
    from benchmarks import planted

    for name, kind in planted.KINDS.items():
        turns = []
        for _ in range(setup.repeats):
            paths = [setup.folder / f"{side}.pftrace" for side in ("planted", "fixed")]
            for path in paths:
                run(sys.executable, "-m", "benchmarks.planted", name, path.stem, path)
            turns.append([kp.explain(path).to_dict() for path in paths])
        # Recompiles end by themselves, so they have only a saving for the run.
        firsts = [(before["step_ns"], before["findings"][0]) for before, _ in turns]
        predicted = [step - (one["saving_ns_per_step"] or one["saving_ns"] / planted.STEPS) for step, one in firsts]
        error = 100 * abs(statistics.median(predicted) / statistics.median(after["step_ns"] for _, after in turns) - 1)
        first = sum(before["findings"][0]["kind"] == kind for before, _ in turns)
        left = sum(any(found["kind"] == kind for found in after["findings"]) for _, after in turns)
        times = medians([time / 1e6 for time in predicted], [after["step_ns"] / 1e6 for _, after in turns], "ms")
        report(f"{name}: error of the prediction, %", [error], 15, detail=f"{times}; first in {first}, left in {left}")
