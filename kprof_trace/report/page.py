"""A report's content, before it is laid out for a terminal or a browser."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from kprof_trace.analysis.rows import NoteRow
from kprof_trace.knowledge.kernel_names import ShortNames
from kprof_trace.model.reasons import Reason
from kprof_trace.util.choices import By
from kprof_trace.util.text import count, digits, milliseconds

_Row = TypeVar("_Row")
UNKNOWN = "-"
_LEGEND = {
    "!": "long and far from the peak",
    "^": "a rate is above the peak, so an estimate is too high or the data was in a cache",
    "~": "bytes and FLOPs are estimates",
    "+": "some calls have unknown bytes, so GB is a lower bound",
    "?": "an implausible duration is left out",
}


@dataclass(frozen=True)
class Heading(Generic[_Row]):
    """One column of a section: its title, and how its cells come from the rows."""

    title: str
    value: Callable[[_Row], Any]
    format: Callable[[Any], str] = str
    is_text: bool = False  # left-aligned, and shortened where the line is too long
    on_terminal: bool = True
    dispensable: int = 0  # on a narrow terminal, the columns with the highest values are dropped first

    def cell(self, row: _Row) -> str:
        return self.shown(self.value(row))

    def shown(self, value: Any) -> str:
        return UNKNOWN if value is None else self.format(value)


# Columns that many tables have.
RANK = Heading[Any]("rank", lambda row: row.rank)
DEVICE = Heading[Any]("device", lambda row: row.device, is_text=True)
CALLS = Heading[Any]("calls", lambda row: row.calls, count)
TOTAL_MS = Heading[Any]("total ms", lambda row: row.total_ns, milliseconds)
PEAK = Heading[Any]("peak", lambda row: row.percent_of_peak, lambda value: f"{digits(value)}%")


@dataclass(frozen=True)
class Section(Generic[_Row]):
    title: str
    headings: Sequence[Heading[_Row]]
    rows: Sequence[_Row]
    terminal_rows: int | Sequence[_Row]  # how many of the first, or which
    legend: str = ""
    is_highlighted: Callable[[_Row], bool] = lambda _: False
    is_essential: bool = False  # a brief page shows it too

    @property
    def first_rows(self) -> Sequence[_Row]:
        return self.rows[: self.terminal_rows] if isinstance(self.terminal_rows, int) else self.terminal_rows

    def known_headings(self, rows: Sequence[_Row]) -> list[Heading[_Row]]:
        """Return the columns that have a known value in these rows."""
        return [heading for heading in self.headings if any(heading.value(row) not in (None, "") for row in rows)]


@dataclass(frozen=True)
class Item:
    """A sentence with indented lines below it, such as a finding."""

    title: str
    lines: Sequence[str]
    code: Sequence[str] = ()  # lines to paste, which are never wrapped
    gist: str | None = None  # what follows the title if a brief page has no room for the lines. None keeps them
    manual: str = ""  # where to read more


@dataclass(frozen=True)
class Page:
    headlines: Sequence[str]
    sections: Sequence[Section[Any]]
    notes: Sequence[NoteRow]
    listing: Sequence[str] = ()  # lines that go before the notes
    items: Sequence[Item] = ()  # these follow the headlines
    keeps_lines: bool = False  # whether the listing's lines stay whole on a narrow terminal
    is_of_trace: bool = True  # if so, it says that there are no notes
    is_brief: bool = False  # on a terminal it fits one screen, with no routine notes and only the essential tables
    verdict: str = ""  # the headline that matters most
    short: ShortNames = field(default_factory=ShortNames)  # the kernels' names in the tables, for the charts

    @property
    def warnings(self) -> list[str]:
        """What to say before any figure: that the recording missed the job's work, if it did."""
        missed = (note for note in self.notes if note.reason == Reason.WORK_NOT_RECORDED.code)
        return list(dict.fromkeys(f"{note.message[:1].upper()}{note.message[1:]}. {note.advice}" for note in missed))


def marked_section(
    title: str,
    headings: Sequence[Heading[_Row]],
    rows: Sequence[_Row],
    terminal_rows: int | Sequence[_Row],
    marks: Callable[[_Row], str],
    is_masked: bool = False,
) -> Section[_Row]:
    """Make a section whose legend explains the marks that its rows have."""
    used = {mark for row in rows for mark in marks(row)}
    legends = [f"{mark} {meaning}" for mark, meaning in _LEGEND.items() if mark in used]
    if is_masked:
        legends.append("GFLOP/s leaves out what attention's causal mask makes useless")
    legend = "; ".join(legends)
    return Section(title, headings, rows, terminal_rows, legend, lambda row: not {"!", "?"}.isdisjoint(marks(row)))


def brief_line(frame: str) -> str:
    """Keep the last folder of a frame's path."""
    return re.sub(r"^[^(]*/(?=[^/(]+/[^/(]+\(\d+\): )", "…/", frame)


def brief_shape(shape: str) -> str:
    return re.sub(r"\b(b?f|u?i)(?:loat|nt)(?=\d+[\[_])", r"\1", shape.removeprefix("aten::"))


def group_titles(by: By, short: ShortNames) -> Callable[[Any], str]:
    """Return how to write each group's name in a table."""
    if by is By.KERNEL:
        return lambda row: short(row.name)
    shorten = {By.LINE: brief_line, By.SHAPE: brief_shape}.get(by, str)
    return lambda row: "  " * (len(row.path) - 1) + shorten(row.name)
