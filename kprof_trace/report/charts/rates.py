"""Work against its device's limits: the roofline, and the bandwidth of work that has no FLOPs to count."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kprof_trace.analysis.summary.devices import DeviceRow
from kprof_trace.analysis.summary.groups import GroupRow
from kprof_trace.analysis.summary.kernels import KernelRow
from kprof_trace.report.charts.chart import COLOURS, MOST_BARS, Chart, Spec, axis, bars, hover, label, ranking
from kprof_trace.report.page import brief_shape
from kprof_trace.util.text import counted, digits, duration, giga, percent

_MOST_POINTS, _MOST_TICKS, _LEAST_DECADES = 400, 7, 2
_LEAST_POINT = 0.002  # points with less than this share of the longest one's time would stretch both axes
_KNOWN = 0.99  # a group is plotted if its bytes and FLOPs are known for this share of its time
_LIMIT = {"color": COLOURS["operator"], "width": 2}


class _RooflinePoint(NamedTuple):
    name: str
    row: KernelRow | GroupRow
    bytes_per_s: float
    flops_per_s: float


def _hover(name: str, row: KernelRow | GroupRow) -> str:
    rates = [f"{giga(rate)} {unit}" for rate, unit in ((row.flops_per_s, "GFLOP/s"), (row.bytes_per_s, "GB/s")) if rate]
    return hover(
        f"<b>{label(name, 120)}</b>",
        f"{duration(row.total_ns)} in {counted(row.calls or 0, 'call')}, {percent(row.share or 0)} of all",
        ", ".join(rates) + (" (estimated)" if row.estimated else ""),
        None if row.percent_of_peak is None else f"{digits(row.percent_of_peak)}% of its own peak",
    )


def roofline(
    kernels: Sequence[KernelRow],
    short: Mapping[str, str],
    shapes: Sequence[GroupRow],
    devices: Sequence[DeviceRow],
    scope: str,
) -> Iterator[Chart]:
    """Plot the work whose bytes and FLOPs are known for the same calls, since only then is their ratio valid."""
    named: list[tuple[str, KernelRow | GroupRow]] = [
        (brief_shape(row.name), row)
        for row in shapes
        if row.path and min(row.bytes_known_share or 0, row.flops_known_share or 0) >= _KNOWN and row.flops_per_s
    ]
    noun = "an operator on one shape" if named else "a kernel"
    if not named:
        named += [(short[row.name], row) for row in kernels if row.bytes and row.flops]
    rated = [_RooflinePoint(name, row, row.bytes_per_s or 0, row.flops_per_s or 0) for name, row in named]
    rated = [point for point in rated if point.bytes_per_s and point.flops_per_s]
    points = sorted((point for point in rated if not point.row.above_peak), key=lambda point: -point.row.total_ns)
    if not points:
        return
    above_peak, points = len(rated) - len(points), points[:_MOST_POINTS]
    points = [point for point in points if point.row.total_ns >= _LEAST_POINT * points[0].row.total_ns]
    across, up = [one.flops_per_s / one.bytes_per_s for one in points], [one.flops_per_s / 1e9 for one in points]
    sizes = [7 + 24 * math.sqrt(point.row.total_ns / points[0].row.total_ns) for point in points]
    scatter = {
        "type": "scatter",
        "mode": "markers",
        "x": across,
        "y": up,
        "marker": {"size": sizes, "color": COLOURS["compute"], "opacity": 0.65, "line": {"width": 0}},
        "hoverinfo": "skip",
        "showlegend": False,
    }
    # plotly.js names the smallest marker under the pointer. Among these, which are all alike, it names the nearest.
    hovers = {"hovertext": [_hover(point.name, point.row) for point in points], "hoverinfo": "text"}
    centres = scatter | hovers | {"marker": {"size": 2, "color": COLOURS["module"]}}
    roofs = list(_roofs(devices, min(across) / 3, max(across) * 3))
    share = percent(sum(point.row.share or 0 for point in points))
    caption = f"Each point is {noun}, and larger if it takes longer. They are {share} of the kernel time{scope}."
    if above_peak:
        caption += f" Left out, with a rate above the peak: {above_peak:,}."
    if not roofs:
        caption += " No peak is known: give --peak-gb-per-s and --peak-tflops."
    caption += " Drag to zoom, and double-click to go back."
    heights = [*up, *(height for roof in roofs for height in roof["y"])]
    layout = {
        "xaxis": _log_axis("FLOPs per byte", [*across, *(ratio for roof in roofs for ratio in roof["x"])]),
        "yaxis": _log_axis("GFLOP/s", heights),
        "showlegend": bool(roofs),
        "dragmode": "zoom",
    }
    yield Chart("roofline", "Roofline", caption, [*roofs, scatter, centres], layout, 380)


def _log_axis(title: str, values: Sequence[float]) -> Spec:
    """Span more than a factor of ten, so that rounding does not look like a difference. Ticks are powers of ten."""
    low, high = math.log10(min(values)), math.log10(max(values))
    margin = max((_LEAST_DECADES - (high - low)) / 2, 0.15)
    ticks = {"dtick": math.ceil((high - low + 2 * margin) / _MOST_TICKS), "exponentformat": "none"}
    return axis(title, type="log", range=[low - margin, high + margin], separatethousands=True, **ticks)


def _roofs(devices: Sequence[DeviceRow], least: float, most: float) -> Iterator[Spec]:
    limits = {(one.peak_bytes_per_s, one.peak_flops): one for one in devices if one.peak_bytes_per_s or one.peak_flops}
    for ((bandwidth, flops), device), dash in zip(limits.items(), ("solid", "dash", "dot"), strict=False):
        ridge = [flops / bandwidth * factor for factor in (1 / 2, 1, 2)] if flops and bandwidth else []
        across = sorted([least, most, *ridge])
        peaks = [f"{giga(bandwidth)} GB/s"] if bandwidth else []
        peaks += [f"{digits(flops / 1e12)} TFLOP/s {device.peak_precision or ''}".strip()] if flops else []
        yield {
            "type": "scatter",
            "mode": "lines",
            "name": f"{label(device.peaks_of or 'Peak', 24)}: {', '.join(peaks)}",
            "x": across,
            "y": [min(ratio * (bandwidth or math.inf), flops or math.inf) / 1e9 for ratio in across],
            "line": _LIMIT | {"dash": dash},
            "hoverinfo": "skip",
        }


def bandwidths(kernels: Sequence[KernelRow], short: Mapping[str, str], devices: Sequence[DeviceRow]) -> Iterator[Chart]:
    rated = (row for row in kernels if row.bytes_per_s and not row.known_flops and not row.above_peak)
    rows = sorted((row for row in rated if row.kind == "compute"), key=lambda row: -row.total_ns)[:MOST_BARS]
    if not rows:
        return
    names = [short[row.name] for row in rows]
    rates = [(row.bytes_per_s or 0) / 1e9 for row in rows]
    data = bars("", COLOURS["compute"], rates, list(map(_hover, names, rows)))
    peaks = {device.peak_bytes_per_s for device in devices} - {None}
    peak = peaks.pop() if len(peaks) == 1 else None
    caption = "The longest kernels that have bytes to count and no FLOPs, with their share of the kernel time."
    caption += f" The line is the peak, {giga(peak)} GB/s." if peak else ""
    titles = [f"{percent(row.share or 0)} · {name}" for name, row in zip(names, rows, strict=True)]
    found = ranking("bandwidth", "Bandwidth", caption, titles, [data], "GB/s")
    if peak:
        line = {"type": "line", "x0": peak / 1e9, "x1": peak / 1e9, "yref": "paper", "y0": 0, "y1": 1, "line": _LIMIT}
        found.layout["shapes"] = [line]
    yield found
