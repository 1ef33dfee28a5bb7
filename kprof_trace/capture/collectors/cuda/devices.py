"""Asks the driver about the job's GPUs, with no need for its bindings. Nothing here starts it, or makes a context."""

from __future__ import annotations

import contextlib
import ctypes
import os
import uuid
from typing import Any

from kprof_trace.model import args
from kprof_trace.model.timeline import Device
from kprof_trace.model.tracks import gpu_name

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's
# Members of CUdevice_attribute.
_MULTIPROCESSORS, _MEMORY_KHZ, _BUS_BITS, _MAJOR, _MINOR = 16, 36, 37, 75, 76


class CudaError(RuntimeError):
    pass


def may_be_present() -> bool:
    return any(map(os.path.exists, _DRIVER_FILES))


def library() -> ctypes.CDLL:
    """Raises OSError if the job has not loaded the driver."""
    return ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)


def count() -> int:
    """Return how many GPUs the job can see, or 0 until it has started the driver."""
    with contextlib.suppress(OSError, CudaError):
        return int(_get("cuDeviceGetCount", ctypes.c_int()).value)
    return 0


def in_use() -> list[int]:
    """List the GPUs whose primary context exists."""
    found = []
    for ordinal in range(count()):
        flags, is_active = ctypes.c_uint(), ctypes.c_int()
        _call("cuDevicePrimaryCtxGetState", _handle(ordinal), ctypes.byref(flags), ctypes.byref(is_active))
        found += [ordinal] * bool(is_active.value)
    return found


def describe(ordinal: int) -> Device:
    """The properties have the names that Kineto gives them."""
    handle = _handle(ordinal)

    def attribute(number: int) -> int:
        return int(_get("cuDeviceGetAttribute", ctypes.c_int(), number, handle).value)

    model = _get("cuDeviceGetName", ctypes.create_string_buffer(256), 256, handle).value.decode(errors="replace")
    identifier = uuid.UUID(bytes=_get("cuDeviceGetUuid_v2", ctypes.create_string_buffer(16), handle).raw)
    properties = {
        "name": model,
        "uuid": f"GPU-{identifier}",
        "totalGlobalMem": _get("cuDeviceTotalMem_v2", ctypes.c_size_t(), handle).value,
        "computeMajor": attribute(_MAJOR),
        "computeMinor": attribute(_MINOR),
        "numSms": attribute(_MULTIPROCESSORS),
        "multiprocessors": attribute(_MULTIPROCESSORS),
    }
    peak = 2 * attribute(_MEMORY_KHZ) * 1000 * attribute(_BUS_BITS) / 8  # memory moves data on both edges of its clock
    return Device(gpu_name(ordinal), model, args.to_json(properties), peak or None)


def primary_context(ordinal: int) -> int:
    """It must exist already, or this would make it."""
    context = _get("cuDevicePrimaryCtxRetain", ctypes.c_void_p(), _handle(ordinal))
    _call("cuDevicePrimaryCtxRelease_v2", _handle(ordinal))
    return int(context.value)


def contexts() -> set[int]:
    """Return the primary contexts that exist, and this thread's own."""
    own = _get("cuCtxGetCurrent", ctypes.c_void_p()).value if count() else None
    return {*map(primary_context, in_use()), *filter(None, [own])}


def synchronize(context: int) -> None:
    _call("cuCtxPushCurrent_v2", ctypes.c_void_p(context))
    try:
        _call("cuCtxSynchronize")
    finally:
        library().cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


def _handle(ordinal: int) -> int:
    return int(_get("cuDeviceGet", ctypes.c_int(), ordinal).value)


def _get(name: str, result: Any, *arguments: Any) -> Any:
    _call(name, ctypes.byref(result), *arguments)
    return result


def _call(name: str, *arguments: Any) -> None:
    driver = library()
    if status := driver[name](*arguments):
        driver.cuGetErrorName(status, ctypes.byref(text := ctypes.c_char_p()))
        raise CudaError(f"{name} gave {(text.value or b'').decode() or status}")
