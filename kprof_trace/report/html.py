"""Lays a report out as HTML: one file that needs no network, or tables for Jupyter."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from typing import Any

from kprof_trace.report.page import Column, Page, Row, Table
from kprof_trace.text import clipped, printable

_NOTEBOOK_ROWS = 25
_MAX_ROWS = 20_000
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:"
_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #1d232b; background: #fff;
       max-width: 1200px; margin: 2em auto; padding: 0 1em }
h1 { margin-bottom: .3em } h2 { font-size: 1.15em; margin: 1.6em 0 .4em } .lead { font-size: 1.08em; margin: .2em 0 }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(480px, 1fr)); gap: 1em; margin: 1.5em 0 }
.charts svg { width: 100%; height: auto } .scroll { max-height: 32em; overflow: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .25em .6em; text-align: right; border-bottom: 1px solid #e3e7ec; white-space: nowrap }
th { position: sticky; top: 0; background: #f3f5f8; cursor: pointer }
th[aria-sort=ascending]::after { content: " ▲" } th[aria-sort=descending]::after { content: " ▼" }
.text { text-align: left } .long { text-align: left; white-space: normal; overflow-wrap: anywhere; min-width: 16em }
tr.highlight { background: #fff1e8 }
input { font: inherit; padding: .4em .6em; width: 24em; max-width: 100% } small { color: #5b6572 }
"""
_SCRIPT = """
const sortKey = cell => "value" in cell.dataset ? Number(cell.dataset.value) : cell.textContent;
for (const heading of document.querySelectorAll("th")) heading.addEventListener("click", () => {
  const down = heading.ariaSort !== "descending", body = heading.closest("table").tBodies[0];
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = down ? "descending" : "ascending";
  const keyed = [...body.rows].map(row => [sortKey(row.cells[heading.cellIndex]), row]);
  keyed.sort(([a], [b]) => ((a > b) - (a < b)) * (down ? -1 : 1));
  for (const [, row] of keyed) body.append(row);
});
document.querySelector("input").addEventListener("input", event => {
  const wanted = event.target.value.toLowerCase();
  for (const row of document.querySelectorAll("tbody tr"))
    row.hidden = !(row.textContent + row.title).toLowerCase().includes(wanted);
});
"""


def document(page: Page, charts: Iterable[str]) -> str:
    """`charts` are SVG."""
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>{_text(page.title)}</title>'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}"><link rel="icon" href="data:,">'
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style></head><body>\n'
        f'<h1>{_text(page.title)}</h1>{_headlines(page)}<div class="charts">{"".join(charts)}</div>\n'
        '<input type="search" placeholder="Search the tables" aria-label="Search the tables">\n'
        f"{_tables(page, _MAX_ROWS)}<script>{_SCRIPT}</script></body></html>\n"
    )


def fragment(page: Page) -> str:
    return f'<div class="tex2jax_ignore mathjax_ignore">{_headlines(page)}{_tables(page, _NOTEBOOK_ROWS)}</div>'


def _text(value: Any) -> str:
    return escape(printable(value))


def _headlines(page: Page) -> str:
    return "".join(f'<p class="lead">{_text(line)}</p>' for line in page.headlines)


def _tables(page: Page, limit: int) -> str:
    keys = ("severity", "reason", "count", "message", "advice")
    notes = Table("Notes", [Column(key, key, text=key in keys[3:]) for key in keys], page.notes, limit)
    listing = "\n".join(map(_text, page.listing[:limit]))
    pieces = [_table(table, limit) for table in page.tables if table.rows] + [f"<pre>{listing}</pre>"] * bool(listing)
    return "\n".join([*pieces, _table(notes, limit) if page.notes else "<h2>Notes</h2><p>None.</p>"])


def _table(table: Table, limit: int) -> str:
    headings = "".join(f"<th{_aligned(column)}>{_text(column.title)}</th>" for column in table.columns)
    rows = "\n".join(_row(table, row) for row in table.rows[:limit])
    more = f"{len(table.rows) - limit:,} more rows are not shown. " * (len(table.rows) > limit)
    return (
        f'<h2>{_text(table.title)}</h2><div class="scroll"><table><thead><tr>{headings}</tr></thead>'
        f"<tbody>{rows}</tbody></table></div><small>{more}{_text(table.legend)}</small>"
    )


def _aligned(column: Column) -> str:
    return ' class="text"' * column.text


def _row(table: Table, row: Row) -> str:
    cells = []
    for column in table.columns:
        value = row[column.key]
        number = "-Infinity" if value is None and not column.text else value if isinstance(value, int | float) else None
        sortable = "" if number is None else f' data-value="{number}"'
        text = clipped(column.cell(row), 400)
        style = ' class="long"' if len(text) > 40 else _aligned(column)
        cells.append(f"<td{style}{sortable}>{_text(text)}</td>")
    highlight = ' class="highlight"' * bool(table.highlight(row))
    return f'<tr{highlight} title="{_text(row.get("name", ""))}">{"".join(cells)}</tr>'
