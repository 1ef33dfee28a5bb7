"""Writes torch_2_16.pftrace with the encoder of torch 2.16. The GPU's records are made up, so no GPU is needed."""

import enum
import json
import sys
import types
from pathlib import Path

import numpy as np

calls = enum.Enum(
    "calls", {"cudaLaunchKernel_v7000": 211, "cudaMemcpyAsync_v3020": 41, "cudaStreamSynchronize_v3020": 131}
)
sys.modules["cupti"] = types.ModuleType("cupti")
sys.modules["cupti.cupti"] = types.SimpleNamespace(Driver_api_trace_cbid=calls, Runtime_api_trace_cbid=calls)

from torch.profiler._cuspy import trace  # noqa: E402

BASE = 1_760_000_000 * 10**9


def columns(starts, ends, **others):
    times = {"start_ns": BASE + 1000 * np.array(starts), "end_ns": BASE + 1000 * np.array(ends)}
    return times | {
        key: np.broadcast_to(np.array(value, object if key == "name" else np.int64), len(starts)).copy()
        for key, value in others.items()
    }


def host(name, category, ts, dur, **args):
    return {"ph": "X", "cat": category, "name": name, "pid": 41, "tid": 41, "ts": ts, "dur": dur, "args": args}


on_gpu = {"device_id": 1, "context_id": 1, "stream_id": 7}
sizes = {"grid_x": 8, "grid_y": 2, "grid_z": 1, "block_x": 128, "block_y": 1, "block_z": 1, "registers_per_thread": 32}
window = {
    "kernel": columns([30, 70], [70, 75], name=["gemm", "relu"], correlation_id=[1, 2], **on_gpu, **sizes),
    "gpu_memcpy": columns([75], [79], correlation_id=3, bytes=4096, **on_gpu),
    "cuda_runtime": columns(
        [12, 42, 52, 60],
        [16, 46, 56, 81],
        cbid=[211, 211, 41, 131],
        correlation_id=[1, 2, 3, 4],
        process_id=41,
        thread_id=41,
    ),
    "cuda_sync": columns([61], [80], sync_type=3, correlation_id=4, **on_gpu),
    "environment": columns([20, 60], [20, 60], environment_kind=3, data=[90_000, 250_000], device_id=1),
}
shapes = {"Input Dims": [[8, 16], [16, 4]], "Input type": ["float", "float"]}
cpu = {
    "schemaVersion": 1,
    "baseTimeNanoseconds": BASE,
    "distributedInfo": {"rank": 3, "world_size": 4},
    "deviceProperties": [{"id": 1, "name": "NVIDIA H100 80GB HBM3"}],
    "traceEvents": [
        host("ProfilerStep#5", "user_annotation", 5, 80),
        host("aten::mm", "cpu_op", 10, 10, **shapes),
        host("aten::relu", "cpu_op", 40, 8),
    ],
}
source = Path(sys.argv[1] + ".json")
source.write_text(json.dumps(cpu))
trace.merge_trace_window_into_chrome_trace(source, sys.argv[1], {"columns": window}, trace_name="trace")
source.unlink()
