"""Finds what each capture of a graph put into it.

Between the beginning and the end of a capture, the job's operators make their launches as usual. Nothing runs, and each
launch becomes a node. A `Capture` has plain texts, so it can serve the replays in any other part or file.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kprof_trace.knowledge import runtimes, serving
from kprof_trace.knowledge.serving import CaptureLabel
from kprof_trace.model import paths
from kprof_trace.model.columns import FOREVER, Ids, Rows, count_earlier_equals, marked
from kprof_trace.model.fields import INPUT_FIELDS, Field
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part
from kprof_trace.passes.enrich import compilations, costs
from kprof_trace.passes.enrich.call_sites import CallSiteFinder


class Cost(NamedTuple):
    """The cost of a whole call, which its kernels share."""

    bytes: int
    flops: int
    masked_flops: int
    precision: str


class Owner(NamedTuple):
    """Where in the program a node comes from. What is unknown is empty."""

    operator: str = ""
    inputs: tuple[str, ...] = ("",) * len(INPUT_FIELDS)
    shape: str = ""
    cost: Cost | None = None
    module: str = ""
    line: str = ""
    range: str = ""  # the path of the ranges that began inside the capture
    backward: bool = False
    updates: bool = False  # it is part of an optimizer's update


class Node(NamedTuple):
    is_kernel: bool  # or else a copy or a memset
    kernel: str  # its name and its grid, if the launch states them
    grid: str
    owner: Owner
    operator_call: int  # equal for the nodes of one call, or -1
    costed_call: int  # likewise, for the call that `owner.cost` is of
    eager: tuple[str, str] | None = None  # the kernel and the grid that the same call had when it ran outside a graph


class Scope(NamedTuple):
    """A call of a module, or a range, with the nodes that it launched."""

    column: str  # "module" or "range"
    path: str
    first: int
    stop: int


class Capture(NamedTuple):
    nodes: tuple[Node, ...]
    scopes: tuple[Scope, ...]
    has_branches: bool  # it spans several streams, so its nodes need not run in the order of their launches
    label: CaptureLabel | None
    series: tuple[str, int]  # equal for the captures under one label: their source, and that range's start
    end: int | None  # None if it is not on the clock of the replays
    number: int = -1  # that our recorder also gave to its replays


def find(part: Part, source: str = "") -> list[Capture]:
    """Return the captures in time order. One that began before the trace, or outlasts it, is left out."""
    calls, start = part.rows(Kind.RUNTIME), part.events.start
    begins = part.in_time_order(part.named(calls, runtimes.BEGINS_CAPTURE.match))
    if not len(begins):
        return []
    calls = part.in_time_order(part.outermost(calls))  # a runtime's call may have the driver's inside it
    begins = part.named(calls, runtimes.BEGINS_CAPTURE.match)
    ends = compilations.next_on_thread(part, begins, part.named(calls, runtimes.ENDS_CAPTURE.match))
    begins, ends = begins[ends >= 0], ends[ends >= 0]

    # Another thread's launch that has work on a device was not captured.
    launches = part.named(calls[~marked(part.launches.call, len(start))[calls]], runtimes.adds_node)
    firsts, stops = np.searchsorted(start[launches], (start[begins], start[ends]))
    waits = start[part.named(calls, runtimes.JOINS_STREAMS.match)]
    has_branches = np.searchsorted(waits, start[ends]) > np.searchsorted(waits, start[begins])

    finder = CallSiteFinder(part)
    nodes, scopes = _nodes(part, finder, launches), _Scopes(part, finder, launches)
    labels = finder.callers.around(part.named(part.rows(Kind.RANGE), serving.capture_of), begins)
    found, numbers = [], part.field(Field.CAPTURE, begins).integers()
    for index, outer in enumerate(part.map_texts(finder.range(begins), str)):
        first, label = int(firsts[index]), int(labels[index])
        own = (_inside(node, outer) for node in nodes[first : stops[index]])
        found.append(
            Capture(
                nodes=tuple(own),
                scopes=tuple(scopes.between(int(start[begins[index]]), int(start[ends[index]]), first, outer)),
                has_branches=bool(has_branches[index]),
                label=serving.capture_of(part.name(label)) if label >= 0 else None,
                series=(source, int(start[label]) if label >= 0 else -1),
                end=int(start[ends[index]]),
                number=int(numbers[index]),
            )
        )
    return [capture for capture in found if capture.nodes]


def of_launches(part: Part, launches: Rows) -> Capture:
    """Describe a part that is one whole capture, and whose streams are unknown. Its launches are in time order."""
    finder = CallSiteFinder(part)
    scopes = _Scopes(part, finder, launches).between(-FOREVER, FOREVER, 0, "")
    return Capture(tuple(_nodes(part, finder, launches)), tuple(scopes), True, None, ("", -1), None)


def _nodes(part: Part, finder: CallSiteFinder, launches: Rows) -> list[Node]:
    def texts(ids: Ids) -> list[str]:
        return list(part.map_texts(ids, str))

    operator, kernel = finder.owner(launches), part.field(Field.KERNEL, launches).text_ids()
    inputs = (texts(np.where(operator >= 0, part.field(field, operator).text_ids(), 0)) for field in INPUT_FIELDS)
    is_kernel = part.map_names(launches, runtimes.traits_of, np.int64) != 0
    costed = np.where(is_kernel, part.holding(costs.costed_operators(part, operator), launches), -1)
    calls, firsts = np.unique(costed, return_index=True)
    totals = costs.stated_or_estimated(part, calls[calls >= 0], kernel[firsts[calls >= 0]])
    amounts = (cells.tolist() for cells in (totals.bytes, totals.flops, totals.masked_flops))
    cost_of = dict(zip(calls[calls >= 0].tolist(), map(Cost, *amounts, texts(totals.precision)), strict=True))

    is_backward = finder.backward(launches)
    update = finder.callers.around(part.having(Trait.OPTIMIZER_STEP, part.rows(Kind.RANGE)), launches)
    # A closure's forward pass is in the optimizer's range too, before its backward pass.
    last_backward = np.full(len(part.events) + 1, -1)
    np.maximum.at(last_backward, update[is_backward], np.flatnonzero(is_backward))
    owners = map(
        Owner,
        texts(finder.operator(launches)),
        zip(*inputs, strict=True),
        texts(finder.shape(launches)),
        map(cost_of.get, costed.tolist()),
        *(texts(column(launches)) for column in (finder.module, finder.line, finder.range)),
        is_backward.tolist(),
        ((update >= 0) & (np.arange(len(launches)) > last_backward[update])).tolist(),
    )
    grids = texts(part.field(Field.GRID, launches).text_ids())
    calls_of = operator.tolist(), costed.tolist()
    eager = _when_eager(part, finder, operator)
    return list(map(Node, is_kernel.tolist(), texts(kernel), grids, owners, *calls_of, eager))


def _when_eager(part: Part, finder: CallSiteFinder, operator: Rows) -> list[tuple[str, str] | None]:
    """A job warms up before it captures, so the trace may show what each launch's operator runs for those shapes."""
    ran = part.launches.take(part.events.are(Kind.DEVICE_WORK, part.launches.row))
    ran = ran.take(np.argsort(part.events.start[ran.call], kind="stable"))

    def keys(calls: Rows) -> Iterator[tuple[int, ...] | None]:
        inputs = [part.field(field, calls).text_ids() for field in INPUT_FIELDS]
        place, size = count_earlier_equals(calls), np.bincount(calls + 1)[calls + 1]
        cells = np.column_stack([part.events.name[calls], *inputs, place, size]).tolist()
        return (
            tuple(own) if is_known else None
            for own, is_known in zip(cells, (calls >= 0) & (inputs[0] > 0), strict=True)
        )

    kernels: dict[object, set[tuple[int, int]]] = defaultdict(set)
    described = part.full_names(ran.row).tolist(), part.field(Field.GRID, ran.row).text_ids().tolist()
    for key, name, grid in zip(keys(finder.owner(ran.call)), *described, strict=True):
        kernels[key].add((name, grid))
    text = part.pool.text
    only = {
        key: (text(name), text(grid)) for key, own in kernels.items() if key and len(own) == 1 for name, grid in own
    }
    return list(map(only.get, keys(operator)))


def _inside(node: Node, outer: str) -> Node:
    return node._replace(owner=node.owner._replace(range=paths.relative(node.owner.range, outer)))


class _Scopes:
    def __init__(self, part: Part, finder: CallSiteFinder, launches: Rows) -> None:
        self._part, self._launched = part, part.events.start[launches]
        self._scopes = {}
        for column in ("module", "range"):
            rows, path = finder.scopes(column)
            order = np.argsort(part.events.start[rows], kind="stable")
            self._scopes[column] = part.events.start[rows[order]], part.events.end[rows[order]], path[order]

    def between(self, begin: int, end: int, first_node: int, outer: str) -> Iterator[Scope]:
        for column, (start, stop, path) in self._scopes.items():
            own = slice(*np.searchsorted(start, (begin, end)).tolist())
            bounds = (
                np.searchsorted(self._launched, times) - first_node
                for times in (start[own], np.minimum(stop[own], end))
            )
            for text, first, last in zip(self._part.map_texts(path[own], str), *bounds, strict=True):
                if last > first:
                    yield Scope(
                        column, paths.relative(text, outer) if column == "range" else text, int(first), int(last)
                    )
