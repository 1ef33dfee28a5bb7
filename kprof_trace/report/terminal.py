"""Lays a report out in 100 columns of plain text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from rich.cells import cell_len, set_cell_size

from kprof_trace.report.page import Page, Table
from kprof_trace.text import printable

WIDTH = 100
_GAP = "  "
_MIN_TEXT_WIDTH = 8


def render(page: Page) -> str:
    blocks = [[line for headline in page.headlines for line in _wrapped(headline)]]
    blocks += [list(_table(table)) for table in page.tables if table.rows]
    blocks.append([_fitted(printable(line), WIDTH).rstrip() for line in page.listing])
    notes = [
        f"{note['severity']}: {note['reason']} ({note['count']:,}): {note['message']}. {note['advice']}"
        for note in page.notes
    ]
    blocks.append(["Notes", *(line for note in notes or ["none"] for line in _wrapped(note, "  "))])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _wrapped(text: str, indent: str = "") -> list[str]:
    text = printable(text)
    width = WIDTH if cell_len(text) == len(text) else WIDTH // 2
    return textwrap.wrap(text, width, initial_indent=indent, subsequent_indent=indent + "  ")


def _fitted(text: str, width: int) -> str:
    return set_cell_size(text, width) if cell_len(text) <= width else set_cell_size(text, width - 1) + "…"


def _name(text: str, width: int) -> str:
    """Shorten in the middle: long kernel names tend to differ at their ends."""
    if len(text) > width and text.isascii():
        text = text[: width // 3] + "…" + text[width // 3 + 1 - width :]
    return _fitted(text, width)


def _table(table: Table) -> Iterator[str]:
    rows = table.rows[: table.limit]
    # A column with nothing known in it gives its room to the names.
    columns = [c for c in table.columns if c.brief and any(row[c.key] not in (None, "") for row in rows)]
    lines = [
        [column.title for column in columns],
        *([printable(column.cell(row)) for column in columns] for row in rows),
    ]
    widths = [max(cell_len(line[index]) for line in lines) for index in range(len(columns))]
    texts = [index for index, column in enumerate(columns) if column.text]
    while (excess := sum(widths) + len(_GAP) * len(widths) - WIDTH) > 0 and texts:
        widest = max(texts, key=widths.__getitem__)
        if widths[widest] <= _MIN_TEXT_WIDTH:
            break
        widths[widest] -= max(min(excess, widths[widest] - WIDTH), 1)
    yield table.title
    for line in lines:
        cells = (
            _name(cell, width) if c.text else cell.rjust(width)
            for cell, width, c in zip(line, widths, columns, strict=True)
        )
        yield _fitted(_GAP + _GAP.join(cells), WIDTH).rstrip()
    if len(table.rows) > len(rows):
        yield f"{_GAP}… and {len(table.rows) - len(rows):,} more, in --json and --html"
    yield from _wrapped(table.legend, _GAP)
