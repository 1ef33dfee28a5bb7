"""How far tinygrad's results are from torch's, and whether rounding explains that."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from kprof_trace.capture.mirror import again

# Of a result's size. tinygrad approximates some functions to a float32's precision, whatever the type.
_TOLERANCES = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_ADDS_UP = re.compile(r"sum|mean|dot|mm|mv|conv|avg_pool|norm|softmax_backward|attention|embedding_dense")
_OF_TERMS = 1e-5  # how far a sum may be off, as a share of what it would be with no negative terms


def judge(operator: Any, arguments: Sequence[Any], pairs: dict[int, tuple[Any, Any]]) -> tuple[float, bool]:
    """Take torch's and tinygrad's value of each result, by its place. Return the largest error, and whether all agree.

    An error is the largest difference over the largest value. But a sum that cancels to nearly nothing keeps the
    rounding errors of its terms, and is measured against those.
    """
    largest, all_agree, unsigned = 0.0, True, None
    for place, (theirs, ours) in pairs.items():
        difference, size = _apart(theirs.cpu().double(), ours.double())
        tolerance = _TOLERANCES.get(theirs.dtype, 0)
        if difference > tolerance * size and tolerance and _ADDS_UP.search(operator._opname):
            unsigned = _without_signs(operator, arguments) if unsigned is None else unsigned
            terms = _size(unsigned[place]) if unsigned else 0
            size = _OF_TERMS * terms / tolerance if difference <= _OF_TERMS * terms else size
        largest = max(largest, difference / size if size and difference < float("inf") else float(difference > 0))
        all_agree &= difference <= tolerance * size
    return largest, all_agree


def _apart(expected: Any, found: Any) -> tuple[float, float]:
    """Return the largest difference, and the size. A NaN or an infinity on one side alone is infinitely far off."""
    is_same = (expected == found) | (expected.isnan() & found.isnan())
    return float((expected - found).abs().nan_to_num(torch.inf, torch.inf).where(~is_same, 0).max()), _size(expected)


def _size(tensor: Any) -> float:
    return float(tensor.double().nan_to_num(0, 0, 0).abs().max())


def _without_signs(operator: Any, arguments: Sequence[Any]) -> list[Any]:
    call = again.call_of(operator, arguments, lambda one: one.abs() if one.is_floating_point() else one.clone())
    return list(pytree.tree_leaves(call())) if call else []
