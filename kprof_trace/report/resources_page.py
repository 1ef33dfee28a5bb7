"""What a summary says of collectives and compilation."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from kprof_trace.analysis.summary.collectives import CollectiveRow
from kprof_trace.analysis.summary.compilation import CompilationRow, GraphBreakRow
from kprof_trace.analysis.summary.summary import Summary
from kprof_trace.report import memory_page
from kprof_trace.report.page import CALLS, RANK, TOTAL_MS, Heading, Section
from kprof_trace.util.text import clipped, count, counted, duration, giga, listing, milliseconds, size

_ROWS = 8
_GRAPH_BREAKS: list[Heading[GraphBreakRow]] = [
    Heading("place", lambda row: row.place, is_text=True),
    Heading("reason", lambda row: row.reason, is_text=True),
]


def sections(summary: Summary, top: int | None) -> list[Section[Any]]:
    return [
        _collectives(summary.collectives, top or _ROWS),
        *memory_page.sections(summary, top or _ROWS),
        _compilations(summary.compilations, top or _ROWS),
        Section("Graph breaks", _GRAPH_BREAKS, summary.graph_breaks, top or _ROWS),
    ]


def headlines(summary: Summary) -> Iterator[str]:
    yield from memory_page.headlines(summary.memory, summary.memory_owners)
    if rows := summary.compilations:
        ranks = len({row.rank for row in rows})
        each = " on each rank that compiled" if ranks > 1 else ""
        sentence = f"Compiling took {duration(sum(row.duration_ns for row in rows) / ranks)}{each}."
        if again := [row for row in rows if row.is_recompile and not (row.is_backward or row.hit_limit)]:
            first = again[0]
            name = first.function or f"function {first.compile_id}"
            step, reason = "" if first.step is None else f" in step {first.step}", first.reason
            sentence += f" {counted(len(again), 'recompile')}; the first is of {name}{step}"
            sentence += f": {clipped(reason, 160)}." if reason else "."
        if given_up := dict.fromkeys(row.function for row in rows if row.hit_limit):
            sentence += f" The limit on recompiles was reached, so new cases of {listing(given_up, 3)} run uncompiled."
        yield sentence


def _collectives(rows: list[CollectiveRow], terminal_rows: int) -> Section[CollectiveRow]:
    def mark(row: CollectiveRow) -> str:
        return "≥" if row.includes_wait and row.algorithm_bytes_per_s else ""

    headings: list[Heading[CollectiveRow]] = [
        Heading("collective", lambda row: row.name, is_text=True),
        Heading("group", lambda row: row.group, is_text=True),
        Heading("ranks", lambda row: row.group_size, count),
        Heading("message", lambda row: row.bytes, size),
        CALLS,
        TOTAL_MS,
        Heading("wait", lambda row: row.wait_ns, milliseconds),
        Heading("transfer", lambda row: row.transfer_ns, milliseconds),
        Heading("", mark, is_text=True),
        Heading("alg GB/s", lambda row: row.algorithm_bytes_per_s, giga),
        Heading("bus GB/s", lambda row: row.bus_bytes_per_s, giga),
    ]
    legend = "≥ not matched on every rank of its group, so the time includes any wait for the others"
    return Section("Collectives", headings, rows, terminal_rows, legend if any(map(mark, rows)) else "")


def _compilations(rows: list[CompilationRow], terminal_rows: int) -> Section[CompilationRow]:
    def kind(row: CompilationRow) -> str:
        if row.hit_limit:
            return "gave up"
        return "backward" if row.is_backward else {True: "recompile", False: "first", None: ""}[row.is_recompile]

    headings: list[Heading[CompilationRow]] = [
        RANK,
        Heading("step", lambda row: row.step),
        Heading("function", lambda row: row.function or row.compile_id, is_text=True),
        Heading("", kind),
        Heading("ms", lambda row: row.duration_ns, milliseconds),
        Heading("reason", lambda row: row.reason, is_text=True),
    ]
    return Section("Compilations", headings, rows, terminal_rows, is_highlighted=lambda row: bool(row.is_recompile))
