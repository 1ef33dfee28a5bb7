"""The figures at the top of the HTML report."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from kprof_trace.report.explain_page import Explanation
from kprof_trace.util.text import counted, duration, percent

_COLOURS = ("#3f7fd0", "#1fa8a8", "#9169c4", "#e8883a", "#4aa564", "#a9b0ba")  # the last is for all the rest


class Tile(NamedTuple):
    figure: str
    meaning: str


class Share(NamedTuple):
    name: str
    share: float
    colour: str

    @property
    def text(self) -> str:
        return f"{self.name} {self.share:.0%}"


def tiles(result: Explanation) -> Iterator[Tile]:
    if result.step_ns is None:
        yield Tile(duration(result.span_ns), "the whole run")
    else:
        yield Tile(duration(result.step_ns), "a mean step, as recorded")
    if busy := sorted(gpu.busy_share for gpu in result.gpus):
        figure = " to ".join(dict.fromkeys([percent(busy[0]), percent(busy[-1])]))
        yield Tile(figure, "the GPU is busy" if len(busy) == 1 else f"the {counted(len(busy), 'GPU')} are busy")
    if result.combined_saving_ns_per_step:
        yield Tile(duration(result.combined_saving_ns_per_step), "of each step, the fixes would save")


def categories(result: Explanation) -> list[Share]:
    named = len(_COLOURS) - 1
    shares = [
        Share(row.category, row.share, colour) for row, colour in zip(result.categories[:named], _COLOURS, strict=False)
    ]
    rest = sum(row.share for row in result.categories[named:])
    return [one for one in (*shares, Share("the rest", rest, _COLOURS[-1])) if one.share >= 0.005]
