"""How much work there is in all, in each step and in each graph."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.index import Index, WorkRuns
from kprof_trace.knowledge.operators import compiled_graph_title
from kprof_trace.model.columns import NO_ROWS, Amounts, exact_sum, groups, spread
from kprof_trace.model.kinds import Kind, Trait


@dataclass(kw_only=True)
class Total:
    """Bytes and FLOPs are summed where they are known. Implausible durations are counted, and add nothing else."""

    kernels: int = 0
    total_ns: int = 0
    bytes: int | None = None
    flops: int | None = None
    implausible: bool = False

    def add(self, work: WorkRuns) -> None:
        trusted = work.trusted
        self.kernels += len(work)
        self.total_ns += exact_sum(trusted.duration)
        self.bytes, self.flops = _plus_known(self.bytes, trusted.bytes), _plus_known(self.flops, trusted.flops)
        self.implausible |= len(trusted) < len(work)


@dataclass
class StepRow(Total):
    rank: int
    step: int
    duration_ns: int  # on the host
    time_ns: int  # what it adds to the job
    cut_short: bool


@dataclass
class GraphRow(Total):
    name: str
    calls: int


def _plus_known(total: int | None, amounts: Amounts) -> int | None:
    known = amounts[amounts >= 0]
    return (total or 0) + exact_sum(known) if len(known) else total


class Totals:
    def __init__(self, wanted: re.Pattern[str]) -> None:
        self.whole = Total()
        self.steps: list[StepRow] = []
        self._wanted = wanted
        self._graphs: dict[str, Total] = defaultdict(Total)
        self._graph_calls: Counter[str] = Counter()

    def add(self, index: Index) -> None:
        work = index.work_matching(self._wanted)
        self.whole.add(work)
        of_step = dict(groups(work.step))
        for place, step in enumerate(index.part.steps):
            row = StepRow(index.rank.number or 0, step.number, step.end - step.start, step.time, step.cut_short)
            row.add(work.take(of_step.get(place, NO_ROWS)))
            self.steps.append(row)
        self._add_graphs(index, work)

    def graphs(self) -> list[GraphRow]:
        rows = [GraphRow(name, self._graph_calls[name], **vars(total)) for name, total in self._graphs.items()]
        return sorted(rows, key=lambda row: (-row.total_ns, row.name))

    def _add_graphs(self, index: Index, work: WorkRuns) -> None:
        part, entries = index.part, index.part.graph_entries
        if not len(entries):
            return
        compiled, replays = (
            part.having(Trait.COMPILED_GRAPH, part.rows(Kind.RANGE | Kind.OPERATOR)),
            part.rows(Kind.GRAPH),
        )
        # Many replayed graphs have no name of their own, so their size tells them apart.
        sizes = spread(entries.graph, entries.graph_size, len(part.events))[replays].tolist()
        titles = [*part.map_names(compiled, compiled_graph_title)]
        titles += [f"{part.name(row)} ({size} entries)" for row, size in zip(replays, sizes, strict=True)]
        self._graph_calls.update(titles)

        names, title_numbers = np.unique(np.array(titles, object), return_inverse=True)
        title = spread(np.concatenate([compiled, replays]), title_numbers, len(part.events))[entries.graph]
        place = spread(work.row, np.arange(len(work)), len(part.events))[entries.row]
        counted = (title >= 0) & (place >= 0)
        for number, members in groups(title[counted]):
            self._graphs[names[number]].add(work.take(place[counted][members]))
