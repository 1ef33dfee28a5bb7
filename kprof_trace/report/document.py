"""The HTML report: one file that needs no network."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from plotly.offline import get_plotlyjs

from kprof_trace.analysis.inspect.chart_data import ChartData
from kprof_trace.analysis.summary.summary import Summary
from kprof_trace.report import first_screen, groups_page, html, summary_page
from kprof_trace.report.base import Report, page_of, result_of
from kprof_trace.report.charts import changes, flame, machine, memory, rates, resources, steps
from kprof_trace.report.charts.chart import Chart
from kprof_trace.report.ordering import Order
from kprof_trace.report.page import Heading, Page, Section
from kprof_trace.util.choices import By
from kprof_trace.util.text import clipped, printable

_MOST_ROWS, _LONGEST_CELL = 20_000, 2000


def of_job(title: str, explanation: Report | str, summary: Report, data: ChartData) -> str:
    """Render a job's page. If there is no explanation, `explanation` is a text that says why."""
    result: Summary = result_of(summary)
    page, charts = page_of(summary), list[Chart]()
    subject, *headlines = page.headlines
    figures: dict[str, Any] = {}
    if data.shapes and not (result.grouping and result.grouping.by == By.SHAPE):
        page = replace(page, sections=[*page.sections, groups_page.section(data.shapes, By.SHAPE, Order(), page.short)])
    if isinstance(explanation, str):
        page = replace(page, verdict=explanation)
    else:
        why, explained = page_of(explanation), result_of(explanation)
        page = replace(page, verdict=explained.verdict, items=why.items, sections=[*page.sections, *why.sections])
        headlines = list(dict.fromkeys([*why.headlines[1:], *summary_page.headlines(result, with_times=False)]))
        figures = {"tiles": list(first_screen.tiles(explained)), "categories": first_screen.categories(explained)}
        figures["category_title"] = "The GPU's time" if explained.gpus else "The operators' time"
        charts += steps.paths(explained, why.short)
    if data.filter:
        headlines.insert(0, f"Kernels are filtered by {data.filter!r}. The verdict and the steps are of the whole job.")
    scope = ", summed over ranks" if len({device.rank for device in result.devices}) > 1 else ""
    names = {row.name: page.short(row.name) for row in result.kernels}
    charts += [
        *steps.heat_map(data.rank_steps),
        *flame.chart(data.owners, page.short, scope),
        *rates.roofline(result.kernels, names, data.shapes, result.devices, scope),
        *rates.bandwidths(result.kernels, names, result.devices),
        *resources.collectives(result.collectives),
        *memory.by_role(data.memory, data.start),
        *memory.alive_at_peak(result.memory, result.memory_owners),
        *machine.chart(data.machine, data.start),
    ]
    subtitle = subject.removeprefix(title).removeprefix(": ")
    return _render(replace(page, headlines=headlines), charts, title, subtitle, **figures)


def of_comparison(report: Report) -> str:
    page = page_of(report)
    title, *headlines = (line for line in page.headlines if line != page.verdict)
    return _render(replace(page, headlines=headlines), list(changes.charts(result_of(report), page.short)), title)


def of_page(report: Report, title: str) -> str:
    """Render a report that has no charts."""
    page = page_of(report)
    return _render(replace(page, headlines=[line for line in page.headlines if line != page.verdict]), [], title)


def _render(page: Page, charts: Sequence[Chart], title: str, subtitle: str = "", **figures: Any) -> str:
    """Tables go in as data, and the page makes elements only for the rows that it shows."""
    sections = [section for section in (*page.sections, html.notes_section(page)) if section.rows]
    data = {"charts": list(map(vars, charts)), "tables": list(map(_table, sections))}
    library = get_plotlyjs() if charts else ""
    listing = "\n".join(map(printable, page.listing[:_MOST_ROWS]))
    return html.render(
        "document.html",
        page=page,
        title=title,
        subtitle=subtitle,
        data=data,
        library=library,
        listing=listing,
        **figures,
    )


def _table(section: Section[Any]) -> dict[str, Any]:
    rows = section.rows[:_MOST_ROWS]
    more = len(section.rows) - len(rows)
    return {
        "title": printable(section.title),
        "legend": f"{more:,} more rows are only in --json. {section.legend}" if more else section.legend,
        "columns": [_column(heading, rows) for heading in section.known_headings(rows)],
        "names": [printable(getattr(row, "name", "")) for row in rows],
        "searched": [printable(getattr(row, "operator", None) or "") for row in rows],
        "highlighted": [place for place, row in enumerate(rows) if section.is_highlighted(row)],
    }


def _column(heading: Heading[Any], rows: Sequence[Any]) -> dict[str, Any]:
    """Describe a column. Numbers are sorted by value, and texts as they are shown."""
    values = list(map(heading.value, rows))
    is_numeric = all(value is None or isinstance(value, int | float) for value in values)
    cells = [printable(clipped(heading.shown(value), _LONGEST_CELL)) for value in values]
    return {"title": heading.title, "isText": heading.is_text, "cells": cells, "keys": values if is_numeric else None}
