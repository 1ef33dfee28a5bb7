"""Tables of NumPy columns, and the few operations that every stage needs on them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from kprof_trace import _native

Column = NDArray[Any]
Rows = NDArray[np.integer[Any]]  # indices into a table. Where a search can fail, -1 means "none"
Ids = NDArray[np.integer[Any]]  # numbers that identify something, such as a text or a track
Mask = NDArray[np.bool_]
Times = NDArray[np.int64]  # nanoseconds
Amounts = NDArray[np.int64]  # bytes, FLOPs or other counts, with -1 for unknown

FOREVER = np.iinfo(np.int64).max
NO_ROWS: Rows = np.zeros(0, np.int64)
_BLOCK_ROWS = 1 << 16
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D  # odd, so that multiplying by it loses no bits


class Content(Enum):
    """What a column's numbers refer to. This decides how they change when events are filtered, joined or saved."""

    VALUES = auto()
    EVENTS = auto()  # rows of the part's events
    TEXTS = auto()  # ids in the part's pool
    LABELS = auto()  # arbitrary group numbers, which are only compared for equality; -1 means none


def column(dtype: type, default: float = 0, content: Content = Content.VALUES) -> Any:
    """Declare a column of a table that is built with `Table.of`."""
    return dataclasses.field(metadata={"dtype": dtype, "default": default, "content": content})


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Base of dataclasses whose fields are columns of one length."""

    @classmethod
    def of(cls, *positional: Any, **named: Any) -> Self:
        """Build a table as long as its first column. A single value is repeated, and so is a column's default."""
        declared = _declared(cast(type, cls))
        given = dict(zip(declared, positional, strict=False)) | named
        count = len(given.get(next(iter(declared)), ()))
        columns = []
        for name, (dtype, default) in declared.items():
            if name in given:
                cells: Column = np.asarray(given[name], dtype)
                columns.append(np.ascontiguousarray(cells) if cells.ndim else _filled(count, cells, dtype))
            else:
                columns.append(_filled(count, default, dtype))
        return cls(*columns)

    @classmethod
    def columns_of(cls, content: Content) -> list[str]:
        """Return the names of the columns that have this content."""
        return [field.name for field in dataclasses.fields(cls) if field.metadata["content"] is content]

    @classmethod
    def concat(cls, tables: Sequence[Self]) -> Self:
        filled = [table for table in tables if len(table)] or tables[:1]
        if len(filled) == 1:
            return filled[0]
        return cls(**{name: np.concatenate([vars(table)[name] for table in filled]) for name in vars(filled[0])})

    def extended(self, others: Sequence[Self]) -> Self:
        """Concatenate like `concat`, for a table that is too large to have in memory twice.

        Each of this table's columns becomes a view of the longer one, so each is freed before the next is made.
        """
        if not any(map(len, others)):
            return self
        columns, longer = vars(self), {}
        for name in columns:
            longer[name] = np.concatenate([columns[name], *(vars(other)[name] for other in others if len(other))])
            columns[name] = longer[name][: len(columns[name])]
        return type(self)(**longer)

    def columns(self) -> dict[str, Column]:
        return dict(vars(self))

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def take(self, rows: Rows | Mask) -> Self:
        # Convert the index once, or NumPy would do it for every column.
        chosen = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.intp, copy=False)
        return type(self)(**{name: cells.take(chosen) for name, cells in vars(self).items()})

    def where(self, kept: Mask) -> Self:
        """This is `take`, but it copies nothing if all are kept."""
        return self if kept.all() else self.take(kept)

    def drop_in_place(self, rows: Rows) -> Self:
        """Drop a few rows by shifting later rows down. This invalidates the table and any that shares a column."""
        bounds = np.sort(rows).tolist()
        for cells in vars(self).values():
            for dropped, (row, stop) in enumerate(zip(bounds, [*bounds[1:], len(self)], strict=False)):
                cells[row - dropped : stop - dropped - 1] = cells[row + 1 : stop]
        return type(self)(**{name: cells[: len(self) - len(rows)] for name, cells in vars(self).items()})


@functools.cache
def _declared(table: type) -> dict[str, tuple[type, float]]:
    """Return each column's dtype and default."""
    return {field.name: (field.metadata["dtype"], field.metadata["default"]) for field in dataclasses.fields(table)}


def _filled(count: int, value: Column | float, dtype: type) -> Column:
    """Make a constant column. Zeros take no memory until they are written to."""
    return np.full(count, value, dtype) if value and count else np.zeros(count, dtype)


def in_blocks(function: Callable[..., Column], *columns: Column) -> Column:
    """Apply an element-wise function block by block, so that its temporary arrays stay small and in the cache."""
    first = function(*(cells[:_BLOCK_ROWS] for cells in columns))
    count = len(columns[0])
    if count <= _BLOCK_ROWS:
        return first
    result = np.empty(count, first.dtype)
    result[:_BLOCK_ROWS] = first
    for row in range(_BLOCK_ROWS, count, _BLOCK_ROWS):
        result[row : row + _BLOCK_ROWS] = function(*(cells[row : row + _BLOCK_ROWS] for cells in columns))
    return result


def gather(cells: Column, rows: Rows) -> Column:
    """Return `cells[rows]`, without the 64-bit copy of `rows` that NumPy would make."""
    return in_blocks(cells.take, rows)


