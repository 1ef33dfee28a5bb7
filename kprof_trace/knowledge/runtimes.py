"""What the calls of CUDA, HIP, Level Zero and other device runtimes do, by their names."""

from __future__ import annotations

import re

from kprof_trace.model.kinds import Trait
from kprof_trace.model.timeline import DeviceKind

# Copies and memsets are left out: one of zero bytes has no device record, and its call does not state its size.
_LAUNCH = re.compile(r"[a-z_]\w*(Launch|InvokeKernel|EnqueueNDRangeKernel)|launch_?[Kk]ernel")
_NO_DEVICE_WORK = re.compile(r"Launch(HostFunc|Attribute|Config)")
_QUEUES_COPY = re.compile(r"\w+Mem(cpy|set)\w*Async")

# Between these two, launches are put into a graph, and nothing runs.
BEGINS_CAPTURE = re.compile(r"\w+StreamBeginCapture")
ENDS_CAPTURE = re.compile(r"\w+StreamEndCapture")
JOINS_STREAMS = re.compile(r"\w+StreamWaitEvent")
INSTANTIATES_GRAPH = re.compile(r"\w+GraphInstantiate")
BUILDS_GRAPH = re.compile(r"\w+(StreamBeginCapture|GraphInstantiate)")
UPDATES_GRAPH = re.compile(r"\w+GraphExecUpdate")
MANAGES_GRAPH = re.compile(r"\w+Graph(Instantiate|Create|Add|Upload|Destroy|ExecDestroy|ExecUpdate)")


def traits_of(call: str) -> Trait:
    if not _LAUNCH.match(call) or _NO_DEVICE_WORK.search(call):
        return Trait.NONE
    return Trait.STARTS_WORK | Trait.STARTS_GRAPH if "GraphLaunch" in call else Trait.STARTS_WORK


def adds_node(call: str) -> bool:
    """Return whether a call that is captured becomes a kernel, a copy or a memset of the graph."""
    return bool(traits_of(call) or _QUEUES_COPY.match(call))


def runs_copy_node(kernel: str) -> bool:
    """Return whether this is a kernel of the driver's own, with which it runs a graph's copy or memset."""
    return is_copy_kernel(kernel) or re.fullmatch(r"mem(cpy|set)\d+(_\w+)?", kernel) is not None


def is_cuda_call(call: str) -> bool:
    return call.startswith("cu")


def is_hip_call(call: str) -> bool:
    return call.startswith("hip")


def is_cuda_or_hip_call(call: str) -> bool:
    return is_cuda_call(call) or is_hip_call(call)


def is_copy_kernel(kernel: str) -> bool:
    """ROCm runs fills, and copies of up to 16 KB (GPU_FORCE_BLIT_COPY_SIZE in its flags.hpp), as its own kernels."""
    return kernel.startswith(("__amd_rocclr_copy", "__amd_rocclr_fill"))


def graph_title(launch: str) -> str:
    """Return the display name of the graph that this call replays."""
    return "HIP graph" if is_hip_call(launch) else "CUDA graph"


def kind_of_device(name: str) -> DeviceKind:
    """Return the kind of a device of which only the name is known, such as "CPU:1" or "NPU:0"."""
    return DeviceKind.CPU if name.partition(":")[0] in ("CPU", "PYTHON", "NPY") else DeviceKind.ACCELERATOR
