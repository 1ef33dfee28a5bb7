"""Numeric columns in which some cells are unknown.

Such a column is a masked array of floats with NaN under its mask, so that NumPy's sums skip those cells, and a library
that ignores masks still cannot take one for a number. A single cell comes out as None or as the number that went in.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from kprof_trace.model.columns import Column, Mask

_LARGEST_EXACT_FLOAT = 2**53
# These take no notice of a mask, so they are given the known cells alone.
_IGNORE_MASKS = (np.median, np.percentile, np.quantile, np.nanmedian, np.nanpercentile, np.nanquantile)


class _Numbers(np.ma.MaskedArray[Any, Any]):
    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        if found is np.ma.masked:
            return None
        return found if isinstance(found, np.ndarray) else self._plain(found.item())

    def __iter__(self) -> Iterator[Any]:
        yield from self.tolist()

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        if function in _IGNORE_MASKS and args and args[0] is self:
            return function(self.compressed().view(np.ndarray), *args[1:], **keywords)
        return super().__array_function__(function, types, args, keywords)

    def take(self, *args: Any, **keywords: Any) -> Any:
        return self._as_masked().take(*args, **keywords)  # np.ma's own functions expect its way with single cells

    def __eq__(self, other: object) -> Any:
        return np.ma.getmaskarray(self).copy() if other is None else np.ma.filled(self._as_masked() == other, False)

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def __repr__(self) -> str:
        return repr(self._as_masked())

    def __str__(self) -> str:
        return str(self._as_masked())

    def tolist(self, fill_value: Any = None) -> Any:
        return [cell if cell is None else self._plain(cell) for cell in self._as_masked().tolist(fill_value)]

    def _as_masked(self) -> Any:
        return self.view(np.ma.MaskedArray)

    def _plain(self, cell: Any) -> Any:
        return cell


class _WholeNumbers(_Numbers):
    def _plain(self, cell: Any) -> Any:
        return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


def with_unknowns(values: Column, unknown: Mask) -> Column:
    if not unknown.any():
        return _Numbers(values)
    if values.dtype.kind == "f":
        return _Numbers(np.where(unknown, np.nan, values), unknown)
    if np.abs(values[~unknown]).max(initial=0) > _LARGEST_EXACT_FLOAT:
        return _WholeNumbers(values, unknown)  # a float would round these
    return _WholeNumbers(np.where(unknown, np.nan, values), unknown)
