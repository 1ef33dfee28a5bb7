"""Has glibc keep the memory of large tensors, whose pages it would otherwise give back and fault in again."""

from __future__ import annotations

import ctypes
import os
import platform

from kprof_trace.tuning.edits import Edit
from kprof_trace.tuning.fixes.fix import Fix
from kprof_trace.tuning.protocol import Facts

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
_KEPT_BYTES = 2_000_000_000


class Malloc(Fix):
    id = "malloc"
    title = "Have the C library keep freed memory"
    does_nothing = "the C library is not glibc, or is set up that way already"

    @classmethod
    def is_promising(cls, job: Facts) -> bool:
        return not job.on_gpu

    def at_start(self) -> None:
        if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_MAX_" not in os.environ:
            library = ctypes.CDLL(None)
            library.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
            library.mallopt(_M_MMAP_MAX, 0)
            self.edits.append(Edit(f"export MALLOC_TRIM_THRESHOLD_={_KEPT_BYTES} MALLOC_MMAP_MAX_=0"))
