"""Bytes and FLOPs of one operator call, from its name and its inputs' shapes.

Bytes are the least that must move: each input read once and each output written once. FLOPs count
a multiply and an add as two, as `torch.utils.flop_counter` does, and only for matrix products.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from kprof_trace.knowledge.tensors import Tensor
from kprof_trace.model import operators
from kprof_trace.model.args import parse_json

Cost = tuple[int | None, int | None]  # bytes and FLOPs
Formula = Callable[[str, list[Any], Sequence[Any]], Cost]  # of the name, the inputs and their concrete values
UNKNOWN: Cost = (None, None)

_GEMM_NAME = re.compile(r"gemm_m(\d{1,12})n(\d{1,12})k(\d{1,12})")
_FUSED_LINEARS = ("mkldnn::_linear_pointwise", "mkl::_mkl_linear")


def formula_for(name: str) -> Formula | None:
    base = operators.base_name(name)
    if operators.COMPILED_KERNEL.match(name):
        return _compiled
    if operators.ATTENTION.match(base):
        return _attention
    if name in _FUSED_LINEARS:
        return _linear
    return next((formula for names, formula in _FORMULAS if base in names), None)


def needs_values(name: str) -> bool:
    return operators.base_name(name) in operators.CONVOLUTIONS


def cost(name: str, inputs: list[Tensor | None], values: Any) -> Cost:
    formula = formula_for(name)
    try:
        size, flops = formula(name, inputs, values) if formula else UNKNOWN
    except (LookupError, AttributeError, TypeError, ValueError, ZeroDivisionError):  # a form that we do not know
        return UNKNOWN
    return _fitting(size), _fitting(flops)


def _fitting(amount: int | None) -> int | None:
    return amount if isinstance(amount, int) and 0 <= amount < 2**63 else None


def _tensors(inputs: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in inputs if tensor is not None]


def _read(inputs: Sequence[Tensor | None]) -> int:
    return sum(tensor.bytes for tensor in _tensors(inputs))


def _compiled(name: str, inputs: list[Any], _: Sequence[Any]) -> Cost:
    """A generated kernel is given its outputs too. One that slices or gathers reads less than this."""
    sizes = _GEMM_NAME.search(name)
    return _read(inputs) or None, 2 * math.prod(map(int, sizes.groups())) if sizes else None


def _matmul(name: str, inputs: list[Any], _: Sequence[Any]) -> Cost:
    base = operators.base_name(name)
    first = int(base.lstrip("_").startswith(("add", "badd")))
    left, right = inputs[first : first + 2]
    outputs = math.prod(left.shape[:-1]) * (right.shape[-1] if len(right.shape) > 1 else 1)
    written = (
        outputs // (left.shape[0] if base == "addbmm" else 1) * (4 if base == "_int_mm" else max(left.item_size, 2))
    )
    return _read(inputs[: first + 2]) + written, 2 * outputs * left.shape[-1]


def _linear(name: str, inputs: list[Any], _: Sequence[Any]) -> Cost:
    x = inputs[0]
    weights = [tensor for tensor in _tensors(inputs[1:]) if len(tensor.shape) == 2 and tensor.shape[1] == x.shape[-1]]
    weight = weights[-1]
    outputs = math.prod(x.shape[:-1]) * weight.shape[0]
    return x.bytes + weight.bytes + outputs * x.item_size, 2 * outputs * x.shape[-1]


def _convolution(name: str, inputs: list[Any], texts: Sequence[Any]) -> Cost:
    values = [parse_json(text.lower()) for text in texts]
    if name.endswith("backward"):
        gradient, x, weight = inputs[:3]
        wanted = [bool(flag) for flag in values[10]]
        positions = math.prod((x if values[7] is True else gradient).shape[2:])
        written = x.bytes * wanted[0] + weight.bytes * wanted[1]
        return _read(inputs[:3]) + written, 2 * x.shape[0] * positions * math.prod(weight.shape) * sum(wanted[:2])
    x, weight = inputs[:2]
    transposed, groups = values[6] is True, int(values[8])
    sizes = []
    for axis, (size, kernel) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        stride, padding, dilation, extra = (int(values[index][axis % len(values[index])]) for index in (3, 4, 5, 7))
        reach = dilation * (kernel - 1) + 1 - 2 * padding
        sizes.append((size - 1) * stride + reach + extra if transposed else (size - reach) // stride + 1)
    channels = weight.shape[1] * groups if transposed else weight.shape[0]
    written = x.shape[0] * channels * math.prod(sizes) * x.item_size
    return _read(inputs[:3]) + written, 2 * x.shape[0] * math.prod(x.shape[2:] if transposed else sizes) * math.prod(
        weight.shape
    )


def _attention(name: str, inputs: list[Any], _: Sequence[Any]) -> Cost:
    """A causal mask is not discounted. The backward pass computes the scores again."""
    backward = name.endswith("backward")
    query, key, value = inputs[backward : backward + 3]
    rows, key_width, value_width = math.prod(query.shape[:-1]), query.shape[-1], value.shape[-1]
    operands, output = _read([query, key, value]), rows * value_width * query.item_size
    widths = 3 * key_width + 2 * value_width if backward else key_width + value_width
    return (operands + output) * (1 + backward), 2 * rows * key.shape[-2] * widths


def _elementwise(name: str, inputs: list[Any], _: Sequence[Any]) -> Cost:
    base = operators.base_name(name)
    count = 1 if base in operators.UNARY else 2 if base in operators.BINARY else 3
    operands = _tensors(inputs[:count])
    shapes = itertools.zip_longest(*(tensor.shape[::-1] for tensor in operands), fillvalue=1)
    elements = math.prod(max(sizes) if min(sizes) else 0 for sizes in shapes)
    # A scalar does not widen the result.
    widest = max(tensor.item_size for tensor in [tensor for tensor in operands if tensor.shape] or operands)
    item_size = operands[0].item_size if name.endswith("_") else 1 if base in operators.COMPARISONS else widest
    return _read([tensor for tensor in operands if tensor.shape] or operands) + elements * item_size, None


def _copy(name: str, inputs: list[Any], _: Sequence[Any]) -> Cost:
    return inputs[0].bytes + (inputs[1].bytes if name == "aten::copy_" else 0), None


def _reduction(name: str, inputs: list[Any], _: Sequence[Any]) -> Cost:
    return inputs[0].bytes, None  # the result is small beside that


def _norm(name: str, inputs: list[Any], _: Sequence[Any]) -> Cost:
    return _read(inputs) + inputs[0].bytes, None


_FORMULAS: list[tuple[Any, Formula]] = [
    (operators.MATMULS, _matmul),
    (operators.CONVOLUTIONS, _convolution),
    (operators.UNARY | operators.BINARY | operators.TERNARY, _elementwise),
    (("copy", "fill", "zero"), _copy),
    (operators.REDUCTIONS, _reduction),
    (operators.NORMS, _norm),
]
