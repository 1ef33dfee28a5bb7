"""Lays a report out in 100 columns of plain text. Users' text goes in as `Text`, so it is never read as markup."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from kprof_trace.report.page import Page, Section
from kprof_trace.text import printable

WIDTH = 100
_INDENT = "  "


def render(page: Page) -> str:
    console = Console(file=io.StringIO(), width=WIDTH, color_system=None, force_jupyter=False, legacy_windows=False)
    notes = [f"{note.severity}: {note.reason} ({note.count:,}): {note.message}. {note.advice}" for note in page.notes]
    blocks = [
        [line for headline in page.headlines for line in _wrapped(console, headline)],
        *(list(_section(console, section)) for section in page.sections if section.rows),
        list(map(_clipped, page.listing)),
        ["Notes", *(line for note in notes or ["none"] for line in _wrapped(console, note, _INDENT))],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


class _Name:
    """Text that is shortened in the middle, because long kernel names tend to differ at their ends."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(1, cell_len(self._text))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        text, width = self._text, options.max_width
        if len(text) > width > 2 and text.isascii():
            head = width // 3
            tail = width - head - 1
            text = f"{text[:head]}…{text[-tail:]}"
        yield Text(text, no_wrap=True, overflow="ellipsis")


def _section(console: Console, section: Section[Any]) -> Iterator[str]:
    rows = section.rows[: section.terminal_rows]
    # A column with nothing known in it gives its room to the names.
    headings = [h for h in section.headings if h.on_terminal and any(h.value(row) not in (None, "") for row in rows)]
    table = Table(box=None, padding=(0, 0, 0, len(_INDENT)), header_style="")
    for heading in headings:
        # rich narrows only the columns that may wrap.
        title = Text(heading.title, no_wrap=True)
        table.add_column(title, justify="left" if heading.is_text else "right", no_wrap=not heading.is_text)
    for row in rows:
        table.add_row(*((_Name if heading.is_text else Text)(printable(heading.cell(row))) for heading in headings))
    yield section.title
    for line in console.render_lines(table, pad=False):
        yield "".join(segment.text for segment in line).rstrip()
    if len(section.rows) > len(rows):
        yield f"{_INDENT}… and {len(section.rows) - len(rows):,} more, in --json and --html"
    if section.legend:
        yield from _wrapped(console, section.legend, _INDENT)


def _wrapped(console: Console, text: str, indent: str = "") -> list[str]:
    """Lines after the first are indented once more."""
    first, *rest = (line.plain.rstrip() for line in Text(printable(text)).wrap(console, WIDTH - len(indent + _INDENT)))
    return [indent + first, *(indent + _INDENT + line for line in rest)]


def _clipped(line: str) -> str:
    text = Text(printable(line))
    text.truncate(WIDTH, overflow="ellipsis")
    return text.plain.rstrip()
