"""Tables of NumPy columns, and the few operations that every stage needs on them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Column = NDArray[Any]
FOREVER = np.iinfo(np.int64).max


class Table:
    """Base of dataclasses whose fields are columns of one length."""

    def columns(self) -> dict[str, Column]:
        return dict(vars(self))

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def take(self, rows: Column) -> Self:
        """Return the rows that a mask or an index array picks."""
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return type(self)(**{name: column.take(rows) for name, column in vars(self).items()})

    def without(self, rows: Column) -> Self:
        """Drop a few rows. When they are the last ones, as Kineto's own are, nothing is copied."""
        count = len(self) - len(rows)
        if rows.min(initial=count) >= count:
            return type(self)(**{name: column[:count] for name, column in vars(self).items()})
        return self.take(np.delete(np.arange(len(self)), rows))

    @classmethod
    def concat(cls, tables: Sequence[Self]) -> Self:
        filled = [table for table in tables if len(table)] or tables[:1]
        if len(filled) == 1:
            return filled[0]
        return cls(**{name: np.concatenate([vars(table)[name] for table in filled]) for name in vars(filled[0])})


def distinct(ids: Column) -> list[int]:
    """Return the values of a column of small natural numbers, sorted, without sorting it."""
    seen = np.zeros(int(ids.max(initial=0)) + 1, bool)
    seen[ids] = True
    return list(np.flatnonzero(seen).tolist())


def run_starts(*sorted_columns: Column) -> Column:
    """Mark each row that differs from the one before it in any column."""
    starts = np.zeros(len(sorted_columns[0]), bool)
    starts[:1] = True
    for column in sorted_columns:
        starts[1:] |= column[1:] != column[:-1]
    return starts


def group_ids(*columns: Column) -> tuple[Column, Column]:
    """Number the distinct rows of some columns. Returns each row's number, and each number's first row."""
    order = np.lexsort(columns[::-1])
    starts = run_starts(*(column[order] for column in columns))
    ids = np.empty(len(order), np.int64)
    ids[order] = np.cumsum(starts) - 1
    return ids, order[starts]


def combine(*columns: Column | int) -> Column:
    """Hash columns of integers into one."""
    return np.asarray(functools.reduce(lambda left, right: np.asarray(left) * 0x2545F4914F6CDD1D + right, columns))


def groups(keys: Column) -> Iterator[tuple[int, Column]]:
    """Yield each distinct key, in order, with its rows."""
    order = np.argsort(keys, kind="stable")
    firsts = np.flatnonzero(run_starts(keys[order]))
    yield from zip(keys[order[firsts]].tolist(), np.split(order, firsts[1:]), strict=False)


def reduce_by(operation: np.ufunc, ids: Column, values: Column, count: int, initial: float = 0) -> Column:
    """Fold values by group. Unlike np.bincount, this keeps integers exact."""
    result = np.full(count, initial, values.dtype)
    operation.at(result, ids, values)
    return result
