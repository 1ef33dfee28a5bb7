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

from kprof_trace.knowledge import operators
from kprof_trace.knowledge.tensors import Tensor
from kprof_trace.model.args import parse_json

Cost = tuple[int | None, int | None]  # bytes and FLOPs
Formula = Callable[[str, list[Any], Sequence[Any]], Cost]  # of the name, the inputs and their concrete values
UNKNOWN: Cost = (None, None)

# Far above any CPU, even in 8 bits and from its caches.
CPU_LIMIT_FLOPS, CPU_LIMIT_BYTES_PER_S = 2e15, 1e14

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
    has_bias = base.lstrip("_").startswith(("add", "badd"))
    operands = inputs[: 3 if has_bias else 2]
    left, right = operands[1:] if has_bias else operands
    dot_products = math.prod(left.shape[:-1]) * (right.shape[-1] if len(right.shape) > 1 else 1)
    outputs = dot_products // left.shape[0] if base == "addbmm" else dot_products  # it sums over the batch
    item_size = 4 if base == "_int_mm" else max(left.item_size, 2)  # 8-bit inputs give wider results
    return _read(operands) + outputs * item_size, 2 * dot_products * left.shape[-1]


def _linear(name: str, inputs: list[Any], _: Sequence[Any]) -> Cost:
    x = inputs[0]
    weights = [tensor for tensor in _tensors(inputs[1:]) if len(tensor.shape) == 2 and tensor.shape[1] == x.shape[-1]]
    weight = weights[-1]
    outputs = math.prod(x.shape[:-1]) * weight.shape[0]
    return x.bytes + weight.bytes + outputs * x.item_size, 2 * outputs * x.shape[-1]


def _convolution(name: str, inputs: list[Any], texts: Sequence[Any]) -> Cost:
    values = [parse_json(text.lower()) for text in texts]
    return (_convolution_backward if name.endswith("backward") else _convolution_forward)(inputs, values)


def _convolution_forward(inputs: list[Any], values: list[Any]) -> Cost:
    x, weight = inputs[:2]
    strides, paddings, dilations, transposed, output_paddings, groups = values[3:9]
    transposed = transposed is True
    sizes = []
    for axis, (size, kernel) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        # A setting with one value stands for every axis.
        stride, padding, dilation, extra = (
            int(setting[axis % len(setting)]) for setting in (strides, paddings, dilations, output_paddings)
        )
        reach = dilation * (kernel - 1) + 1 - 2 * padding
        sizes.append((size - 1) * stride + reach + extra if transposed else (size - reach) // stride + 1)
    channels = weight.shape[1] * int(groups) if transposed else weight.shape[0]
    written = x.shape[0] * channels * math.prod(sizes) * x.item_size
    positions = math.prod(x.shape[2:] if transposed else sizes)
    return _read(inputs[:3]) + written, 2 * x.shape[0] * positions * math.prod(weight.shape)


def _convolution_backward(inputs: list[Any], values: list[Any]) -> Cost:
    gradient, x, weight = inputs[:3]
    transposed = values[7] is True
    wanted = [tensor for tensor, flag in zip((x, weight), values[10], strict=False) if flag]
    positions = math.prod((x if transposed else gradient).shape[2:])
    return _read(inputs[:3]) + _read(wanted), 2 * x.shape[0] * positions * math.prod(weight.shape) * len(wanted)


def _attention(name: str, inputs: list[Any], _: Sequence[Any]) -> Cost:
    """A causal mask is not discounted. The backward pass computes the scores again."""
    backward = name.endswith("backward")
    query, key, value = inputs[1:4] if backward else inputs[:3]
    rows, key_width, value_width = math.prod(query.shape[:-1]), query.shape[-1], value.shape[-1]
    operands, output = _read([query, key, value]), rows * value_width * query.item_size
    widths = 3 * key_width + 2 * value_width if backward else key_width + value_width
    return (operands + output) * (2 if backward else 1), 2 * rows * key.shape[-2] * widths


def _elementwise(name: str, inputs: list[Any], _: Sequence[Any]) -> Cost:
    base = operators.base_name(name)
    count = 1 if base in operators.UNARY else 2 if base in operators.BINARY else 3
    operands = _tensors(inputs[:count])
    shapes = itertools.zip_longest(*(tensor.shape[::-1] for tensor in operands), fillvalue=1)
    elements = math.prod(max(sizes) if min(sizes) else 0 for sizes in shapes)
    # A scalar does not widen the result, and is not worth counting beside a tensor.
    main = [tensor for tensor in operands if tensor.shape] or operands
    widest = max(tensor.item_size for tensor in main)
    item_size = operands[0].item_size if name.endswith("_") else 1 if base in operators.COMPARISONS else widest
    return _read(main) + elements * item_size, None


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
