"""What `summarize` and `compare` return."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

from kprof_trace.analysis.tables import Columns, from_rows
from kprof_trace.errors import TraceError
from kprof_trace.report.page import Page

_NOTE_KEYS = ("reason", "count", "severity", "message", "advice", "position")


class Report:
    """Print it, show it in Jupyter, or take its figures with `to_dict` and `table`."""

    def __init__(self, data: dict[str, Any], tables: Mapping[str, Sequence[str]], page: Page) -> None:
        self._data, self._page = data, page
        self._tables = {name: keys for name, keys in tables.items() if name in data} | {"notes": _NOTE_KEYS}

    def to_dict(self) -> dict[str, Any]:
        """Return every figure, as `--json` prints them. An unknown one is None."""
        return copy.deepcopy(self._data)

    def table(self, name: str) -> Columns:
        """Return columns for `pandas.DataFrame`."""
        if name not in self._tables:
            raise TraceError(f"there is no table {name!r}; the tables are: {', '.join(self._tables)}")
        rows = self._data[name]
        return from_rows([rows] if isinstance(rows, dict) else rows, self._tables[name])

    def __str__(self) -> str:
        from kprof_trace.report import terminal

        return terminal.render(self._page)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from kprof_trace.report import html

        return html.fragment(self._page)

    def _json(self) -> str:
        return json.dumps(self._data, indent=2, allow_nan=False)
