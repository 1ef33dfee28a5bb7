"""A report's content, before it is laid out for a terminal or a browser."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from kprof_trace.analysis.rows import NoteRow
from kprof_trace.text import short_kernel_name

_Row = TypeVar("_Row")
UNKNOWN = "-"


@dataclass(frozen=True)
class Heading(Generic[_Row]):
    """One column of a section: its title, and how its cells come from the rows."""

    title: str
    value: Callable[[_Row], Any]
    spell: Callable[[Any], str] = str
    is_text: bool = False  # left-aligned, and shortened where the line is too long
    on_terminal: bool = True

    def cell(self, row: _Row) -> str:
        value = self.value(row)
        return UNKNOWN if value is None else self.spell(value)


@dataclass(frozen=True)
class Section(Generic[_Row]):
    title: str
    headings: Sequence[Heading[_Row]]
    rows: Sequence[_Row]
    terminal_rows: int
    legend: str = ""
    is_highlighted: Callable[[_Row], bool] = lambda _: False


@dataclass(frozen=True)
class Page:
    title: str
    headlines: Sequence[str]
    sections: Sequence[Section[Any]]
    notes: Sequence[NoteRow]
    listing: Sequence[str] = field(default_factory=list)  # lines that go before the notes


def short_names(names: Sequence[str]) -> dict[str, str]:
    """Shorten kernels' names, and number those that then are the same."""
    shorts = list(map(short_kernel_name, names))
    totals, seen, spelled = Counter(shorts), Counter[str](), {}
    for name, short in zip(names, shorts, strict=True):
        seen[short] += 1
        spelled[name] = f"{short} ({seen[short]})" if totals[short] > 1 else short
    return spelled


def digits(value: float) -> str:
    """Three significant digits, and every whole one."""
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.3g}" if abs(value) >= 1e-3 or not value else f"{value:.0e}"


def milliseconds(nanoseconds: float) -> str:
    return digits(nanoseconds / 1e6)


def giga(value: float) -> str:
    return digits(value / 1e9)


def percent(share: float) -> str:
    return f"{100 * share:.1f}%"


count = "{:,}".format
