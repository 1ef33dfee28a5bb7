"""The readings of the CPU and the GPUs over time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kprof_trace.analysis.inspect.chart_data import Reading
from kprof_trace.report.charts.chart import COLOURS, Chart, axis, label

_PALETTE = [COLOURS[name] for name in ("compute", "input", "copy", "communication", "launch", "memory", "unknown")]


def chart(readings: Sequence[Reading], start: int) -> Iterator[Chart]:
    """Draw the readings of one unit at a time, since only those can share an axis."""
    units = list(dict.fromkeys(reading.unit for reading in readings))
    data = [
        {
            "type": "scatter",
            "mode": "lines",
            "name": label(reading.name),
            "meta": units.index(unit),
            "x": ((reading.times - start) / 1e6).round(3).tolist(),
            "y": reading.values.round(3).tolist(),
            "line": {"color": _PALETTE[place % len(_PALETTE)], "shape": "hv"},
            "hovertemplate": f"%{{fullData.name}}: %{{y:,.3~r}} {unit}<br>at %{{x:,.4~r}} ms<extra></extra>",
        }
        for unit in units
        for place, reading in enumerate(one for one in readings if one.unit == unit)
    ]
    if data:
        layout = {"showlegend": True, "xaxis": axis("ms"), "yaxis": axis("", rangemode="tozero")}
        caption = "What the first rank's CPU and GPUs were doing. The menu chooses the unit."
        yield Chart("machine", "The machine", caption, data, layout, choices=[unit or "throttling" for unit in units])
