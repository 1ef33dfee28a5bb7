"""Where each step's time went, and on which rank."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from kprof_trace.analysis.explain.graph.causes import KINDS, name_of_kind
from kprof_trace.analysis.inspect.chart_data import RankStep
from kprof_trace.knowledge.kernel_names import ShortNames
from kprof_trace.model.activity import Activity
from kprof_trace.report.charts.chart import COLOURS, Chart, Spec, axis, bars, hover, label, ranking
from kprof_trace.report.explain_page import Explanation
from kprof_trace.util.text import abridged, duration, percent

_Row = TypeVar("_Row")

_NAMES_IN_HOVER = 3
_MOST_COLUMNS, _MOST_TICKS = 200, 10
_SHADES = [[0, "#f1f3f6"], [1, "#252e3d"]]
_MEASURES: dict[str, Callable[[Sequence[int]], int]] = {
    "Waiting for other ranks": lambda times: times[Activity.WAITING],
    "All time": sum,
    "Compute": lambda times: times[Activity.COMPUTE],
    "Communication": lambda times: times[Activity.COMMUNICATION],
    "Idle": lambda times: times[Activity.IDLE],
}


def paths(explanation: Explanation, short: ShortNames) -> Iterator[Chart]:
    if explanation.steps:
        yield _paths_of_steps(explanation, short)
    elif explanation.span_ns:
        yield _path_of_run(explanation, short)


def _longest(rows: Sequence[tuple[str, int]], short: ShortNames) -> Iterator[str]:
    """Describe the names with most time, summed over ranks."""
    times = Counter[str]()
    for name, time in rows:
        times[name] += time
    for name, time in times.most_common(_NAMES_IN_HOVER):
        yield f"{duration(time)} in {label(abridged(short(name), 60))}"


def _paths_of_steps(explanation: Explanation, short: ShortNames) -> Chart:
    steps, thinned = _slowest_of_neighbours(explanation.steps, lambda step: step.time_ns)
    names: dict[tuple[int, str], list[tuple[str, int]]] = defaultdict(list)
    for row in explanation.step_paths:
        names[row.step, row.kind].append((row.name, row.total_ns))
    data = []
    for kind in KINDS:
        times = [getattr(step, f"{kind}_ns") for step in steps]
        hovers = [
            hover(
                f"Step {step.step}: {duration(step.time_ns)}",
                f"<b>{name_of_kind(kind)}: {duration(time)}</b>",
                *_longest(names[step.step, kind], short),
            )
            for step, time in zip(steps, times, strict=True)
        ]
        data += (
            [bars(name_of_kind(kind), COLOURS[kind], [time / 1e6 for time in times], hovers, vertical=True)]
            if any(times)
            else []
        )
    places = list(range(0, len(steps), math.ceil(len(steps) / _MOST_TICKS)))  # the bars are at 0, 1, 2 and so on
    ticks = {"tickvals": places, "ticktext": [str(steps[place].step) for place in places]}
    across = axis("step", **ticks, showgrid=False, zeroline=False, range=[-0.6, max(len(steps), 4) - 0.4])
    layout = {"barmode": "stack", "showlegend": True, "xaxis": across, "yaxis": axis("ms")}
    ranks = {row.rank for row in explanation.idle} | {row.rank for row in explanation.path}
    whose = " of the lowest rank" if len(ranks) > 1 else ""
    caption = f"The critical path during each step{whose}. A wait appears as the work that it waited for.{thinned}"
    return Chart("steps", "Where each step's time went", caption, data, layout)


def _path_of_run(explanation: Explanation, short: ShortNames) -> Chart:
    kinds = [row for row in explanation.kinds if row.total_ns]
    shares = {row.kind: "" if row.kind == "excluded" else f", {percent(row.share)}" for row in kinds}
    hovers = [
        hover(
            f"<b>{name_of_kind(kind.kind)}: {duration(kind.total_ns)}{shares[kind.kind]}</b>",
            *_longest([(row.name, row.total_ns) for row in explanation.path if row.kind == kind.kind], short),
        )
        for kind in kinds
    ]
    colours = [COLOURS[row.kind] for row in kinds]
    data = bars("", colours, [row.total_ns / 1e6 for row in kinds], hovers)
    names = [name_of_kind(row.kind) + shares[row.kind] for row in kinds]
    return ranking("steps", "Where the time went", "The critical path. The trace has no steps.", names, [data], "ms")


def heat_map(rows: Sequence[RankStep]) -> Iterator[Chart]:
    rows = [row for row in rows if row.step is not None] or rows
    ranks, cells = list(dict.fromkeys(row.rank for row in rows)), {(row.rank, row.step): row.times_ns for row in rows}
    if len(ranks) < 2:
        return
    slowest: dict[int | None, int] = defaultdict(int)
    for row in rows:
        slowest[row.step] = max(slowest[row.step], sum(row.times_ns))
    steps, thinned = _slowest_of_neighbours(sorted(slowest, key=lambda step: step or 0), slowest.__getitem__)

    def layer(title: str) -> Spec:
        def cell(times: Sequence[int] | None) -> float | None:
            return None if times is None else float(f"{_MEASURES[title](times) / 1e6:.4g}")

        return {
            "type": "heatmap",
            "x": ["whole run" if step is None else f"step {step}" for step in steps],
            "y": list(map(label, ranks)),
            "z": [[cell(cells.get((rank, step))) for step in steps] for rank in ranks],
            "zmin": 0,  # or else the least difference would look like a fault
            "zmax": max(map(_MEASURES[title], cells.values())) / 1e6,
            "colorscale": _SHADES,
            "colorbar": {"title": {"text": "ms"}, "thickness": 10, "outlinewidth": 0},
            "hoverongaps": False,
            "hovertemplate": f"%{{y}}, %{{x}}<br><b>{title}: %{{z}} ms</b><extra></extra>",
            **({"xgap": 1, "ygap": 1} if max(len(ranks), len(steps)) <= 40 else {}),
        }

    choices = [title for title, measure in _MEASURES.items() if any(map(measure, cells.values()))]
    has_waits = any(times[Activity.WAITING] for times in cells.values())
    caption = "The others wait for the rank that waits least." if has_waits else "No rank is seen to wait."
    caption += " Communication and waiting count only where they do not overlap with compute." + thinned
    layout = {
        "xaxis": axis("", type="category", showgrid=False, nticks=10),
        "yaxis": axis("", type="category", showgrid=False, autorange="reversed"),
    }
    height = min(max(90 + 24 * len(ranks), 220), 620)
    if choices:
        layers = [layer(title) | {"meta": number} for number, title in enumerate(choices)]
        yield Chart("ranks", "Ranks against steps", caption, layers, layout, height, choices)


def _slowest_of_neighbours(rows: Sequence[_Row], time: Callable[[_Row], float]) -> tuple[list[_Row], str]:
    """Return few enough steps to draw, and a sentence for the caption if some were left out."""
    size = math.ceil(len(rows) / _MOST_COLUMNS)
    kept = [max(rows[first : first + size], key=time) for first in range(0, len(rows), size)]
    return kept, f" Each column is the slowest of {size} steps." if size > 1 else ""
