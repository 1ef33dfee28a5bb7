"""Estimates the cost of operators, once for each distinct call."""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kprof_trace.knowledge import costs as formulas
from kprof_trace.knowledge import tensors
from kprof_trace.knowledge.tensors import Tensor, TensorList
from kprof_trace.model.args import parse_json
from kprof_trace.model.columns import (
    Amounts,
    Ids,
    Mask,
    Rows,
    Table,
    column,
    distinct_rows,
    hash_together,
    number_rows,
    spread,
)
from kprof_trace.model.fields import INPUT_FIELDS, Field
from kprof_trace.model.kinds import Kind
from kprof_trace.model.part import Part


@dataclass(frozen=True, eq=False)
class Estimates(Table):
    bytes: Amounts = column(np.int64)
    flops: Amounts = column(np.int64)
    masked_flops: Amounts = column(np.int64)
    precision: Ids = column(np.uint32)
    dense: Mask = column(np.bool_)  # false if any of its tensors is sparse
    are_bytes_stated: Mask = column(np.bool_)  # by the source, and so not taken from shapes


def of_operators(part: Part, rows: Rows, kernel_names: Ids | None = None) -> Estimates:
    """Estimate these operators. `kernel_names` has one kernel of each, which may show the dtype of its lists."""
    names, reader, views = part.events.name[rows], _InputReader(part), _result_views(part, rows)
    kernels = np.zeros(len(rows), np.uint32)
    if kernel_names is not None:
        kernels = np.where(part.map_texts(names, formulas.takes_lists, bool), kernel_names, 0)
    # In a recording, calls that look alike share their arguments, which then need not be read again.
    alike, firsts = number_rows(part.events.args[rows], names, kernels, views)
    rows, names = rows[firsts], names[firsts]
    shapes, dtypes, strides, values = (part.field(field, rows).text_ids() for field in INPUT_FIELDS)
    values = np.where(part.map_texts(names, formulas.needs_values, bool), values, 0)
    item_sizes = part.map_texts(kernels[firsts], tensors.item_size_in_kernel, np.int64)
    updated = part.field(Field.UPDATED_INPUTS, rows).text_ids()
    call, columns = distinct_rows(item_sizes, names, shapes, dtypes, strides, values, views[firsts], updated)
    return Estimates.of(*zip(*map(reader.estimate, *columns), strict=True)).take(call[alike])


def _result_views(part: Part, rows: Rows) -> Ids:
    """Return the input values of the as_strided call by which indexing views its result's shape, or 0."""
    indexing, view = np.flatnonzero(part.map_names(rows, formulas.takes_indices, bool)), "aten::as_strided"
    if not len(indexing) or part.pool.find(view) < 0:
        return np.zeros(len(rows), np.int64)
    operators = part.rows(Kind.OPERATOR)
    inside = operators[part.holding(rows[indexing], operators) >= 0]
    parents = part.enclosing(inside)
    is_view = part.events.name[inside] == part.pool.find(view)
    is_direct = (parents >= 0) & part.map_names(inside[parents], formulas.takes_indices, bool)
    views = part.in_time_order(inside[is_view & is_direct])[::-1]  # so that the first is the one that stays
    values = part.field(Field.INPUT_VALUES, views).text_ids()
    return np.maximum(spread(part.holding(rows[indexing], views), values, len(part.events))[rows], 0)


class _Estimate(NamedTuple):
    bytes: int
    flops: int
    masked_flops: int
    precision: str
    is_dense: bool
    first_list: TensorList | None  # its first input, if that is a list


@functools.lru_cache(1 << 15)  # ranks and parts repeat each other's calls
def _estimate(
    name: str, shapes: str, dtypes: str, strides: str, values: str, view: str, updated: str, item_size: int
) -> _Estimate:
    inputs = tensors.parse_inputs(*map(_parsed, (shapes, dtypes, strides)))
    indices = [int(index) for index in re.findall(r"[0-9]{1,6}", updated)]
    cost = formulas.cost(formulas.Call(name, inputs, _texts(values), item_size, _view_size(view), indices))
    masked = 0 if cost.flops is None or cost.useful_flops is None else cost.flops - cost.useful_flops
    size, flops = (-1 if amount is None else amount for amount in (cost.bytes, cost.flops))
    is_dense = all(tensor.strided for tensor in inputs if isinstance(tensor, Tensor))
    first_list = inputs[0] if inputs and isinstance(inputs[0], TensorList) else None
    return _Estimate(size, flops, masked, cost.precision, is_dense, first_list)


def _parsed(text: str) -> Any:
    return parse_json(text) if text else None


def _texts(values: str) -> list[str]:
    found = _parsed(values)
    return list(map(str, found)) if isinstance(found, list) else []


def _view_size(values: str) -> int | None:
    shape: Any = formulas.Call("", [], _texts(values)).value(1)
    is_shape = isinstance(shape, list) and len(shape) <= 64 and all(type(size) is int for size in shape)
    return math.prod(shape) if is_shape else None


class _InputReader:
    def __init__(self, part: Part) -> None:
        self._part = part

    def estimate(self, item_size: int, *described: int) -> tuple[int, int, int, int, bool]:
        """`described` has the ids of the texts that `_estimate` takes."""
        pool = self._part.pool
        texts = list(map(pool.text, described))
        found = _estimate(*texts, item_size)
        if not item_size and found.first_list:
            found = _estimate(*texts, self._item_size_by_shape(found.first_list))
        return found.bytes, found.flops, found.masked_flops, pool.intern(found.precision), found.is_dense

    def _item_size_by_shape(self, tensor_list: TensorList) -> int:
        """Infer a list's item size from the part's other tensors of the same shapes. Return 0 if they disagree."""
        sizes = {size for shape in tensor_list.shapes for size in self._sizes_of_shapes.get(shape, ())}
        return sizes.pop() if len(sizes) == 1 else 0

    @functools.cached_property
    def _sizes_of_shapes(self) -> dict[tuple[int, ...], set[int]]:
        part, sizes = self._part, dict[tuple[int, ...], set[int]]()
        rows = part.rows(Kind.OPERATOR)
        shapes, dtypes = (part.field(field, rows).text_ids() for field in (Field.INPUT_SHAPES, Field.INPUT_DTYPES))
        firsts = np.unique(hash_together(shapes, dtypes), return_index=True)[1]
        for texts in zip(shapes[firsts].tolist(), dtypes[firsts].tolist(), strict=True):
            for tensor in tensors.parse_inputs(
                _parsed(part.pool.text(texts[0])), _parsed(part.pool.text(texts[1])), None
            ):
                if isinstance(tensor, Tensor) and tensor.shape:
                    sizes.setdefault(tensor.shape, set()).add(tensor.item_size)
        return sizes
