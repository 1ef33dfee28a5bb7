"""Where the time went: by device, kernel, owner, graph, step and rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar, cast

from kprof_trace.analysis.operator_log import LogEntry
from kprof_trace.analysis.rows import NoteRow, note_rows
from kprof_trace.analysis.summary.collectives import CollectiveRow, CollectiveTimes
from kprof_trace.analysis.summary.compilation import CompilationRow, Compilations, GraphBreakRow
from kprof_trace.analysis.summary.devices import DeviceRow, DeviceTimes
from kprof_trace.analysis.summary.groups import Coverage, GroupRow, Groups
from kprof_trace.analysis.summary.isolation import IsolatedGraphRow, IsolatedRow, Isolation
from kprof_trace.analysis.summary.kernels import KernelRow, Kernels
from kprof_trace.analysis.summary.memory import Memory
from kprof_trace.analysis.summary.memory.rows import ActivationRow, MemoryOwnerRow, MemoryRow, OutOfMemoryRow
from kprof_trace.analysis.summary.mirror import MirroredOperators, MirrorRow
from kprof_trace.analysis.summary.operators import OperatorLog
from kprof_trace.analysis.summary.phases import PhaseRow, Phases
from kprof_trace.analysis.summary.question import Query, Question
from kprof_trace.analysis.summary.slices import SliceRow, Slices
from kprof_trace.analysis.summary.stragglers import StragglerRow, Stragglers
from kprof_trace.analysis.summary.totals import GraphRow, StepRow, Total, Totals
from kprof_trace.knowledge.kernel_names import ShortNames
from kprof_trace.model.notes import Note

_Question = TypeVar("_Question", bound=Question)
_Rows = TypeVar("_Rows")


def _table(question: type[_Question], rows: Callable[[_Question], _Rows], needs: str | None = None) -> _Rows:
    """Declare a field that `rows` takes from a question, which is made from the `Query`. Fields may share a question.

    If it `needs` a field of `Query`, the table is made only when that is set.
    """
    return cast(_Rows, field(metadata={"question": question, "rows": rows, "needs": needs}))


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Each field is a key of the JSON. One that is None was not asked for, and is left out."""

    totals: Total = _table(Totals, lambda found: Total.of(found.whole))
    devices: list[DeviceRow] = _table(DeviceTimes, lambda found: found.rows)
    kernels: list[KernelRow] = _table(Kernels, Kernels.rows)
    groups: list[GroupRow] | None = _table(Groups, Groups.rows, needs="by")
    grouping: Coverage | None = _table(Groups, lambda found: found.coverage, needs="by")
    graphs: list[GraphRow] = _table(Totals, Totals.graphs)
    steps: list[StepRow] = _table(Totals, lambda found: found.steps)
    phases: list[PhaseRow] = _table(Phases, lambda found: found.rows)
    stragglers: list[StragglerRow] = _table(Stragglers, Stragglers.rows)
    collectives: list[CollectiveRow] = _table(CollectiveTimes, CollectiveTimes.rows)
    memory: list[MemoryRow] = _table(Memory, lambda found: found.rows)
    memory_owners: list[MemoryOwnerRow] = _table(
        Memory, lambda found: [row for one in found.devices for row in one.owners]
    )
    activations: list[ActivationRow] = _table(
        Memory, lambda found: [row for one in found.devices for row in one.activations]
    )
    out_of_memory: list[OutOfMemoryRow] = _table(
        Memory, lambda found: [row for one in found.devices for row in one.failures]
    )
    compilations: list[CompilationRow] = _table(Compilations, lambda found: found.rows)
    graph_breaks: list[GraphBreakRow] = _table(Compilations, lambda found: list(found.graph_breaks))
    notes: list[NoteRow]
    ops: list[LogEntry] | None = _table(OperatorLog, lambda found: found.entries, needs="ops")
    matched_by_owner_ns: int | None = _table(Totals, Totals.matched_by_owner_ns)
    mirror: list[MirrorRow] = _table(MirroredOperators, MirroredOperators.rows)
    isolated: list[IsolatedRow] = _table(Isolation, Isolation.rows)
    isolated_graphs: list[IsolatedGraphRow] = _table(Isolation, Isolation.graphs)
    slices: list[SliceRow] | None = _table(Slices, Slices.rows)


class Summarizing:
    """The questions that make a summary. Whoever passes over the parts asks them."""

    def __init__(self, query: Query) -> None:
        tables = {table.name: table.metadata for table in fields(Summary) if table.metadata}
        self._tables = {key: own for key, own in tables.items() if not own["needs"] or getattr(query, own["needs"])}
        self._unwanted = tables.keys() - self._tables.keys()
        self._questions = {table["question"]: table["question"](query) for table in self._tables.values()}

    @property
    def questions(self) -> list[Question]:
        return list(self._questions.values())

    def question(self, kind: type[_Question]) -> _Question:
        return cast(_Question, self._questions[kind])

    def result(self, notes: Sequence[Note]) -> tuple[Summary, ShortNames]:
        answers: dict[str, Any] = dict.fromkeys(self._unwanted)
        answers |= {key: table["rows"](self.question(table["question"])) for key, table in self._tables.items()}
        short = ShortNames(self.question(Kernels).names)
        for entry in answers["ops"] or ():
            if not entry.is_lone_kernel:
                entry.kernels[:] = [replace(kernel, name=short(kernel.name)) for kernel in entry.kernels]
        return Summary(notes=note_rows(notes), **answers), short
