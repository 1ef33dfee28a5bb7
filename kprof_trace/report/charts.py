"""The charts of the HTML reports, drawn by Matplotlib as inline SVG."""

from __future__ import annotations

import io
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from kprof_trace.report.page import digits, short_names
from kprof_trace.text import clipped, printable

Row = dict[str, Any]  # as in a report's JSON

_BLUE, _ORANGE, _GREEN, _RED, _GREY = "#3b78c3", "#e8883a", "#3d9a6b", "#cf4b41", "#cdd3db"
# Text stays text: no glyph outlines, and no dollar signs read as mathematics.
_SETTINGS: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "legend.frameon": False,
}
_MAX_BARS, _MAX_STEP_BARS = 64, 120
_KIND_COLOURS = {"compute": _BLUE, "communication": _ORANGE, "copy": _GREEN, "launch": "#8a67b8", "host": "#d9b310"}
_KIND_COLOURS |= {"input": _RED, "compile": "#7a5230", "unknown": _GREY}


def for_report(data: dict[str, Any]) -> Iterator[str]:
    """Yield the charts for which a report has data."""
    plans: list[tuple[str, Callable[..., None], list[Row]]]
    if "bound" in data:
        whole = {f"{row['kind']}_ns": row["total_ns"] for row in data["kinds"]}
        yield _svg("Where each step's time went", _step_paths, data["steps"] or [{"step": "all", **whole}])
        return
    if "gate" in data:
        plans = [
            ("Largest changes by kernel", _changes, _with_short_names(data["kernels"])),
            ("Largest changes by operator", _changes, data["operators"]),
            ("Largest changes by annotation", _changes, data["annotations"]),
        ]
    else:
        kernels = [kernel for kernel in _with_short_names(data["kernels"]) if not kernel["above_peak"]]
        plans = [
            ("Device time", _device_times, data["devices"]),
            (
                "Kernels against the FLOP and bandwidth limits",
                lambda a, r: _roofline(a, r, data["devices"]),
                [k for k in kernels if k["bytes_per_s"] and k["flops_per_s"]],
            ),
            (
                "Bandwidth of the longest kernels",
                lambda a, r: _bandwidths(a, r, data["devices"]),
                [k for k in kernels if k["bytes_per_s"]],
            ),
        ]
    for title, draw, rows in [*plans, ("Step times", _step_times, data["steps"])]:
        if rows:
            yield _svg(title, draw, rows)


def _with_short_names(rows: list[Row]) -> list[Row]:
    names = short_names([row["name"] for row in rows])
    return [row | {"short": names[row["name"]]} for row in rows]


