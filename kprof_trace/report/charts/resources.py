"""The chart of collectives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kprof_trace.analysis.summary.collectives import CollectiveRow
from kprof_trace.report.charts.chart import COLOURS, MOST_BARS, Chart, bars, hover, label, ranking
from kprof_trace.util.text import counted, duration, giga, size


def collectives(every_row: Sequence[CollectiveRow]) -> Iterator[Chart]:
    rows = [row for row in every_row if row.total_ns][:MOST_BARS]
    if not rows:
        return
    unmatched = [row.total_ns - (row.transfer_ns or 0) - (row.wait_ns or 0) for row in rows]
    data = []
    for name, colour, times in (
        ("transfer", COLOURS["communication"], [row.transfer_ns or 0 for row in rows]),
        ("waiting for a late rank", COLOURS["waiting"], [row.wait_ns or 0 for row in rows]),
        ("either: not matched across ranks", COLOURS["unknown"], unmatched),
    ):
        hovers = [_hover(row, f"{name}: {duration(time)}") for row, time in zip(rows, times, strict=True)]
        data += [bars(name, colour, [time / 1e6 for time in times], hovers)] if any(times) else []
    caption = "Times are summed over ranks, whether or not they overlap with compute."
    if len(every_row) > len(rows):
        caption += f" These are the longest {len(rows)} of {len(every_row):,}."
    yield ranking("collectives", "Collectives", caption, list(map(_title, rows)), data, "ms", showlegend=True)


def _title(row: CollectiveRow) -> str:
    ranks = row.group_size and counted(row.group_size, "rank")
    details = [row.name, row.bytes is not None and size(row.bytes), ranks, row.group and f"group {row.group}"]
    return ", ".join(detail for detail in details if isinstance(detail, str) and detail)


def _hover(row: CollectiveRow, share: str) -> str:
    rates = (("algorithm", row.algorithm_bytes_per_s), ("bus", row.bus_bytes_per_s))
    bound = "at least " if row.includes_wait else ""
    lines = [f"{name} bandwidth {bound}{giga(rate)} GB/s" for name, rate in rates if rate]
    total = f"{duration(row.total_ns)} in {counted(row.calls, 'call')}"
    return hover(label(_title(row)), f"<b>{share}</b>", total, *lines)
