"""An operator's input tensors, and torch's element types."""

from __future__ import annotations

import functools
import math
import re
from typing import Any, NamedTuple

from kprof_trace.model.args import parse_json

_FLOAT8 = ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")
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
    "c10::Float4_e2m1fn_x2": ("float4_e2m1fn_x2", 1),  # an element holds two numbers
    **{f"c10::Float8_{form}": (f"float8_{form}", 1) for form in _FLOAT8},
}
# A collective names its type as c10::ScalarType does.
_SCALAR_TYPE_SIZES = {"Byte": 1, "Char": 1, "Bool": 1, "Short": 2, "Int": 4, "Long": 8, "Float": 4, "Double": 8}
_SCALAR_TYPE_SIZES |= {"ComplexFloat": 8, "ComplexDouble": 16}
# The kernels for lists of tensors are templates over their type, or over its size alone.
_TYPE_IN_KERNEL = re.compile(
    r"(?:CatArrayBatchedCopy\w*|Functor)<(?:[\w:() ]*OpaqueType<(\d)u?>|((?:c10::)?\w+))\s*[,>]"
)
_LIST = "TensorList"
_MAX_DIMS = 64


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    item_size: int
    stored: int  # distinct elements: an expanded dimension has only one
    strided: bool  # false for a sparse tensor, which stores far less than its shape implies

    @property
    def bytes(self) -> int:
        return self.stored * self.item_size

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class TensorList(NamedTuple):
    """A list of tensors. torch records no dtype for it, and no shapes if it has over 30 tensors."""

    shapes: tuple[tuple[int, ...], ...]

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))


Input = Tensor | TensorList | None


def dtype_name(cpp_name: str) -> str:
    return _DTYPES.get(cpp_name, (cpp_name.removeprefix("c10::"), 0))[0]


def item_size_of(scalar_type: str) -> int:
    """Return the size in bytes of a scalar type such as "Float" or "BFloat16", or 0 if it is unknown."""
    return _SCALAR_TYPE_SIZES.get(scalar_type) or _DTYPES.get(f"c10::{scalar_type}", ("", 0))[1]


def item_size_in_kernel(name: str) -> int:
    """Return the element size in the name of a cat or foreach kernel, or 0."""
    found = _TYPE_IN_KERNEL.search(name)
    return 0 if found is None else int(found[1]) if found[1] else _DTYPES.get(found[2], ("", 0))[1]


def parse_inputs(dims: Any, types: Any, strides: Any) -> list[Input]:
    """Return one entry for each input, with None for any that is not a tensor of a known type or a list of tensors."""
    if not isinstance(dims, list) or not isinstance(types, list) or len(dims) != len(types):
        return []
    strides = strides if isinstance(strides, list) and len(strides) == len(dims) else [None] * len(dims)
    return [_input(*described) for described in zip(dims, types, strides, strict=True)]


@functools.lru_cache(1 << 15)  # ranks repeat each other's shapes
def shapes_in(listed: str) -> tuple[tuple[int, ...], ...]:
    """Parse an operator's recorded shapes. An input that is no tensor has an empty one."""
    dims = parse_json(listed or "null")
    return tuple(_shape(sizes) or () for sizes in dims) if isinstance(dims, list) else ()


def format_inputs(dims: Any, types: Any) -> str | None:
    """Format an operator's tensors as "float32[8,16], float32[16,4]". Return None if they were not recorded."""
    if not isinstance(dims, list):
        return None
    types = types if isinstance(types, list) and len(types) == len(dims) else [""] * len(dims)
    formatted = []
    for sizes, cpp_name in zip(dims, map(str, types), strict=True):
        if cpp_name == _LIST:
            shapes = [_format_shape(_shape(one) or ()) for one in sizes] if isinstance(sizes, list) else []
            formatted.append(f"[{', '.join(shapes)}]" if 0 < len(shapes) <= 4 else _format_long_list(sizes))
        elif (shape := _shape(sizes)) or cpp_name in _DTYPES:
            formatted.append(dtype_name(cpp_name) + _format_shape(shape or ()))
    return ", ".join(formatted)


def _format_shape(shape: tuple[int, ...]) -> str:
    return f"[{','.join(map(str, shape))}]"


def _format_long_list(sizes: Any) -> str:
    found = _input(sizes, _LIST, None)
    is_known = isinstance(found, TensorList) and found.shapes
    return f"[{len(sizes)} tensors of {found.elements} elements]" if found and is_known else "[tensors]"


def _input(sizes: Any, cpp_name: Any, strides: Any) -> Input:
    if cpp_name == _LIST and isinstance(sizes, list):
        shapes = [shape for shape in map(_shape, sizes) if shape is not None]
        return TensorList(tuple(shapes)) if len(shapes) == len(sizes) else None
    shape = _shape(sizes)
    if not isinstance(cpp_name, str) or cpp_name not in _DTYPES or shape is None:
        return None
    has_strides = isinstance(strides, list) and len(strides) == len(shape)
    steps = strides if has_strides else [1] * len(shape)
    stored = math.prod(size if step else min(size, 1) for size, step in zip(shape, steps, strict=True))
    return Tensor(shape, *_DTYPES[cpp_name], stored, strided=has_strides or strides is None)


def _shape(sizes: Any) -> tuple[int, ...] | None:
    """Parse a shape. Whole floats are accepted, since a tool may have rewritten 512 as 512.0."""
    if not isinstance(sizes, list) or len(sizes) > _MAX_DIMS:
        return None
    is_whole = all(type(size) in (int, float) and 0 <= size < 2**63 and size % 1 == 0 for size in sizes)
    return tuple(map(int, sizes)) if is_whole else None
