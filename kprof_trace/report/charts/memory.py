"""The charts of memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from kprof_trace.analysis.summary.memory import DeviceMemory, fullest, main_device
from kprof_trace.analysis.summary.memory.rows import MemoryOwnerRow, MemoryRow
from kprof_trace.model.memory import Use
from kprof_trace.report.charts.chart import COLOURS, MOST_BARS, Chart, Spec, axis, bars, hover, label, ranking
from kprof_trace.report.page import brief_line
from kprof_trace.util.text import size

# Those that last longest lie lowest.
_STACKED = {
    Use.PARAMETERS: "#35618f",
    Use.OPTIMIZER: "#8f7fb8",
    Use.GRADIENTS: "#c9794f",
    Use.ACTIVATIONS: COLOURS["memory"],
    Use.OTHER: COLOURS["unknown"],
}
_MOST_STEPS_MARKED, _MOST_DEVICES = 60, 16


def by_role(devices: Sequence[DeviceMemory], start: int) -> Iterator[Chart]:
    """One device is shown at a time, and first the fullest."""
    first = fullest(devices)
    used = sorted(
        (one for one in devices if one.row.peak_bytes), key=lambda one: (one is not first, -one.row.peak_bytes)
    )
    if not used:
        return
    rows, data = [one.row for one in used[:_MOST_DEVICES]], []
    for choice, device in enumerate(used[:_MOST_DEVICES]):
        data += [series | {"meta": choice} for series in (*_areas(device, start), *_marks(device, start))]
    choices = [f"{_device_name(row)}: peak {size(row.peak_bytes)}{' +' * row.counts_from_start}" for row in rows]
    caption = "Bytes in use, by role. Dotted lines end the steps."
    caption += " The roles are inferred from lifetimes." * any(row.roles_inferred for row in rows)
    caption += " A + leaves out what was allocated before the trace." * any(row.counts_from_start for row in rows)
    caption += f" These are the fullest {len(rows)} of {len(used):,} devices." * (len(used) > len(rows))
    layout = {"xaxis": axis("ms"), "yaxis": axis("MB", rangemode="tozero", exponentformat="none"), "showlegend": True}
    yield Chart("memory", "Memory", caption, data, layout | {"hovermode": "x unified"}, 380, choices)


def _areas(device: DeviceMemory, start: int) -> Iterator[Spec]:
    curve = device.curve
    shared = {"type": "scatter", "mode": "lines", "x": ((curve.time - start) / 1e6).round(4).tolist()}
    shared["hovertemplate"] = "%{y:,.4~r} MB"
    for use, colour in _STACKED.items():
        if curve.levels[use].any():
            area = {"stackgroup": "memory", "fillcolor": colour, "line": {"shape": "hv", "width": 0, "color": colour}}
            yield shared | area | {"name": use.noun, "y": (curve.levels[use] / 1e6).tolist()}
    if (curve.reserved > 0).any():
        line = {"shape": "hv", "color": COLOURS["operator"], "width": 1.5}
        yield shared | {"name": "reserved", "y": (np.maximum(curve.reserved, 0) / 1e6).tolist(), "line": line}


def _marks(device: DeviceMemory, start: int) -> Iterator[Spec]:
    steps, peak = device.curve.steps, device.row.peak_bytes / 1e6
    ends = [(step.end - start) / 1e6 for step in steps[:: len(steps) // _MOST_STEPS_MARKED + 1]]
    shared = {"type": "scatter", "showlegend": False, "hoverinfo": "skip"}
    if ends:
        x, y = [value for end in ends for value in (end, end, None)], [0, peak, None] * len(ends)
        line = {"dash": "dot", "width": 1, "color": COLOURS["operator"]}
        yield shared | {"name": "steps", "mode": "lines", "x": x, "y": y, "line": line}
    at, last = device.row.peak_time_ns - start, int(device.curve.time[-1]) - start
    text = {
        "text": [f"peak {size(device.row.peak_bytes)}"],
        "textposition": "top left" if 2 * at > last else "top right",
    }
    marker = {"marker": {"color": COLOURS["input"], "size": 8}, "cliponaxis": False}
    yield shared | text | marker | {"name": "peak", "mode": "markers+text", "x": [at / 1e6], "y": [peak]}


def alive_at_peak(devices: Sequence[MemoryRow], owners: Sequence[MemoryOwnerRow]) -> Iterator[Chart]:
    if (highest := main_device(devices)) is None:
        return
    own = (row for row in owners if (row.rank, row.device) == (highest.rank, highest.device))
    if alive := [row for row in own if row.bytes_at_peak][:MOST_BARS]:
        hovers = [hover(label(row.name, 120), f"<b>{size(row.bytes_at_peak)}</b>") for row in alive]
        sizes = bars("", COLOURS["memory"], [row.bytes_at_peak / 1e6 for row in alive], hovers)
        caption = f"On {_device_name(highest)}, by the {highest.by} that allocated it."
        yield ranking("peak", "Alive at the peak", caption, [brief_line(row.name) for row in alive], [sizes], "MB")


def _device_name(row: MemoryRow) -> str:
    return f"{row.device} of rank {row.rank}"
