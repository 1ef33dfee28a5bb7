"""The few calls that we make to the CUDA driver, through cuda-python's bindings."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from kprof_trace.capture.collectors.cuda import devices
from kprof_trace.capture.collectors.cuda.devices import CudaError

_HANDLE_NAMES = ("cuda_stream", "native_handle", "ptr")  # of torch.cuda.Stream, torch.Stream and CuPy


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

    def context_of(self, stream: Any) -> tuple[int, Any]:
        """Return a stream's handle and context. It may be torch's, CuPy's, cuda.core's, a CUstream or a number."""
        if hasattr(stream, "__cuda_stream__"):
            described = stream.__cuda_stream__
            handle = int((described() if callable(described) else described)[1])
        else:
            handle = int(next((getattr(stream, name) for name in _HANDLE_NAMES if hasattr(stream, name)), stream))
        ordinal = getattr(stream, "device_index", None)
        # Every GPU's default stream is 0, and this thread may have another context, or none yet.
        if not handle and ordinal is not None and ordinal in devices.in_use():
            return handle, self.primary_context(ordinal)
        return handle, self.call("cuStreamGetCtx", handle)

    def primary_context(self, ordinal: int) -> Any:
        return self.api.CUcontext(devices.primary_context(ordinal))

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
