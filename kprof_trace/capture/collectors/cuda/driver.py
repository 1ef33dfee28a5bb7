"""The few calls that we make to the CUDA driver, through cuda-python's bindings."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import uuid
from collections.abc import Iterator
from typing import Any

from kprof_trace.model import args
from kprof_trace.model.timeline import Device
from kprof_trace.model.tracks import gpu_name

_HANDLE_NAMES = ("cuda_stream", "native_handle", "ptr")  # of torch.cuda.Stream, torch.Stream and CuPy


class CudaError(RuntimeError):
    pass


def is_loaded() -> bool:
    """Whether the job has loaded the driver. If not, no GPU is in use, and the bindings need not be imported."""
    try:
        ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return "cuda.bindings.driver" in sys.modules
    return True


class Driver:
    """The loaded driver. Making one raises ImportError without the bindings, and RuntimeError without a driver."""

    def __init__(self) -> None:
        from cuda.bindings import driver

        self.api: Any = driver

    def call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self.api, name)(*arguments)
        if int(status):
            raise CudaError(f"{name} gave {getattr(status, 'name', status)}")
        return results[0] if len(results) == 1 else results

    def is_done(self, event: Any) -> bool:
        (status,) = self.api.cuEventQuery(event)
        if status not in (self.api.CUresult.CUDA_SUCCESS, self.api.CUresult.CUDA_ERROR_NOT_READY):
            raise CudaError(f"cuEventQuery gave {status.name}")
        return not int(status)

    def is_capturing(self, stream: int) -> bool:
        status, state = self.api.cuStreamIsCapturing(stream)
        return bool(int(status) or int(state))  # the default stream gives an error while another is captured

    def ordinals_in_use(self) -> list[int]:
        """List the GPUs whose primary context exists. Nothing here makes one, or starts the driver."""
        status, count = self.api.cuDeviceGetCount()
        return [ordinal for ordinal in range(0 if int(status) else count) if self._has_context(ordinal)]

    def _has_context(self, ordinal: int) -> bool:
        return bool(self.call("cuDevicePrimaryCtxGetState", self.call("cuDeviceGet", ordinal))[1])

    def describe(self, ordinal: int) -> Device:
        handle = self.call("cuDeviceGet", ordinal)

        def attribute(name: str) -> int:
            key = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(self.call("cuDeviceGetAttribute", key, handle))

        model = self.call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode(errors="replace")
        identifier = uuid.UUID(bytes=bytes(self.call("cuDeviceGetUuid", handle).bytes))
        properties = {"name": model, "uuid": f"GPU-{identifier}", "multiprocessors": attribute("MULTIPROCESSOR_COUNT")}
        # The clock is in kHz and the bus in bits, and memory moves data on both edges.
        peak = 2 * attribute("MEMORY_CLOCK_RATE") * 1000 * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
        return Device(gpu_name(ordinal), model, args.to_json(properties), peak or None)

    def context_of(self, stream: Any) -> tuple[int, Any]:
        """Return a stream's handle and context. It may be torch's, CuPy's, cuda.core's, a CUstream or a number."""
        if hasattr(stream, "__cuda_stream__"):
            described = stream.__cuda_stream__
            handle = int((described() if callable(described) else described)[1])
        else:
            handle = int(next((getattr(stream, name) for name in _HANDLE_NAMES if hasattr(stream, name)), stream))
        ordinal = getattr(stream, "device_index", None)
        # Every GPU's default stream is 0, and this thread may have another context, or none yet.
        if not handle and ordinal is not None and self._has_context(ordinal):
            return handle, self.primary_context(ordinal)
        return handle, self.call("cuStreamGetCtx", handle)

    def primary_context(self, ordinal: int) -> Any:
        """Return a GPU's primary context. It must exist already, or this would make it."""
        device = self.call("cuDeviceGet", ordinal)
        context = self.call("cuDevicePrimaryCtxRetain", device)
        self.call("cuDevicePrimaryCtxRelease", device)
        return context

    @contextlib.contextmanager
    def inside(self, context: Any) -> Iterator[None]:
        """Make a context current. The relaxed mode keeps our waits from spoiling a capture on another stream."""
        self.call("cuCtxPushCurrent", context)
        try:
            mode = self.call(
                "cuThreadExchangeStreamCaptureMode", self.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            )
            try:
                yield
            finally:
                self.call("cuThreadExchangeStreamCaptureMode", mode)
        finally:
            self.call("cuCtxPopCurrent")
