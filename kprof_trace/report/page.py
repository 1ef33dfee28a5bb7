"""A report's content, before it is laid out for a terminal or a browser."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

Row = dict[str, Any]
UNKNOWN = "-"


@dataclass(frozen=True)
class Column:
    title: str
    key: str
    spell: Callable[[Any], str] = str
    text: bool = False  # left-aligned, and shortened where the line is too long
    brief: bool = True  # also shown on a terminal

    def cell(self, row: Row) -> str:
        return UNKNOWN if row[self.key] is None else self.spell(row[self.key])


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    limit: int  # rows on a terminal
    legend: str = ""
    highlight: Callable[[Row], object] = lambda _: False


@dataclass(frozen=True)
class Page:
    title: str
    headlines: Sequence[str]
    tables: Sequence[Table]
    notes: Sequence[Row]
    listing: Sequence[str] = field(default_factory=list)  # lines that go before the notes


def digits(value: float) -> str:
    """Three significant digits, and every whole one."""
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.3g}" if abs(value) >= 1e-3 or not value else f"{value:.0e}"


def scaled(divisor: float) -> Callable[[float], str]:
    return lambda value: digits(value / divisor)


def percent(share: float) -> str:
    return f"{100 * share:.1f}%"


def signed(spell: Callable[[float], str]) -> Callable[[float], str]:
    return lambda value: "+" * (value > 0) + spell(value)


milliseconds, giga = scaled(1e6), scaled(1e9)
count = "{:,}".format
