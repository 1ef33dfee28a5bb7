"""What an event is. Its category decides, so every file that keeps categories keeps kinds."""

from __future__ import annotations

from enum import IntFlag


class Kind(IntFlag):
    OTHER = 1
    OPERATOR = 2
    RANGE = 4
    PYTHON = 8
    RUNTIME = 16  # a call into a device's runtime or driver
    KERNEL = 32
    COPY = 64
    MEMSET = 128
    DEVICE_RANGE = 256
    GRAPH = 512  # one replay
    WAIT = 1024  # a device synchronising
    GC = 2048

    WORK = KERNEL | COPY | MEMSET
    ON_DEVICE = WORK | DEVICE_RANGE | GRAPH | WAIT


# The category that we give to events of our own making. Most are Kineto's.
CATEGORY = {
    Kind.OPERATOR: "cpu_op",
    Kind.RANGE: "user_annotation",
    Kind.PYTHON: "python_function",
    Kind.RUNTIME: "cuda_runtime",
    Kind.KERNEL: "kernel",
    Kind.COPY: "gpu_memcpy",
    Kind.MEMSET: "gpu_memset",
    Kind.DEVICE_RANGE: "gpu_user_annotation",
    Kind.GRAPH: "graph_replay",
    Kind.WAIT: "cuda_sync",
    Kind.GC: "python_gc",
}
MTIA_CATEGORY = "mtia_ccp_events"
KIND_OF_CATEGORY = {category: kind for kind, category in CATEGORY.items()} | {
    "cuda_driver": Kind.RUNTIME,
    "tinygrad_runtime": Kind.RUNTIME,
    "mtia_runtime": Kind.RUNTIME,
    "xpu_runtime": Kind.RUNTIME,
    "xpu_driver": Kind.RUNTIME,
    "privateuse1_runtime": Kind.RUNTIME,
    "privateuse1_driver": Kind.RUNTIME,
    MTIA_CATEGORY: Kind.KERNEL,
}
# MTIA puts everything that its device does in one category.
KIND_OF_MTIA_NAME = {"dma_request": Kind.COPY, "event_record": Kind.WAIT, "event_wait": Kind.WAIT}

# Kineto's categories before 2022, and what they are called now.
RENAMED_CATEGORIES = {
    "Operator": "cpu_op",
    "Runtime": "cuda_runtime",
    "Kernel": "kernel",
    "Memcpy": "gpu_memcpy",
    "Memset": "gpu_memset",
}

# Arguments with which we mark what is not a plain measurement.
REPAIRED = "kprof_repaired"
DERIVED = "kprof_derived"
ESTIMATED = "kprof_estimated"
IMPLAUSIBLE = "kprof_implausible"
MARKS = (REPAIRED, DERIVED, ESTIMATED, IMPLAUSIBLE)

FULL_NAME = "full name"  # of a kernel whose name was shortened
REPLAY = "graph replay"  # a number that a graph's slice shares with its entries, unique within a rank
BANDWIDTH = "memory bandwidth (GB/s)"  # of a copy, under Kineto's name
COUNTED_ELSEWHERE = "counted on its operator's longest kernel"  # a value of ESTIMATED

# What `ops=True` adds to each dispatched operator.
OP_NUMBER, OP_INPUTS, OP_OUTPUTS, OP_SCALARS = "op number", "op inputs", "op outputs", "op scalars"
