"""What a summary says, and in which order."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator
from typing import Any

from kprof_trace.analysis.operator_log import spell_tensor
from kprof_trace.report.page import Column, Page, Row, Table, count, digits, giga, milliseconds, percent
from kprof_trace.text import clipped, counted, duration, short_kernel_name, size

_MARKS = {
    "far_from_peak": ("!", "long and far from the peak"),
    "estimated": ("~", "bytes and FLOPs are estimates"),
    "partial": ("+", "some calls have unknown bytes, so GB is a lower bound"),
    "implausible": ("?", "includes an implausible duration"),
}
_MARK_COLUMN = Column("", "marks", text=True)
_TOTALS = [
    Column("kernels", "kernels", count),
    Column("kernel ms", "total_ns", milliseconds),
    Column("GB", "bytes", giga),
    Column("GFLOP", "flops", giga),
    _MARK_COLUMN,
]


def page(data: dict[str, Any]) -> Page:
    times = [
        Column(f"{name} ms", f"{name}_ns", milliseconds)
        for name in ("span", "busy", "idle", "compute", "comm", "overlap")
    ]
    devices = [row | {"title": " · ".join(filter(None, [row["name"], row["model"]]))} for row in data["devices"]]
    kernels = [
        Column("kernel", "short", text=True),
        _MARK_COLUMN,
        Column("calls", "calls", count),
        Column("total ms", "total_ns", milliseconds),
        Column("typical ms", "typical_ns", milliseconds),
        Column("share", "share", percent),
        Column("GB", "known_bytes", giga),
        Column("GB/s", "bytes_per_s", giga),
        Column("GFLOP/s", "flops_per_s", giga),
        Column("peak", "percent_of_peak", lambda value: f"{digits(value)}%"),
        Column("kind", "kind", text=True, brief=False),
    ]
    stragglers = [
        Column("rank", "rank"),
        Column("last in", "collectives", count),
        Column("wait ms", "wait_ns", milliseconds),
        Column("per step", "wait_ns_per_step", milliseconds),
        Column("meanwhile in", "doing", text=True),
        Column("slower than others in", "cause", text=True),
        Column("by ms", "cause_ns", milliseconds),
    ]
    steps = [Column("rank", "rank"), Column("step", "step"), Column("ms", "duration_ns", milliseconds), *_TOTALS]
    named = [row | {"partial": row["bytes"] != row["known_bytes"]} for row in with_short_names(data["kernels"])]
    tables = [
        _table("Kernels", kernels, named, 15),
        _table(
            "Devices", [Column("rank", "rank"), Column("device", "title", text=True), *times, _MARK_COLUMN], devices, 16
        ),
        _table("Stragglers", stragglers, data["stragglers"], 4),
        _table(
            "Graphs", [Column("graph", "name", text=True), Column("calls", "calls", count), *_TOTALS], data["graphs"], 8
        ),
        _table("Steps", steps, data["steps"], 8),
    ]
    return Page("Summary", list(_headlines(data)), tables, data["notes"], list(_operator_lines(data.get("ops"))))


def with_short_names(rows: list[Row]) -> list[Row]:
    """Number the kernels whose short names are the same."""
    shorts = [short_kernel_name(row["name"]) for row in rows]
    totals, seen, named = Counter(shorts), Counter[str](), []
    for row, short in zip(rows, shorts, strict=True):
        seen[short] += 1
        named.append(row | {"short": short + f" ({seen[short]})" * (totals[short] > 1)})
    return named


def _table(title: str, columns: list[Column], rows: list[Row], limit: int) -> Table:
    marked = [row | {"marks": "".join(mark for key, (mark, _) in _MARKS.items() if row.get(key))} for row in rows]
    legend = "; ".join(
        f"{mark} {meaning}" for key, (mark, meaning) in _MARKS.items() if any(row.get(key) for row in rows)
    )
    return Table(title, columns, marked, limit, legend, lambda row: row.get("far_from_peak") or row.get("implausible"))


def _headlines(data: dict[str, Any]) -> Iterator[str]:
    totals, devices = data["totals"], data["devices"]
    if not totals["kernels"]:
        yield "No kernel matches the filter." if devices else "The trace has no kernels, copies or operators."
    else:
        amounts = [size(totals["bytes"])] if totals["bytes"] is not None else []
        amounts += [f"{giga(totals['flops'])} GFLOP"] if totals["flops"] is not None else []
        known = f", with {' and '.join(amounts)} known" if amounts else ""
        doubt = " That includes an implausible duration." * totals["implausible"]
        yield f"{counted(totals['kernels'], 'kernel run')} took {duration(totals['total_ns'])}{known}.{doubt}"
    if span := sum(device["span_ns"] for device in devices):
        exposed = sum(device["comm_ns"] - device["overlap_ns"] for device in devices) / span
        subject = devices[0]["name"] + " is" if len(devices) == 1 else f"The {len(devices)} devices are"
        waiting = f", and in communication alone for {percent(exposed)}" if exposed else ""
        yield f"{subject} idle for {percent(sum(device['idle_ns'] for device in devices) / span)} of the span{waiting}."
    if data["steps"]:
        typical = statistics.median(step["duration_ns"] for step in data["steps"])
        steps = counted(len({step["step"] for step in data["steps"]}), "step")
        yield f"A typical step takes {duration(typical)}, over {steps}."
    for late in data["stragglers"][:1]:
        cost = f"{duration(late['wait_ns_per_step'])} a step" if late["wait_ns_per_step"] else duration(late["wait_ns"])
        cause = ""
        if late["cause"]:
            cause = (
                f'. In all, it spends {duration(late["cause_ns"])} more than they do in "{clipped(late["cause"], 60)}"'
            )
        yield f"The other ranks wait {cost} for rank {late['rank']}{cause}."


def _operator_lines(entries: list[Row] | None) -> Iterator[str]:
    if entries is None:
        return
    yield "Operators" if entries else "Operators: none"
    several = len({entry["rank"] for entry in entries}) > 1
    for entry in entries:
        values = [*map(_tensor, entry["inputs"] or ()), *_scalars(entry["scalars"] or {})]
        results = " -> " + ", ".join(map(_tensor, entry["outputs"])) if entry["outputs"] else ""
        number = f"{entry['rank']}#{entry['op']}" if several else f"#{entry['op']}"
        yield f"{number:>7} {duration(entry['duration_ns']):>8}  {entry['name']}({', '.join(values)}){results}"
        for kernel in entry["kernels"]:
            if kernel["name"] != entry["name"]:
                shape = "".join(f"  {key} {kernel[key]}".replace(", ", ",") for key in ("grid", "block") if kernel[key])
                name = clipped(kernel["name"], max(77 - len(shape), 20))
                yield f"{duration(kernel['duration_ns']):>16}    └ {name}{shape}"


def _tensor(tensor: Row) -> str:
    identity = f"t{tensor['tensor']}:" if "tensor" in tensor else ""
    device = f"@{tensor['device']}" if tensor.get("device", "cpu") != "cpu" else ""
    return identity + spell_tensor(tensor) + device


def _scalars(scalars: Row) -> list[str]:
    return [str(value) if name.isdigit() else f"{name}={value}" for name, value in scalars.items()]
