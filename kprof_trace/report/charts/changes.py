"""The charts of a comparison."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kprof_trace.analysis.compare.comparison import ChangeRow, ComparedStep, Comparison
from kprof_trace.knowledge.kernel_names import ShortNames
from kprof_trace.report.charts.chart import COLOURS, MOST_BARS, Chart, axis, bars, hover, label, ranking
from kprof_trace.util.text import duration

_SIDES = {"before": COLOURS["operator"], "after": COLOURS["compute"]}
_VERDICTS = {
    "slower or added": "#d5473f",
    "faster or removed": "#4aa564",
    "unconfirmed": "#d9a03c",
    "same": COLOURS["unknown"],
}


def charts(comparison: Comparison, short: ShortNames) -> Iterator[Chart]:
    yield from _step_times(comparison.steps)
    tables: dict[str, Sequence[ChangeRow]] = {"kernel": comparison.kernels, "annotation": comparison.annotations}
    if {row.name for row in comparison.operators} != {row.name for row in comparison.kernels}:
        tables["operator"] = comparison.operators
    changed = {
        noun: sorted((row for row in rows if row.change_ns), key=lambda row: -abs(row.change_ns))[:MOST_BARS]
        for noun, rows in ({comparison.by: comparison.groups or []} if comparison.by else tables).items()
    }
    # The chart with the largest change leads.
    for noun in sorted(filter(changed.get, changed), key=lambda noun: -abs(changed[noun][0].change_ns)):
        yield _largest(noun, changed[noun], comparison.per, short)


def _step_times(steps: Sequence[ComparedStep]) -> Iterator[Chart]:
    of_ranks: dict[tuple[str, int, int], list[ComparedStep]] = defaultdict(list)
    for step in steps:
        of_ranks[step.side, step.run, step.step].append(step)
    runs: dict[tuple[str, int], list[ComparedStep]] = defaultdict(list)
    for (side, run, _), own in of_ranks.items():
        runs[side, run].append(replace(own[0], time_ns=sum(step.time_ns for step in own) // len(own)))
    for own in runs.values():
        own.sort(key=lambda step: step.step)
    data = [
        {
            "type": "scatter",
            "mode": "lines+markers" if len(own) <= 200 else "lines",
            "name": side,
            "legendgroup": side,
            "showlegend": not run,
            "x": [step.step for step in own],
            "y": [step.time_ns / 1e6 for step in own],
            "line": {"color": _SIDES[side], "width": 1.5},
            "marker": {"symbol": ["circle-open" if step.set_aside else "circle" for step in own]},
            "hovertemplate": f"{side}, run {run}, step %{{x}}: <b>%{{y:,.4~r}} ms</b><extra></extra>",
        }
        for (side, run), own in runs.items()
    ]
    if data:
        across = axis("step", **({"dtick": 1} if max(map(len, runs.values())) < 12 else {}))
        layout = {"showlegend": True, "xaxis": across, "yaxis": axis("ms", rangemode="tozero")}
        mean = ", which is the mean of its ranks" if len(of_ranks) < len(steps) else ""
        caption = f"A line for each run{mean}. An open circle is a step that was set aside."
        yield Chart("steps", "Step times", caption, data, layout)


def _largest(noun: str, rows: Sequence[ChangeRow], per: str, short: ShortNames) -> Chart:
    names = [short(row.name) if noun == "kernel" else row.name for row in rows]
    hovers = [
        hover(label(name), f"<b>{duration(row.before_ns)} → {duration(row.after_ns)}: {row.verdict}</b>")
        for name, row in zip(names, rows, strict=True)
    ]
    data = []
    for verdicts, colour in _VERDICTS.items():
        changes = [row.change_ns / 1e6 if row.verdict in verdicts else None for row in rows]
        noise = {"array": [(row.noise_ns or 0) / 1e6 for row in rows], "color": COLOURS["operator"], "thickness": 1}
        data += [bars(verdicts, colour, changes, hovers) | {"error_x": noise}] if any(changes) else []
    caption = f"The change {'per step' if per == 'step' else 'in total'}, with its noise where that is known."
    title = f"Largest changes by {noun}"
    return ranking(f"by-{noun}", title, caption, names, data, "ms", showlegend=True, barmode="overlay")