def _svg(title: str, draw: Callable[[Axes, list[Row]], None], rows: list[Row]) -> str:
    with matplotlib.rc_context(_SETTINGS | {"svg.hashsalt": title}), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about glyphs that only the browser needs to have
        figure, output = Figure((6.4, 3.4), layout="constrained"), io.StringIO()
        axes = figure.subplots()
        axes.set_title(title)
        draw(axes, rows)
        figure.savefig(output, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return output.getvalue()[output.getvalue().index("<svg") :]


def _label(row: Row) -> str:
    return clipped(printable(row.get("short", row["name"])), 38)


def _name_bars(axes: Axes, labels: list[str], unit: str) -> None:
    stride = max(len(labels) // 16, 1)
    axes.set_yticks(range(0, len(labels), stride), labels[::stride])
    axes.set_ylim(max(len(labels), 3) - 0.4, -0.6)
    axes.set_xlabel(unit)


def _peak(devices: list[Row], key: str) -> float | None:
    return max((device[key] for device in devices if device[key]), default=None)


def _device_times(axes: Axes, devices: list[Row]) -> None:
    devices = (
        sorted(devices, key=lambda device: -device["span_ns"])[:_MAX_BARS] if len(devices) > _MAX_BARS else devices
    )
    compute, comm, overlap, busy, idle = (
        np.array([device[f"{key}_ns"] / 1e6 for device in devices])
        for key in ("compute", "comm", "overlap", "busy", "idle")
    )
    shares = (compute - overlap, overlap, comm - overlap, busy - compute - comm + overlap, idle)
    left = np.zeros(len(devices))
    names = ("compute", "both", "communication", "copies", "idle")
    for name, widths, colour in zip(names, shares, (_BLUE, "#8a67b8", _ORANGE, _GREEN, _GREY), strict=True):
        axes.barh(range(len(devices)), widths, left=left, color=colour, label=name)
        left = left + widths
    _name_bars(axes, [f"rank {device['rank']} · {_label(device)}" for device in devices], "ms")
    axes.legend(ncols=5, loc="upper center", bbox_to_anchor=(0.45, -0.18), fontsize=8)


def _step_times(axes: Axes, steps: list[Row]) -> None:
    series: dict[tuple[str, int], list[Row]] = defaultdict(list)
    for step in steps:
        series[step.get("side") or f"rank {step['rank']}", step.get("run", 0)].append(step)
    for (name, run), rows in series.items():
        style: Any = {"color": {"before": _BLUE, "after": _ORANGE}.get(name), "label": None if run else name}
        axes.plot([row["step"] for row in rows], [row["time_ns"] / 1e6 for row in rows], ".-", linewidth=1, **style)
    axes.set(xlabel="step", ylabel="ms", ylim=(0, 1.1e-6 * max(step["time_ns"] for step in steps) or 1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if len({name for name, _ in series}) <= 8:
        axes.legend(ncols=4)


def _step_paths(axes: Axes, steps: list[Row]) -> None:
    """Of many steps, each bar is the slowest of its neighbours."""
    size = -(-len(steps) // _MAX_STEP_BARS)
    steps = [
        max(steps[first : first + size], key=lambda step: step.get("time_ns", 0))
        for first in range(0, len(steps), size)
    ]
    below = np.zeros(len(steps))
    for kind, colour in _KIND_COLOURS.items():
        heights = np.array([step.get(f"{kind}_ns", 0) / 1e6 for step in steps])
        if heights.any():
            axes.bar(range(len(steps)), heights, bottom=below, color=colour, label=kind)
            below = below + heights
    stride = max(len(steps) // 12, 1)
    axes.set_xticks(range(0, len(steps), stride), [str(step["step"]) for step in steps[::stride]])
    axes.set(xlabel="step" if size == 1 else f"the slowest of each {size} steps", ylabel="ms on the critical path")
    axes.set_xlim(-0.6, max(len(steps), 4) - 0.4)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), reverse=True)


def _roofline(axes: Axes, kernels: list[Row], devices: list[Row]) -> None:
    intensity = [kernel["flops_per_s"] / kernel["bytes_per_s"] for kernel in kernels]
    speed = [kernel["flops_per_s"] / 1e9 for kernel in kernels]
    axes.scatter(intensity, speed, [20 + 500 * (kernel["share"] or 0) for kernel in kernels], _BLUE, alpha=0.7)
    for kernel, point in zip(kernels[:4], zip(intensity, speed, strict=True), strict=False):
        axes.annotate(clipped(_label(kernel), 26), point, (0, -14), textcoords="offset points", fontsize=8, ha="center")
    across = np.geomspace(min(intensity) / 10, max(intensity) * 10, 200)
    bandwidth, flops = _peak(devices, "peak_bytes_per_s"), _peak(devices, "peak_flops")
    if bandwidth or flops:
        axes.plot(across, np.minimum(across * (bandwidth or np.inf), flops or np.inf) / 1e9, color=_RED, label="limit")
        axes.legend()
    unknown = "" if bandwidth and flops else "  (give --peak-gb-per-s and --peak-tflops for the limits)"
    axes.set(
        xscale="log", yscale="log", xlim=(across[0], across[-1]), xlabel="FLOPs per byte" + unknown, ylabel="GFLOP/s"
    )
    axes.set_ylim(min(speed) / 10, max(max(speed), (flops or 0) / 1e9) * 3)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: digits(value)))
        axis.set_minor_formatter(FuncFormatter(lambda *_: ""))


def _bandwidths(axes: Axes, kernels: list[Row], devices: list[Row]) -> None:
    kernels = kernels[:12]
    colours = [_ORANGE if kernel["far_from_peak"] else _BLUE for kernel in kernels]
    axes.barh(range(len(kernels)), [kernel["bytes_per_s"] / 1e9 for kernel in kernels], color=colours)
    if peak := _peak(devices, "peak_bytes_per_s"):
        axes.axvline(peak / 1e9, color=_RED)
    _name_bars(axes, list(map(_label, kernels)), "GB/s")


def _changes(axes: Axes, rows: list[Row]) -> None:
    rows = rows[:12]
    colours = [_GREY if row["verdict"] == "same" else _RED if row["change_ns"] > 0 else _GREEN for row in rows]
    noise = [(row["noise_ns"] or 0) / 1e6 for row in rows]
    axes.barh(range(len(rows)), [row["change_ns"] / 1e6 for row in rows], color=colours, xerr=noise, ecolor="#555")
    axes.axvline(0, color="#555", linewidth=0.8)
    _name_bars(axes, list(map(_label, rows)), "change in ms, with its noise")
