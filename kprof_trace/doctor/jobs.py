"""The known jobs. Each runs in a process of its own, since a broken runtime may crash or hang.

    python -m kprof_trace.doctor.jobs JOB OUT.pftrace

The last line of its output is a JSON object of what it learnt.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import kprof_trace as kp

SIZE, REPLAYS = 256, 2
SLEEP_SECONDS = 0.01
RUN = "kprof run on "  # and then a kind of device, in the name of a job
ENGINES = "both engines"
_LAUNCHES, _ROUNDS = 500, 5


def host(path: str) -> dict[str, Any]:
    with kp.record(path, sources=()):
        began = time.time_ns()
        with kp.annotate("work"):
            time.sleep(SLEEP_SECONDS)
        ended = time.time_ns()
        kp.step()
    return {"began": began, "ended": ended}


def torch_on(device: str, path: str) -> dict[str, Any]:
    import torch

    kind = device.partition(":")[0]
    runtime, graph, stream = getattr(torch, kind), None, None
    if kind != "cpu":
        runtime.set_device(device)
    on_host = torch.ones(SIZE, SIZE)
    matrix = on_host.to(device)
    torch.mm(matrix, matrix)
    if kind == "cuda":
        graph = runtime.CUDAGraph()
        with runtime.graph(graph):
            matrix.sin().cos()
        stream = None if torch.version.hip else runtime.current_stream()
    runtime.synchronize()
    with kp.record(path, sources=("torch", "cuda")), kp.annotate("work"):
        with kp.annotate("product", stream=stream):
            torch.mm(matrix, matrix)
        matrix.copy_(on_host * 2)
        for _ in range(REPLAYS if graph else 0):
            graph.replay()  # type: ignore[union-attr]
        runtime.synchronize()
    details = {"torch": torch.__version__, "cuda": torch.version.cuda, "hip": torch.version.hip}
    if kind != "cpu":
        return {"versions": details | {device: runtime.get_device_name(device)}, "has_stream": stream is not None}
    from kprof_trace.capture.collectors.torch import accelerators

    found = [f"{name}:{n}" for name in accelerators.available() for n in range(getattr(torch, name).device_count())]
    return {"versions": details, "devices": found}


def kineto_path(path: str | Path) -> Path:
    return Path(path).with_name("kineto.pftrace")


def engines(path: str) -> dict[str, Any]:
    """Ours records both before and after Kineto, since each must leave CUPTI fit for the other."""
    import torch

    on_host, side, graph = torch.ones(SIZE, SIZE), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    matrix, small = on_host.cuda(), torch.ones(8, device="cuda")
    with torch.cuda.graph(graph):
        matrix.sin().cos()

    def work() -> None:
        matrix.copy_(on_host)
        product = torch.mm(matrix, matrix)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            product.relu_()
        side.synchronize()
        for _ in range(REPLAYS):
            graph.replay()
        torch.cuda._sleep(10**6)
        product.sum().item()
        torch.cuda.synchronize()

    def launch_ns() -> float:
        began = time.perf_counter_ns()
        for _ in range(_LAUNCHES):
            small.neg_()
        took = time.perf_counter_ns() - began
        torch.cuda.synchronize()
        return took / _LAUNCHES

    work()
    costs = {"none": min(launch_ns() for _ in range(_ROUNDS))}
    for engine in ("native", "kineto"):
        with kp.record(engine=engine):
            costs[engine] = min(launch_ns() for _ in range(_ROUNDS))
    for engine, output in (("native", Path(path)), ("kineto", kineto_path(path))):
        with kp.record(output, engine=engine), kp.annotate("work"):
            work()
    return {"launch_ns": costs}


def script_on(device: str) -> dict[str, Any]:
    """This is run by `kprof run`. As most scripts do, it imports torch and starts its device after the recording."""
    import torch

    matrix = torch.ones(SIZE, SIZE).to(device)
    torch.mm(matrix, matrix).sum().item()
    with torch.autograd.profiler.profile(use_kineto=True, use_device=None if device == "cpu" else device) as own:
        matrix.sin()
    on_device = [event for event in own.function_events if (event.device_type.name == "CPU") == (device == "cpu")]
    return {"own_events": len(on_device)}


def recorder(path: str) -> dict[str, Any]:
    """Build the operator recorder, ahead of any job."""
    import torch

    from kprof_trace.capture.collectors.torch.native import build

    try:
        build.library()
    except build.BuildError as error:
        return {"cannot_build": str(error), "remedy": error.remedy}
    with kp.record(path, keep_last=1, sources="torch"):
        for _ in range(3):
            torch.mm(torch.ones(SIZE, SIZE), torch.ones(SIZE, SIZE))
            kp.step()
    return {}


def tinygrad(path: str) -> dict[str, Any]:
    runtime = importlib.import_module("tinygrad")
    try:
        vector = runtime.Tensor([1.0] * SIZE).realize()
        (vector * 2).realize()
    except Exception as error:
        return {"cannot_run": type(error).__name__}
    with kp.record(path, sources="tinygrad"), kp.annotate("work"):
        (vector + 1).sum().item()
    return {"backend": runtime.Device.DEFAULT}


if __name__ == "__main__":
    job, path = sys.argv[1:]
    if job.startswith(RUN):
        print(f"\n{json.dumps(script_on(job.removeprefix(RUN)))}")
        sys.exit()
    function = globals().get(job.removeprefix("both "))
    found = function(path) if function else torch_on(job.removeprefix("torch "), path)
    print(f"\n{json.dumps(found)}", flush=True)
    os._exit(0)  # unloading a runtime takes about as long as its job
