"""Where the time went: by device, kernel, graph and step."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kprof_trace.analysis import kernel_rows, stragglers
from kprof_trace.analysis.work import COMMUNICATION, COMPUTE, CPU, Work, device_of, exact_sum, find_work, known_sum
from kprof_trace.model import intervals, operators
from kprof_trace.model.columns import Column, groups
from kprof_trace.model.communication import HOST_COLLECTIVE
from kprof_trace.model.kinds import REPLAY, Kind
from kprof_trace.model.part import Part
from kprof_trace.model.timeline import Rank, Timeline
from kprof_trace.text import natural_order

_TOTAL_KEYS = ["kernels", "total_ns", "bytes", "flops", "implausible"]
TABLES: dict[str, Sequence[str]] = {
    "devices": (
        *("rank", "name", "model", "span_ns", "busy_ns", "idle_ns", "compute_ns", "comm_ns", "overlap_ns"),
        *("peak_bytes_per_s", "peak_flops", "implausible"),
    ),
    "kernels": kernel_rows.KEYS,
    "graphs": ["name", "calls", *_TOTAL_KEYS],
    "steps": ["rank", "step", "duration_ns", *_TOTAL_KEYS],
    "totals": _TOTAL_KEYS,
    "stragglers": stragglers.KEYS,
}


@dataclass(frozen=True)
class Options:
    filter: re.Pattern[str]
    communication: re.Pattern[str]
    peak_bytes_per_s: float | None = None  # for devices that state none
    peak_flops: float | None = None


@dataclass
class _Total:
    """Bytes and FLOPs are summed over the kernels for which they are known."""

    kernels: int = 0
    total_ns: int = 0
    bytes: int | None = None
    flops: int | None = None
    implausible: bool = False

    def add(self, work: Work) -> _Total:
        self.kernels += len(work)
        self.total_ns += exact_sum(work.duration)
        self.bytes, self.flops = _plus(self.bytes, known_sum(work.bytes)), _plus(self.flops, known_sum(work.flops))
        self.implausible |= bool(work.implausible.any())
        return self


def _plus(first: int | None, second: int | None) -> int | None:
    return second if first is None else first + (second or 0)


@dataclass
class _Fold:
    options: Options
    kernels: kernel_rows.KernelRows = field(default_factory=kernel_rows.KernelRows)
    whole: _Total = field(default_factory=_Total)
    unfiltered_ns: int = 0
    graphs: dict[str, _Total] = field(default_factory=lambda: defaultdict(_Total))
    graph_calls: Counter[str] = field(default_factory=Counter)
    steps: list[dict[str, Any]] = field(default_factory=list)
    devices: list[dict[str, Any]] = field(default_factory=list)

    def add_rank(self, rank: Rank, waits: stragglers.Waits) -> None:
        spans: dict[str, list[tuple[Column, Column, Column]]] = defaultdict(list)
        doubtful = set()
        for part in rank.load():
            waits.add(rank, part)
            work = find_work(part, self.options.communication)
            self.unfiltered_ns += exact_sum(work.duration)
            names, device = device_of(part, work.row)
            wanted = part.map_texts(
                part.events.name[work.row], lambda name: bool(self.options.filter.search(name)), bool
            )
            for index, members in groups(device):
                spans[names[index]].append((work.start[members], work.end[members], work.kind[members]))
                doubtful |= {names[index]} if work.implausible[members].any() else set()
                chosen = work.take(members[wanted[members]])
                self.kernels.add(part.events.name[chosen.row], part.pool.text, chosen, self._device(rank, names[index]))
            if not operators.runs_on_gpu(part) and len(
                rows := part.named(part.rows(Kind.RANGE), HOST_COLLECTIVE.match)
            ):
                spans[CPU].append((part.events.start[rows], part.events.end[rows], np.full(len(rows), COMMUNICATION)))
            self._add_totals(rank, part, work.take(wanted))
        for name in sorted(spans, key=natural_order):
            device_row = vars(self._device(rank, name)) | _device_times(
                *map(np.concatenate, zip(*spans[name], strict=True))
            )
            device_row |= {
                "rank": rank.number or 0,
                "model": device_row["model"] or None,
                "implausible": name in doubtful,
            }
            self.devices.append({key: device_row[key] for key in TABLES["devices"]})

    def _device(self, rank: Rank, name: str) -> Any:
        device, options = rank.device(name), self.options
        bandwidth = _usable_peak(device.peak_bytes_per_s, options.peak_bytes_per_s)
        flops = _usable_peak(device.peak_flops, options.peak_flops)
        return replace(device, peak_bytes_per_s=bandwidth, peak_flops=flops)

    def _add_totals(self, rank: Rank, part: Part, work: Work) -> None:
        self.whole.add(work)
        owned = dict(groups(work.step))
        for index, step in enumerate(part.steps):
            total = _Total().add(work.take(owned.get(index, np.zeros(0, int))))
            self.steps.append(
                {"rank": rank.number or 0, "step": step.number, "duration_ns": step.end - step.start} | vars(total)
            )
        for graphs, titles, owner in (_compiled_graphs(part, work), _replayed_graphs(part, work)):
            self.graph_calls.update(titles.tolist())
            names, of_graph = np.unique(titles, return_inverse=True)
            title_of_row = np.full(len(part.events) + 1, -1)
            title_of_row[graphs] = of_graph
            for index, members in groups(title_of_row[owner]):
                if index >= 0:
                    self.graphs[names[index]].add(work.take(members))


def summarize(timeline: Timeline, options: Options) -> dict[str, Any]:
    fold, waits = _Fold(options), stragglers.Waits()
    for rank in timeline.ranks:
        fold.add_rank(rank, waits)
    graphs = [{"name": name, "calls": fold.graph_calls[name]} | vars(total) for name, total in fold.graphs.items()]
    return {
        "totals": vars(fold.whole),
        "devices": fold.devices,
        "kernels": fold.kernels.rows(fold.unfiltered_ns),
        "graphs": sorted(graphs, key=lambda row: -row["total_ns"]),
        "steps": fold.steps,
        "stragglers": waits.stragglers(timeline),
        "notes": [note.to_dict() for note in timeline.notes],
    }


def _device_times(start: Column, end: Column, kind: Column) -> dict[str, int]:
    def union(*kinds: int) -> int:
        chosen = np.isin(kind, kinds)
        return intervals.union_length(start[chosen], end[chosen])

    span, busy = int(end.max() - start.min()), intervals.union_length(start, end)
    compute, communication = union(COMPUTE), union(COMMUNICATION)
    overlap = compute + communication - union(COMPUTE, COMMUNICATION)
    times = {
        "span": span,
        "busy": busy,
        "idle": span - busy,
        "compute": compute,
        "comm": communication,
        "overlap": overlap,
    }
    return {f"{name}_ns": value for name, value in times.items()}


def _compiled_graphs(part: Part, work: Work) -> tuple[Column, Column, Column]:
    """Return the graphs' rows and titles, and the row of each kernel's graph."""
    graphs = part.named(part.rows(Kind.RANGE | Kind.OPERATOR), operators.COMPILED_GRAPH.match)
    titles = part.map_texts(part.events.name[graphs], lambda name: name.strip("# ").removeprefix("Call "))
    return graphs, titles, operators.holding(part, graphs, work.call)


def _replayed_graphs(part: Part, work: Work) -> tuple[Column, Column, Column]:
    graphs = part.rows(Kind.GRAPH)
    # Many graphs have no name of their own, so their size tells them apart.
    sizes = part.arg("entries", graphs).integers(0).tolist()
    titles = np.array([f"{part.name(row)} ({size} entries)" for row, size in zip(graphs, sizes, strict=True)], object)
    numbers, replays = part.arg(REPLAY, graphs).integers(-2), part.arg(REPLAY, work.row).integers()
    found = (
        intervals.nearest(numbers, part.events.start[graphs], replays, work.start) if len(graphs) else replays * 0 - 1
    )
    return graphs, titles, intervals.pick(graphs, found)


def _usable_peak(*peaks: float | None) -> float | None:
    """The first peak of at least one a second. A lower one is no real device's, and dividing by it can overflow."""
    return next((peak for peak in peaks if peak is not None and peak >= 1), None)
