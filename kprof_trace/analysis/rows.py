"""Converts typed rows, which are dataclasses, to JSON's types and to columns. A row's fields are its schema."""

from __future__ import annotations

import copy
import dataclasses
import typing
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kprof_trace.model.columns import Column, Mask
from kprof_trace.model.notes import Note

Columns = dict[str, Column]
_DTYPES: dict[object, type] = {int: np.int64, float: np.float64, bool: np.bool_}
_LARGEST_EXACT_FLOAT = 2**53


@dataclasses.dataclass(frozen=True)
class NoteRow:
    reason: str
    count: int
    severity: str
    message: str
    advice: str
    position: int | None


def note_rows(notes: Iterable[Note]) -> list[NoteRow]:
    return [NoteRow(**note.to_dict()) for note in notes]


def to_plain(value: Any) -> Any:
    """Return a copy in which every row is a dict."""
    if value is None or isinstance(value, str | int | float):
        return value
    if dataclasses.is_dataclass(value):
        return {name: to_plain(item) for name, item in vars(value).items()}
    if isinstance(value, list):
        return list(map(to_plain, value))
    return copy.deepcopy(value) if isinstance(value, dict) else value


def to_columns(row_type: type, rows: Sequence[Any]) -> Columns:
    hints = typing.get_type_hints(row_type)
    return {name: _column([to_plain(getattr(row, name)) for row in rows], hint) for name, hint in hints.items()}


def with_unknowns(values: Column, unknown: Mask) -> Column:
    """Mask the unknown cells. They are NaN under the mask, so that code which ignores masks sees no number there."""
    if not unknown.any():
        return values
    if values.dtype.kind != "f" and np.abs(values).max() > _LARGEST_EXACT_FLOAT:
        return np.ma.masked_array(values, unknown)  # floats would round these
    return np.ma.masked_array(np.where(unknown, np.nan, values), unknown)


def _column(cells: list[Any], hint: object) -> Column:
    cell_types = [option for option in typing.get_args(hint) if option is not type(None)]
    cell_type = cell_types[0] if type(None) in typing.get_args(hint) else hint
    # Only Python's own integers hold a long run's FLOPs exactly.
    overflows = cell_type is int and not all(cell is None or -(2**63) <= cell < 2**63 for cell in cells)
    if overflows or cell_type not in _DTYPES:
        return np.fromiter(cells, object)
    values: Column = np.array([cell or 0 for cell in cells], _DTYPES[cell_type])
    return with_unknowns(values, np.array([cell is None for cell in cells], bool))