def marked(rows: Rows, count: int) -> Mask:
    """Return a mask of this length that is true at these rows."""
    mask = np.zeros(count, bool)
    mask[rows] = True
    return mask


def spread(rows: Rows, values: Column, count: int) -> Column:
    """Return a column of this length that has the values at these rows, and -1 elsewhere."""
    cells = np.full(count, -1, values.dtype)
    cells[rows] = values
    return cells


def pick(values: Column, found: Rows) -> Column:
    """Index signed `values` with the result of a search, and give -1 where the search found nothing."""
    return np.append(values, np.array(-1, values.dtype))[found]


def distinct(ids: Ids) -> list[int]:
    """Return the sorted distinct values of a column of small non-negative integers, in linear time."""
    return _native.distinct(np.ascontiguousarray(ids, np.uint32))


def run_starts(*sorted_columns: Column) -> Mask:
    """Mark each row that differs from the one before it in any column."""
    starts = np.zeros(len(sorted_columns[0]), bool)
    starts[:1] = True
    for cells in sorted_columns:
        starts[1:] |= cells[1:] != cells[:-1]
    return starts


def union(first: Rows, second: Rows) -> Rows:
    """Do what np.union1d does, without importing numpy.ma, which would add 5% to our start-up time."""
    return unique(np.concatenate([first, second]))


def unique(values: Column) -> Column:
    """Do what np.unique does. That uses a hash table, which for many distinct integers is far slower than sorting."""
    values = np.sort(values)
    return values[run_starts(values)]


def run_ends(*sorted_columns: Column) -> Mask:
    """Mark each row that differs from the one after it in any column."""
    return np.roll(run_starts(*sorted_columns), -1)


def group_ids(*columns: Column) -> tuple[Ids, Rows]:
    """Number the distinct rows of some columns. Returns each row's number, and each number's first row."""
    order = np.lexsort(columns[::-1])
    starts = run_starts(*(cells[order] for cells in columns))
    ids = np.empty(len(order), np.int64)
    ids[order] = np.cumsum(starts) - 1
    return ids, order[starts]


def map_rows(function: Callable[..., Any], dtype: type, *columns: Column) -> Column:
    """Apply a function to the rows of some columns of integers, once for each distinct row."""
    numbers, cells = distinct_rows(*columns)
    return np.fromiter(map(function, *cells), dtype, len(cells[0])).take(numbers)


def distinct_rows(*columns: Column) -> tuple[Ids, list[list[int]]]:
    """Number the distinct rows of some columns of integers. Return each row's number, and the columns of those."""
    numbers, firsts = number_rows(*columns)
    return numbers, [cells[firsts].tolist() for cells in columns]


def number_rows(*columns: Column) -> tuple[Ids, Rows]:
    """Do what `group_ids` does, with no sort: the numbers are in order of first appearance."""
    return _native.number_rows([np.ascontiguousarray(cells, np.int64) for cells in columns])


def number_by_first_use(ids: Ids) -> tuple[Ids, Ids]:
    """Renumber small ids in order of first appearance. Return each row's number, and each number's id."""
    numbers, used = _native.number_by_first_use(np.ascontiguousarray(ids, np.uint32))
    return numbers, used


def count_earlier_equals(*columns: Column) -> Amounts:
    """Return, for each row, how many rows before it are equal to it."""
    ids = group_ids(*columns)[0]
    order = np.argsort(ids, kind="stable")
    positions = np.arange(len(ids))
    group_start = np.maximum.accumulate(np.where(run_starts(ids[order]), positions, 0))
    return spread(order, positions - group_start, len(ids))


def hash_together(first: Column, *others: Column) -> Ids:
    """Hash columns of integers into one. The product is meant to overflow."""
    hashed = first.astype(np.int64)
    for cells in others:
        hashed = hashed * _HASH_MULTIPLIER + cells
    return hashed


def groups(keys: Column) -> Iterator[tuple[int, Rows]]:
    """Yield each distinct key, in order, with its rows."""
    order = np.argsort(keys, kind="stable")
    firsts = np.flatnonzero(run_starts(keys[order]))
    yield from zip(keys[order[firsts]].tolist(), np.split(order, firsts[1:]), strict=False)


def reduce_by(operation: np.ufunc, ids: Ids, values: Column, count: int, initial: float = 0) -> Column:
    """Reduce values by group. Unlike np.bincount, this keeps integers exact."""
    result = np.full(count, initial, values.dtype)
    operation.at(result, ids, values)
    return result


def tally(ids: Ids, count: int) -> Amounts:
    """Count each number below `count`, without the 64-bit copy of `ids` that np.bincount would make."""
    block = max(_BLOCK_ROWS, count)
    sizes = np.zeros(count, np.int64)
    for row in range(0, len(ids), block):
        sizes += np.bincount(ids[row : row + block], minlength=count)
    return sizes


def exact_sum(amounts: Amounts) -> int:
    """Sum the upper and lower bits separately to avoid overflow: a long run's FLOPs exceed 2^63."""
    upper, lower = amounts >> 31, amounts & (2**31 - 1)
    return (int(upper.sum()) << 31) + int(lower.sum())
