"""Times both sides of each pair with no profiler, and then records them."""

from __future__ import annotations

import json
import multiprocessing
import statistics
import time
import traceback
from multiprocessing.synchronize import Barrier, Lock
from pathlib import Path

import torch

import kprof_trace as kp
from benchmarks.gpu.pairs import PAIRS, Step

AT_ONCE = 6  # processes warm up together, and then measure one at a time
ROUNDS, TIMED_STEPS, RECORDED_STEPS = 3, 8, 6


def _timed_ns(step: Step) -> float:
    step(), torch.cuda.synchronize()
    began = time.perf_counter_ns()
    for _ in range(TIMED_STEPS):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter_ns() - began) / TIMED_STEPS


def _measure(name: str, sides: dict[str, Step], folder: Path) -> None:
    rounds = [{side: _timed_ns(step) for side, step in sides.items()} for _ in range(ROUNDS)]
    steps = {side: round(statistics.median(one[side] for one in rounds)) for side in sides}
    (folder / f"{name}.json").write_text(json.dumps(steps))
    for side, step in sides.items():
        with kp.record(folder / f"{name}.{side}.pftrace", steps=f"2:{2 + RECORDED_STEPS}"):
            for _ in range(2 + RECORDED_STEPS):
                step(), kp.step()
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=2, active=4, repeat=1)) as profile:
        for _ in range(6):
            sides["planted"](), profile.step()
    profile.export_chrome_trace(str(folder / f"{name}.imported.json.gz"))


def _run(name: str, folder: Path, ready: Barrier, turn: Lock) -> None:
    sides = {}
    try:
        torch.manual_seed(0)
        sides = {"planted": PAIRS[name](False), "fixed": PAIRS[name](True)}
        for step in [*sides.values()] * 3:
            step()
            torch.cuda.synchronize(), torch.cuda.empty_cache()
    except Exception:
        traceback.print_exc()
        sides.clear()
    ready.wait(timeout=300)
    if sides:
        with turn:
            _measure(name, sides, folder)
            torch.cuda.synchronize(), torch.cuda.empty_cache()


def record(names: list[str], folder: Path) -> None:
    fork = multiprocessing.get_context("fork")
    for first in range(0, len(names), AT_ONCE):
        batch = names[first : first + AT_ONCE]
        ready, turn = fork.Barrier(len(batch)), fork.Lock()
        processes = [fork.Process(target=_run, args=(name, folder, ready, turn)) for name in batch]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
