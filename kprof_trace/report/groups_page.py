"""What a summary says of its groups."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from kprof_trace.analysis.summary.groups import Coverage, GroupRow
from kprof_trace.knowledge.kernel_names import ShortNames
from kprof_trace.report.folding import Folding
from kprof_trace.report.ordering import Order
from kprof_trace.report.page import CALLS, PEAK, TOTAL_MS, Heading, Section, group_titles, marked_section
from kprof_trace.util.choices import By
from kprof_trace.util.text import clipped, duration, giga, milliseconds, percent

_ROWS, _TREE_ROWS = 20, 40
_WORTH_MENTIONING = 0.05  # work with no owner is mentioned from this share of the time on
_MOSTLY_KNOWN = 0.99
HOW_TO_RECORD = {
    By.OPERATOR: "The trace has no operators that launch its work. Record with the CPU's activity on.",
    By.SHAPE: "The trace has no shapes. Record with shapes=True, or torch's record_shapes=True.",
    By.MODULE: "The trace has no modules. Record with modules=True (--modules), or torch's with_stack=True.",
    By.LINE: "The trace has no Python frames. Record with stacks=True (--stacks), or torch's with_stack=True.",
    By.RANGE: "The trace has no ranges around its work. Mark some with kprof_trace.annotate() or record_function().",
}


def section(rows: list[GroupRow], by: By, order: Order, short: ShortNames) -> Section[GroupRow]:
    if by.is_tree:
        rows = (order if order.column else Order("total", ("total_ns",))).sorted(_folded(rows))
    has_backward = any(row.backward_ns for row in rows)
    is_masked = any(row.useful_flops != row.flops for row in rows)
    headings: list[Heading[GroupRow]] = [
        Heading(by.value, group_titles(by, short), is_text=True),
        Heading("", _marks, is_text=True),
        CALLS,
        TOTAL_MS,
        Heading("self ms", lambda row: row.self_ns if by.is_tree else None, milliseconds),
        Heading("backward", lambda row: row.backward_ns if has_backward else None, milliseconds),
        Heading("share", lambda row: row.share, percent, dispensable=2),
        Heading("GB", lambda row: row.bytes, giga),
        Heading("GFLOP", lambda row: row.flops, giga),
        Heading("useful", lambda row: row.useful_flops if is_masked else None, giga, dispensable=1),
        Heading("GB/s", lambda row: row.bytes_per_s, giga, dispensable=4),
        Heading("GFLOP/s", lambda row: row.flops_per_s, giga, dispensable=3),
        PEAK,
    ]
    shown = order.first(rows, order.top or (_TREE_ROWS if by.is_tree else _ROWS), lambda row: row.total_ns)
    return marked_section(f"By {by}", headings, rows, shown, _marks)


def headlines(rows: list[GroupRow], coverage: Coverage) -> Iterator[str]:
    by, whole = By(coverage.by), sum(row.self_ns for row in rows)
    if not whole or by is By.KERNEL:
        return
    if not coverage.is_recorded and 2 * coverage.replayed_ns < whole:
        yield HOW_TO_RECORD[by]
        return
    owned = [row for row in (_folded(rows) if by.is_tree else rows) if row.path and row.self_ns]
    if top := max(owned, key=lambda row: row.self_ns, default=None):
        name = " / ".join(top.path[-2:]) if by.is_tree and not any(map(str.isalpha, top.name)) else top.name
        share = (top.share or 0) * top.self_ns / top.total_ns
        what = f"{by} with most time{' of its own' if by.is_tree else ''} is {clipped(name, 120)}"
        yield f"The {what}: {duration(top.self_ns)}, or {percent(share)} of all."
    if coverage.unowned_ns >= _WORTH_MENTIONING * whole:
        causes = {"has no launch in the trace": coverage.without_launch_ns}
        causes |= {"was replayed from graphs that no capture explains": coverage.replayed_ns}
        because = " and ".join(f"{percent(time / whole)} {cause}" for cause, time in causes.items() if time)
        yield f"{percent(coverage.unowned_ns / whole)} of the time has no owner{f': {because}' if because else ''}."
    if coverage.replayed_ns >= _WORTH_MENTIONING * whole:
        yield "To see inside those graphs, record with kprof run, or give a profile of their capture as another input."


def _folded(rows: list[GroupRow]) -> list[GroupRow]:
    return Folding(lambda row: row.total_ns, lambda row: (row.kernels, row.flops), _merged).fold(rows)


def _marks(row: GroupRow) -> str:
    is_partial = row.bytes is not None and (row.bytes_known_share or 0) < _MOSTLY_KNOWN
    flags = {"^": row.above_peak, "~": row.estimated, "+": is_partial, "?": row.implausible}
    return "".join(mark for mark, is_set in flags.items() if is_set)


def _merged(rows: Sequence[GroupRow]) -> GroupRow:
    """Merge folded rows. Amounts are summed, and rates are averaged by time."""
    total = sum(row.total_ns for row in rows)
    cells: dict[str, Any] = {}
    for name in ("calls", "total_ns", "self_ns", "backward_ns", "share", "kernels", "bytes", "flops", "useful_flops"):
        known = [getattr(row, name) for row in rows if getattr(row, name) is not None]
        cells[name] = sum(known) if known else None
    for name in ("percent_of_peak", "bytes_per_s", "flops_per_s", "bytes_known_share", "flops_known_share"):
        is_known = total and all(getattr(row, name) is not None for row in rows)
        cells[name] = sum(getattr(row, name) * row.total_ns for row in rows) / total if is_known else None
    for name in ("above_peak", "estimated", "implausible"):
        cells[name] = any(getattr(row, name) for row in rows)
    return replace(rows[0], **cells)
