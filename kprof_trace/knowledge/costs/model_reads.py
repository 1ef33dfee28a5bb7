"""The bytes of a language model's weights, and of its cache of keys and values, that an operator reads."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from kprof_trace.knowledge import operators
from kprof_trace.knowledge.categories import Category
from kprof_trace.knowledge.tensors import Input, Tensor

_WRITES_CACHE = re.compile("(reshape|concat)_and_cache|store_(kv_?)?cache|set_kv_buffer")
# Inductor turns the product for a single token into a reduction.
_REDUCES_PRODUCT = re.compile(r"triton_(red|per)_(?!.*(embedding|index)).*_(add)?mm(_|$)")
_AFTER_A_BIAS = {"addmm", "_addmm_activation", "baddbmm", "addmv"}


class Reads(NamedTuple):
    """An operator that says nothing of a figure has -1 for it."""

    weights: int = -1
    cache: int = -1
    # A server's attention is given its whole pool of cache, or none of it. So what it reads follows from the size of a
    # token in one layer, which the operator that stores it shows best, and otherwise the new keys and values.
    stored_per_token: int = -1
    attended_per_token: int = -1


def of_call(operator: str, category: Category, inputs: Sequence[Input], is_decoding: bool) -> Reads:
    base, tensors = operators.base_name(operator), [one for one in inputs if isinstance(one, Tensor)]
    if _WRITES_CACHE.search(operator) and len(tensors) > 2:
        return Reads(stored_per_token=_per_token(tensors[:2], tensors[2].item_size))
    if category is Category.ATTENTION and len(tensors) > 2:
        query, *cached = tensors[:3]
        if base:
            return Reads(cache=sum(tensor.bytes for tensor in cached))
        are_new = all(len(tensor.shape) == 3 and tensor.shape[0] == query.shape[0] for tensor in tensors[:3])
        return Reads(attended_per_token=_per_token(cached, cached[0].item_size)) if are_new else Reads()
    if base in operators.MATMULS | operators.PACKED_MATMULS | {"linear", "matmul"}:
        position = (base in _AFTER_A_BIAS) + (not base.endswith("mv"))
        if position >= len(inputs) or not isinstance(operand := inputs[position], Tensor):
            return Reads()
        first = inputs[position - 1]
        if is_decoding and len(operand.shape) == 2 and isinstance(first, Tensor) and len(first.shape) == 2:
            operand = max(operand, first, key=lambda tensor: tensor.bytes)  # the weight may be on the left
        # A batch of different matrices is attention by hand. One matrix that is expanded to a batch is a weight.
        is_batch = len(operand.shape) > 2 and operand.stored == operand.elements
        return Reads(weights=0, cache=operand.bytes) if is_batch else Reads(weights=operand.bytes)
    if is_decoding and not base and (category is Category.MATMUL or _REDUCES_PRODUCT.match(operator)):
        return Reads(weights=_weight_among([tensor for tensor in tensors if len(tensor.shape) > 1]))
    return Reads()


def _weight_among(matrices: Sequence[Tensor]) -> int:
    """With few tokens, the weight is the largest input, unless that has a row for each token.

    A stack of experts has three dimensions, and nothing shows how many of them are read.
    """
    largest = max(matrices, key=lambda tensor: tensor.bytes, default=None)
    if largest is None or len(largest.shape) > 2 or largest.shape[0] == min(tensor.shape[0] for tensor in matrices):
        return -1
    return largest.bytes


def _per_token(tensors: Sequence[Tensor], item_size: int) -> int:
    if not all(tensor.shape and tensor.shape[0] for tensor in tensors):
        return -1
    return sum(tensor.elements // tensor.shape[0] for tensor in tensors) * item_size
