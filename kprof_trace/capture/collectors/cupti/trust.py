"""Remembers on which driver and torch `kprof doctor` has seen our collector agree with Kineto."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
from pathlib import Path

from kprof_trace.capture.collectors.torch.native import cache

_PREFIX = "engines-agree-"


def is_granted() -> bool:
    """This loads nothing on a machine where no engines were ever found to agree."""
    with contextlib.suppress(OSError, ImportError):
        folder = next(cache.folders())
        return any(name.startswith(_PREFIX) for name in os.listdir(folder)) and _mark().exists()
    return False


def record(*, do_agree: bool) -> None:
    """Raises OSError if the cache cannot be written."""
    if do_agree:
        _mark().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _mark().touch()
    else:
        _mark().unlink(missing_ok=True)


def _mark() -> Path:
    from importlib.metadata import version

    try:
        driver = Path("/proc/driver/nvidia/version").read_text()
    except OSError:  # as under WSL and gVisor. This call does not start the driver
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number := ctypes.c_int()))
        driver = str(number.value)
    versions = repr([driver, version("torch"), version("kprof_trace")])
    return next(cache.folders()) / f"{_PREFIX}{hashlib.sha256(versions.encode()).hexdigest()[:16]}"
