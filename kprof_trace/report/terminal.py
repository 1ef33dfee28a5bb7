"""Lays a report out in plain text. Users' text goes in as `Text`, so it is never read as markup."""

from __future__ import annotations

import io
import itertools
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kprof_trace.report.page import Heading, Item, Page, Section
from kprof_trace.util.text import abridged_apart, printable

_USUAL_WIDTH, _LEAST_WIDTH = 100, 40
_NAME_ROOM = 36, 16  # the width for which a table's first text column, and each other, displaces dispensable ones
_LEAST_NAME = 22
_SCREEN_LINES = 40
_MORE = "--details gives the tables and every finding in full."
_INDENT, _ITEM_INDENT = "  ", "   "


def render(page: Page) -> str:
    """Render at the terminal's width, or COLUMNS. Output to a file or a pipe gets the usual width."""
    width = max(shutil.get_terminal_size((_USUAL_WIDTH, 0)).columns, _LEAST_WIDTH)
    console = Console(file=io.StringIO(), width=width, color_system=None, force_jupyter=False, legacy_windows=False)
    if not page.is_brief:
        return _page(console, page)
    notes = [note for note in page.notes if note.severity != "info"]
    sections = [section for section in page.sections if section.is_essential]
    page = replace(page, sections=sections, notes=notes, is_of_trace=bool(notes))
    candidates = (_page(console, _folded(page, whole)) for whole in range(max(len(page.items), 1), 0, -1))
    for text in candidates:
        if text.count("\n") + 3 <= _SCREEN_LINES:
            break
    return "\n".join([text, "", *_wrapped(console, _MORE)])


def _folded(page: Page, whole: int) -> Page:
    """Keep so many of the items that have a gist whole, and give each later one a single line."""
    folded = [item for item in page.items if item.gist is not None][whole:]
    items = [
        Item(f"{item.title}{item.gist}", []) if item in folded else replace(item, manual="") for item in page.items
    ]
    return replace(page, items=items)


def _page(console: Console, page: Page) -> str:
    width = console.width
    runs = itertools.groupby(page.items, lambda item: (not item.lines and page.is_brief) or id(item))
    blocks = [
        _paragraphs(console, [*page.warnings, *page.headlines]),
        *([line for item in run for line in _item(console, item)] for _, run in runs),
        *(list(_section(console, section)) for section in page.sections if section.rows),
        [printable(line) if page.keeps_lines else _clipped(line, width) for line in page.listing],
        ["Notes", *_paragraphs(console, _notes(page) or ["none"], _INDENT)] * page.is_of_trace,
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _item(console: Console, item: Item) -> list[str]:
    code = [f"{_ITEM_INDENT}{_INDENT}{printable(line.expandtabs(4))}" for line in item.code]
    lines = [*item.lines, f"Manual: {item.manual}"] if item.manual else item.lines
    return _wrapped(console, item.title) + _paragraphs(console, lines, _ITEM_INDENT) + code


def _notes(page: Page) -> list[str]:
    """Give each serious note a line, and all routine ones one line together."""
    serious = (note for note in page.notes if note.severity != "info")
    lines = [f"{note.severity}: {note.reason} ({note.count:,}): {note.message}. {note.advice}" for note in serious]
    routine = ", ".join(f"{note.reason} ({note.count:,})" for note in page.notes if note.severity == "info")
    return [*lines, f"routine: {routine}"] if routine else lines


def _fitting(headings: list[Heading[Any]], rows: Sequence[Any], width: int) -> list[tuple[Heading[Any], int]]:
    """Return the columns that fit, with their widths. Names are shortened, and numbers never are."""
    full = [
        max(cell_len(printable(text)) for text in (heading.title, *map(heading.cell, rows))) for heading in headings
    ]
    names = [column for column, heading in enumerate(headings) if heading.is_text and heading.title]
    widths = dict(enumerate(full)) | {column: min(full[column], _NAME_ROOM[column != names[0]]) for column in names}

    def spare() -> int:
        return width - sum(widths.values()) - len(_INDENT) * len(widths)

    def drop(candidates: list[int]) -> None:
        for column in candidates:
            if spare() < 0:
                widths.pop(column, None)

    dispensable = [column for column in widths if headings[column].dispensable]
    drop(sorted(dispensable, key=lambda column: -headings[column].dispensable))
    while spare() < 0 and names and widths[widest := max(names, key=widths.__getitem__)] > _LEAST_NAME:
        widths[widest] -= 1
    drop([column for column in reversed(widths) if headings[column].title and column not in names[:1]])
    while spare() > 0 and (short := [column for column in names if column in widths and widths[column] < full[column]]):
        widths[min(short, key=lambda column: widths[column] / (1 + (column == names[0])))] += 1
    return [(headings[column], room) for column, room in widths.items()]


def _section(console: Console, section: Section[Any]) -> Iterator[str]:
    rows = section.first_rows
    headings = [heading for heading in section.known_headings(rows) if heading.on_terminal]
    columns = _fitting(headings, rows, console.width)
    headings = [heading for heading, _ in columns]
    table = Table(box=None, padding=(0, 0, 0, len(_INDENT)), header_style="")
    for heading, width in columns:
        table.add_column(Text(heading.title), justify="left" if heading.is_text else "right", no_wrap=True, width=width)
    for cells in zip(*(_cells(heading, rows, width) for heading, width in columns), strict=True):
        table.add_row(*(Text(cell, no_wrap=True, overflow="ellipsis") for cell in cells))
    yield section.title
    for line in console.render_lines(table, pad=False):
        yield "".join(segment.text for segment in line).rstrip()
    if len(section.rows) > len(rows):
        yield f"{_INDENT}… and {len(section.rows) - len(rows):,} more, in --json and --html"
    if section.legend:
        yield from _wrapped(console, section.legend, _INDENT)


def _cells(heading: Heading[Any], rows: Sequence[Any], width: int) -> list[str]:
    """Abridge a column's names. Those with wide characters are left to `rich`, which can measure them."""
    cells = [printable(heading.cell(row)) for row in rows]
    cut = abridged_apart((cell for cell in cells if heading.is_text and cell_len(cell) == len(cell)), width)
    return [cut.get(cell, cell) for cell in cells]


def _paragraphs(console: Console, texts: Sequence[str], indent: str = "") -> list[str]:
    return [line for text in texts for line in _wrapped(console, text, indent)]


def _wrapped(console: Console, text: str, indent: str = "") -> list[str]:
    """Lines after the first are indented once more."""
    lines = Text(printable(text)).wrap(console, console.width - len(indent + _INDENT))
    first, *rest = (line.plain.rstrip() for line in lines)
    return [indent + first, *(indent + _INDENT + line for line in rest)]


def _clipped(line: str, width: int) -> str:
    text = Text(printable(line))
    text.truncate(width, overflow="ellipsis")
    return text.plain.rstrip()
