"""Asks the driver what the nodes of a graph are, while that is being captured."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from kprof_trace.capture.collectors.cuda.devices import CudaError
from kprof_trace.capture.collectors.cuda.driver import Driver


class GraphNode(NamedTuple):
    does_work: bool  # it is a kernel, a copy or a memset, unlike an event or an allocation
    is_kernel: bool = False
    kernel: str = ""  # empty with a driver before CUDA 12.3
    grid: tuple[int, ...] = ()


def functions() -> tuple[Any, Any]:
    """Return the driver's C functions that give a stream's capture, and a graph's nodes."""
    library = ctypes.CDLL("libcuda.so.1")
    return library.cuStreamGetCaptureInfo_v2, library.cuGraphGetNodes


def of_capture(driver: Driver, stream: int, demangle: Callable[[str], str]) -> list[GraphNode]:
    """Return the nodes so far, or none if an error has spoilt the capture."""
    status, found = ctypes.c_int(), ctypes.c_void_p()
    # The bindings would also ask for the stream's dependencies, and read their arrays unchecked.
    error = functions()[0](ctypes.c_void_p(stream), ctypes.byref(status), None, ctypes.byref(found), None, None)
    if error or status.value != driver.api.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        return []
    graph = found.value
    _, count = driver.call("cuGraphGetNodes", graph, 0)
    types = driver.api.CUgraphNodeType

    @cache
    def name_of(function: int) -> str:
        try:
            return demangle(driver.call("cuFuncGetName", function).decode(errors="replace"))
        except RuntimeError:
            return ""

    def describe(node: Any) -> GraphNode:
        kind = driver.call("cuGraphNodeGetType", node)
        if kind != types.CU_GRAPH_NODE_TYPE_KERNEL:
            return GraphNode(kind in (types.CU_GRAPH_NODE_TYPE_MEMCPY, types.CU_GRAPH_NODE_TYPE_MEMSET))
        try:
            launch = driver.call("cuGraphKernelNodeGetParams", node)
        except CudaError:
            return GraphNode(True, True)
        name = name_of(int(launch.func)) if int(launch.func) else ""
        return GraphNode(True, True, name, (launch.gridDimX, launch.gridDimY, launch.gridDimZ))

    return list(map(describe, driver.call("cuGraphGetNodes", graph, count)[0])) if count else []
