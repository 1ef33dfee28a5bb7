"""Reads the errors of torch's allocators."""

from __future__ import annotations

import re
from typing import NamedTuple

_OUT_OF_MEMORY = re.compile(
    r"MemoryError|^[\w.]*(Runtime|Accelerator)Error: .*(out of memory|can't allocate memory|bad_alloc|ALLOC_FAILED)",
    re.MULTILINE,
)
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_SIZE = rf"(\d{{1,20}}(?:\.\d{{1,9}})?) ({'|'.join(_UNITS)})"
_FIGURES = (
    f"[Tt]ried to allocate {_SIZE}",
    f"{_SIZE} is allocated by PyTorch",
    f"{_SIZE} is reserved by PyTorch but unallocated",
    f"of which {_SIZE} is free",
    f"total capac[it]+y of {_SIZE}",  # older versions misspell it
    f"{_SIZE} allowed",
)


class Stated(NamedTuple):
    """The figures in an error, which are rounded."""

    asked: int | None
    allocated: int | None
    cached: int | None  # reserved, but not allocated
    device_free: int | None
    capacity: int | None
    usable: int | None  # it is stated if the job has set a limit


def is_out_of_memory(error: str) -> bool:
    return _OUT_OF_MEMORY.search(error) is not None


def without_figures(error: str) -> str:
    """Leave off the allocator's state and torch's advice, which follow the size that was asked for."""
    return re.sub(r" GPU \d+ has a total capac.*", "", error)


def figures_in(error: str) -> Stated:
    found = (re.search(pattern, error) for pattern in _FIGURES)
    return Stated(*(round(float(one[1]) * _UNITS[one[2]]) if one else None for one in found))
