"""Lays a report out as HTML: one file that needs no network, or tables for Jupyter."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

from kprof_trace.analysis.rows import NoteRow
from kprof_trace.report.page import Heading, Page, Section
from kprof_trace.text import clipped, printable

_NOTEBOOK_ROWS, _MAX_ROWS = 25, 20_000
_WRAPPED_FROM, _MAX_CELL = 40, 400  # characters


class _Cell(NamedTuple):
    text: str
    style: str | None
    sort_key: float | str | None


def document(page: Page, charts: Sequence[str]) -> str:
    """`charts` are SVG."""
    return render("document.html", page=page, notes=_notes(page), charts=charts, limit=_MAX_ROWS)


def fragment(page: Page) -> str:
    return render("fragment.html", page=page, notes=_notes(page), limit=_NOTEBOOK_ROWS)


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kprof_trace.report"), autoescape=True, trim_blocks=True
    )
    environment.filters["printable"] = printable
    environment.globals["make_cell"] = _cell
    return environment


def _notes(page: Page) -> Section[NoteRow]:
    headings: list[Heading[NoteRow]] = [
        Heading("severity", lambda note: note.severity),
        Heading("reason", lambda note: note.reason),
        Heading("count", lambda note: note.count),
        Heading("message", lambda note: note.message, is_text=True),
        Heading("advice", lambda note: note.advice, is_text=True),
    ]
    return Section("Notes", headings, page.notes, len(page.notes))


def _cell(heading: Heading[Any], row: Any) -> _Cell:
    value, text = heading.value(row), printable(clipped(heading.cell(row), _MAX_CELL))
    style = "long" if len(text) > _WRAPPED_FROM else "text" if heading.is_text else None
    if value is None and not heading.is_text:
        return _Cell(text, style, "-Infinity")  # an unknown figure sorts below all others
    return _Cell(text, style, value if isinstance(value, int | float) else None)
