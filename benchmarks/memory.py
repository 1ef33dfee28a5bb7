"""What recording memory costs a job, and what reading a memory snapshot takes."""

from __future__ import annotations

import json
import pickle
from pathlib import Path
from typing import Any

import kprof_trace as kp
from benchmarks.measure import KPROF, Setup, medians, python, ratios, report, require, run

_TRAINING = """
import sys, time, torch, kprof_trace as kp
torch.set_num_threads(1)
layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
model, x = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), torch.randn(2, 8, 32)
optimizer = torch.optim.AdamW(model.parameters())
def record(steps, path):
    started, is_theirs = time.perf_counter(), path.endswith("json")
    theirs = torch.profiler.profile(record_shapes=True, profile_memory=True) if is_theirs else None
    with theirs or kp.record(path, memory=True) as profiler:
        for _ in range(steps):
            model(x).square().mean().backward()
            optimizer.step(), optimizer.zero_grad(), profiler.step()
    if is_theirs: profiler.export_chrome_trace(path)
    return time.perf_counter() - started
record(2, sys.argv[1])  # no side is charged for its imports
print(record(100, sys.argv[1]))
"""
_BLOCKS, _BLOCK_BYTES, _BASE = 200, 4096, 0x7F0000000000


def recording(setup: Setup) -> None:
    """100 steps of a small transformer with memory=True, against torch.profiler with profile_memory and its export."""
    paths = setup.folder / "memory.pftrace", setup.folder / "memory.json"
    ours, theirs = zip(
        *([float(python(_TRAINING, path).output) for path in paths] for _ in range(setup.repeats)), strict=True
    )
    require(all(kp.summarize(path).to_dict()["memory"] for path in paths), "a trace has no memory")
    report("record memory: wall / torch.profiler", ratios(ours, theirs), detail=medians(ours, theirs))


def snapshot(setup: Setup) -> None:
    """kprof summary of snapshots of 25 and 100 MB, with stacks of 30 frames and with none."""
    for depth in (30, 0):
        paths = [_write_snapshot(setup.folder / f"{size}.pickle", size * 10**6, depth) for size in (25, 100)]
        small, large = ([run(KPROF, "summary", path, "--json") for _ in range(setup.repeats)] for path in paths)
        require(json.loads(large[0].output)["memory"][0]["peak_bytes"] == _BLOCKS * _BLOCK_BYTES, str(paths[1]))
        times, peaks = ([one.cpu for one in large], [one.cpu for one in small]), [one.peak_bytes for one in large]
        report(f"snapshot, {depth} frames: CPU time of 100 MB / 25 MB", ratios(*times), 4.4, detail=medians(*times))
        report(f"snapshot, {depth} frames: peak memory / size", [peak / paths[1].stat().st_size for peak in peaks], 5)


def _write_snapshot(path: Path, size: int, depth: int) -> Path:
    """As in torch's own, each entry has a list of its own, and the lists share their frames."""
    frames = [{"filename": f"model{number}.py", "name": "forward", "line": number} for number in range(400)]

    def entries(rounds: int) -> list[dict[str, Any]]:
        actions = [("alloc", block) for block in range(_BLOCKS)]
        actions += [(action, block) for block in range(_BLOCKS) for action in ("free_requested", "free_completed")]
        return [
            {"action": action, "addr": _BASE + block * _BLOCK_BYTES, "size": _BLOCK_BYTES, "stream": 0}
            | {"time_us": 1_700_000_000_000_000 + number, "compile_context": "N/A", "user_metadata": ""}
            | {"pool_id": tuple([0] * 2), "frames": frames[block : block + depth]}
            for number, (action, block) in enumerate(actions * rounds)
        ]

    def pickled(rounds: int) -> bytes:
        segment = {"device": 0, "address": _BASE, "total_size": 2 << 20, "blocks": []}
        return pickle.dumps({"segments": [segment], "device_traces": [entries(rounds)]})

    path.write_bytes(pickled(round(20 * size / len(pickled(20)))))
    return path
