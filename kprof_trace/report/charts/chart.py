"""What all charts share."""

from __future__ import annotations

import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kprof_trace.util.text import abridged_apart, clipped, printable

Spec = dict[str, Any]

# A colour has one meaning on the whole page, and can be seen on a light and on a dark background.
COLOURS = {
    "compute": "#3f7fd0",
    "communication": "#e8883a",
    "waiting": "#e79bc3",
    "copy": "#4aa564",
    "launch": "#9169c4",
    "host": "#d4b321",
    "input": "#d5473f",
    "compile": "#94694a",
    "unknown": "#a9b0ba",
    "excluded": "#dde1e6",
    "memory": "#1fa8a8",
    "module": "#4d5a6d",
    "operator": "#74839a",
}
MOST_BARS = 10
_LEAST_HEIGHT = 150  # which leaves room for a label


@dataclass(frozen=True)
class Chart:
    name: str  # its id in the page
    title: str
    caption: str
    data: list[Spec]
    layout: Spec = field(default_factory=dict)
    height: int = 320
    choices: Sequence[str] = ()  # if there are any, one is shown at a time: the `data` whose "meta" is its index


def label(text: object, width: int = 90) -> str:
    """Escape a text, because plotly.js reads some tags and entities in any text, and TeX between dollar signs."""
    return html.escape(clipped(printable(text), width), quote=False).replace("$", "&#36;")


def hover(*lines: str | None) -> str:
    """Join lines that are labels already."""
    return "<br>".join(filter(None, lines))


def axis(title: str, **more: Any) -> Spec:
    return {"title": {"text": title, "standoff": 8}, "automargin": True, **more}


def bars(
    name: str, colour: str | list[str], values: Sequence[float | None], hovers: Sequence[str], vertical: bool = False
) -> Spec:
    places = list(range(len(values)))
    along, across = ("y", "x") if vertical else ("x", "y")
    shape = {"type": "bar", "orientation": "v" if vertical else "h", along: list(values), across: places}
    return {**shape, "name": name, "marker": {"color": colour}, "hovertext": list(hovers), "hoverinfo": "text"}


def ranking(name: str, title: str, caption: str, names: list[str], data: list[Spec], unit: str, **more: Any) -> Chart:
    """Make a horizontal bar chart. Each name goes above its bar, where even a narrow page has room."""
    where = {"xref": "paper", "x": 0, "xanchor": "left", "yanchor": "bottom", "yshift": 4, "showarrow": False}
    cut = abridged_apart(names, 48)
    layout = {
        "barmode": "stack",
        "bargap": 0.66,
        "showlegend": len(data) > 1,
        "xaxis": axis(unit, rangemode="tozero"),
        "yaxis": {"visible": False, "range": [len(names) - 0.6, -0.8]},
        "annotations": [{"text": label(cut[text]), "y": place, **where} for place, text in enumerate(names)],
    }
    return Chart(name, title, caption, data, layout | more, max(70 + 34 * len(names), _LEAST_HEIGHT))
