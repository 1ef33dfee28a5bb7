"""An operator's input tensors, and torch's element types."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

# Each C++ type's name in Python, and its size in bytes.
_DTYPES = {
    "float": ("float32", 4),
    "double": ("float64", 8),
    "c10::Half": ("float16", 2),
    "c10::BFloat16": ("bfloat16", 2),
    "long int": ("int64", 8),
    "long": ("int64", 8),
    "long long": ("int64", 8),
    "int": ("int32", 4),
    "short int": ("int16", 2),
    "short": ("int16", 2),
    "signed char": ("int8", 1),
    "unsigned char": ("uint8", 1),
    "bool": ("bool", 1),
    "c10::complex<float>": ("complex64", 8),
    "c10::complex<double>": ("complex128", 16),
    **{f"c10::Float8_{form}": (f"float8_{form}", 1) for form in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")},
}
_MAX_DIMS = 64


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    item_size: int
    stored: int  # distinct elements: an expanded dimension has only one
    strided: bool  # a sparse tensor is not, and holds far less than its shape says

    @property
    def bytes(self) -> int:
        return self.stored * self.item_size


def dtype_name(cpp_name: str) -> str:
    return _DTYPES.get(cpp_name, (cpp_name.removeprefix("c10::"), 0))[0]


def parse_inputs(dims: Any, types: Any, strides: Any) -> list[Tensor | None]:
    """Return one entry for each input, with None for any that is not a tensor of a known type."""
    if not isinstance(dims, list) or not isinstance(types, list) or len(dims) != len(types):
        return []
    strides = strides if isinstance(strides, list) and len(strides) == len(dims) else [None] * len(dims)
    return [_tensor(*described) for described in zip(dims, types, strides, strict=True)]


def _tensor(shape: Any, cpp_name: Any, strides: Any) -> Tensor | None:
    if not (isinstance(cpp_name, str) and cpp_name in _DTYPES and _is_shape(shape)):
        return None
    has_strides = isinstance(strides, list) and len(strides) == len(shape)
    steps = strides if has_strides else [1] * len(shape)
    stored = math.prod(size if step else min(size, 1) for size, step in zip(shape, steps, strict=True))
    return Tensor(tuple(shape), *_DTYPES[cpp_name], stored, strided=has_strides or strides is None)


def _is_shape(shape: Any) -> bool:
    is_short_list = isinstance(shape, list) and len(shape) <= _MAX_DIMS
    return is_short_list and all(type(size) is int and 0 <= size < 2**63 for size in shape)
