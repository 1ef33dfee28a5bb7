"""The kinds and traits of events. A reader sets them once, and every later stage relies on them."""

from __future__ import annotations

from enum import IntFlag

import numpy as np


class Kind(IntFlag):
    """An event has exactly one. The values are saved in files, so they never change."""

    OTHER = 1
    OPERATOR = 2  # a framework's operation, on the host
    RANGE = 4  # a span that the program named
    PYTHON = 8  # a Python frame
    RUNTIME = 16  # a call into a device's runtime or driver
    KERNEL = 32
    COPY = 64
    MEMSET = 128
    DEVICE_RANGE = 256
    GRAPH = 512  # one replay of a CUDA or HIP graph
    WAIT = 1024  # a device or a stream synchronising
    GC = 2048
    MODULE = 4096  # one call of a layer of a model
    LINE = 8192  # an interval in which a thread was on one line of the user's code

    DEVICE_WORK = KERNEL | COPY | MEMSET
    ON_DEVICE = DEVICE_WORK | DEVICE_RANGE | GRAPH | WAIT


KIND_COUNT = len(Kind)
FLAGS = np.uint32  # the type of a column of kinds or of traits


class Trait(IntFlag):
    """Further properties of an event, which may have any number of them. The values are saved in files too."""

    NONE = 0
    STEP = 1  # it spans one step
    BACKWARD = 2  # it runs a node of a backward pass
    COMPILED_GRAPH = 4  # it runs a compiled graph
    COMPILING = 8  # a compiler runs in it, so its operators are traced and not computed
    COLLECTIVE_CALL = 16  # a range in which the host runs or issues a collective
    STARTS_WORK = 32  # a runtime call for which the device should have a record
    STARTS_GRAPH = 64  # a runtime call that replays a graph
    LAUNCHED_EARLIER = 128  # device work whose launch came before the capture began
    IMPLAUSIBLE = 256  # its duration is wrong, and stays out of every figure
    ESTIMATED = 512  # its bytes and FLOPs are not measured
    COST_ELSEWHERE = 1024  # in format version 1: its operator's bytes and FLOPs are all on another kernel
    ALL_TO_ALL = 2048  # the host's call of an all-to-all, or a kernel of sends and receives that it launched
    WHOLE_GRAPH = 4096  # device work that stands for a whole replay, whose kernels were not recorded
    ASIDE = 8192  # it is not part of the job's own run, such as a mirrored kernel
    STEPS_INFERRED = 16384  # on every event of a part whose steps were inferred from its kernels
    LEFT_OPEN = 1 << 15  # it was still running when it was saved
    LOADS_INPUT = 1 << 16  # a range or an operator in which the job fetches a batch
    DATALOADER = 1 << 17  # a range of torch's DataLoader
    FROM_WORKERS = 1 << 18  # a DataLoader's range that receives its batch from worker processes
    OPTIMIZER_STEP = 1 << 19
    JIT_CALL = 1 << 20  # a call of a function that JAX has compiled
    CALLBACK = 1 << 21  # an operator of XLA's that runs the user's Python
    AWAITS_RESULT = 1 << 22  # a Python frame in which JAX may wait for an array
    START_UP = 1 << 23  # something that a process does once, such as importing a module or loading a kernel's code
    PROFILER_STALL = 1 << 24  # the profiler held up a thread, as it does to get or to empty a buffer
    QUEUE_FULL = 1 << 25  # a launch waited for room in the driver's queue
    AWAITS_REQUESTS = 1 << 26  # a range or a frame in which a server waits for requests
    SERVES = 1 << 27  # a range in which a server runs its model, or a frame of a server's library
    BLOCKS = 1 << 28  # a Python frame that waits for a socket, a queue, a lock or a thread
    CHECKS_GUARDS = 1 << 29  # torch.compile looks for a compiled version of a function that fits a call
    COMPILED_BACKWARD = 1 << 30  # the node of a backward pass that runs one of torch.compile's graphs
    CAN_FUSE = 1 << 31  # the step of an optimizer that torch has a fused form of


# The category shown for events that we create. Users filter by these, so they must not change.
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
    Kind.MODULE: "module",
    Kind.LINE: "python_line",
}
SAMPLE_CATEGORY = "python_sample"
USUAL_CATEGORIES = {*CATEGORY.values(), SAMPLE_CATEGORY, "counter", "overhead", "cuda_driver", "cpu_instant_event"}
