"""Memory: its peak and what held it, how it grows from step to step, and what would make it fit."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kprof_trace.analysis.index import CPU, Index
from kprof_trace.analysis.summary.memory import blocks, owners, what_if
from kprof_trace.analysis.summary.memory.history import Changes, Curve, History
from kprof_trace.analysis.summary.memory.rows import (
    ActivationRow,
    MemoryOwnerRow,
    MemoryRow,
    MemoryWhatIf,
    OutOfMemoryRow,
)
from kprof_trace.analysis.summary.question import Query, Question
from kprof_trace.model.args import parse_json
from kprof_trace.model.columns import FOREVER
from kprof_trace.model.memory import OutOfMemory
from kprof_trace.model.tables import Step
from kprof_trace.model.timeline import Device, Rank
from kprof_trace.util.choices import By
from kprof_trace.util.text import natural_order

_USUAL_OWNERS = (By.LINE, By.MODULE, By.OPERATOR)  # in order of preference
_OWNERS = (*_USUAL_OWNERS, By.SHAPE, By.RANGE)


@dataclass(frozen=True)
class DeviceMemory:
    row: MemoryRow
    curve: Curve
    owners: list[MemoryOwnerRow] = field(default_factory=list)
    activations: list[ActivationRow] = field(default_factory=list)
    failures: list[OutOfMemoryRow] = field(default_factory=list)
    what_if: list[MemoryWhatIf] = field(default_factory=list)


@dataclass
class _Gathered:
    """What the parts of one rank have given so far."""

    changes: dict[str, list[Changes]] = field(default_factory=lambda: defaultdict(list))
    failures: dict[str, list[tuple[int, str, OutOfMemory]]] = field(default_factory=lambda: defaultdict(list))
    models: list[blocks.Model] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    start: int = FOREVER
    parts: int = 0


class Memory(Question):
    def __init__(self, query: Query, with_owners: bool = True, with_what_if: bool = False) -> None:
        self._by = query.by if query.by in _OWNERS else None
        self._groupings = [by for by in _OWNERS if by in _USUAL_OWNERS or by is query.by] if with_owners else []
        self._with_what_if, self._gathered, self._names = with_what_if, _Gathered(), {"": 0}
        self.devices: list[DeviceMemory] = []

    @property
    def rows(self) -> list[MemoryRow]:
        return [device.row for device in self.devices]

    def add(self, index: Index) -> None:
        part, found, gathered = index.part, index.part.allocations, self._gathered
        gathered.steps += [step for step in part.steps if not step.cut_short]
        gathered.start = min(gathered.start, int(part.events.start.min(initial=FOREVER)))
        if not len(found):
            return
        gathered.parts += 1
        sites = {
            by.value: part.map_texts(index.call_site_of(by.value, found.row), self._number, np.int32)
            for by in self._groupings
        }
        changes = Changes.of(**found.columns(), time=part.events.start[found.row], part=gathered.parts, **sites)
        for device, own in changes.by_device():
            gathered.changes[part.pool.text(device) or CPU].append(own)
        if len(failed := part.out_of_memory):
            for at, line in enumerate(index.call_site_of("line", failed.row).tolist()):
                described = int(part.events.start[failed.row[at]]), part.pool.text(line), failed.take(np.array([at]))
                gathered.failures[part.pool.text(failed.device[at]) or CPU].append(described)
        if self._with_what_if:
            gathered.models.append(blocks.Model.of(index))

    def _number(self, name: str) -> int:
        return self._names.setdefault(name, len(self._names))

    def finish_rank(self, rank: Rank) -> None:
        gathered, self._gathered = self._gathered, _Gathered()
        for device in sorted(gathered.changes, key=natural_order):
            changes = Changes.concat(gathered.changes.pop(device))
            history = History(changes.sorted_by(changes.time), gathered.steps)
            row = history.row(rank.number or 0, device, gathered.start, _capacity(rank.device(device)))
            self.devices.append(self._described(history, row, rank, gathered))

    def _described(self, history: History, row: MemoryRow, rank: Rank, gathered: _Gathered) -> DeviceMemory:
        if not self._groupings:
            return DeviceMemory(row, history.curve())
        named = owners.Owners(history, row, list(self._names))
        failures = [
            named.failure(*failure) for failure in sorted(gathered.failures[row.device], key=lambda one: one[0])
        ]
        found = DeviceMemory(row, history.curve(), failures=failures)
        if not history.has_addresses:
            return found
        by = self._by or next((by for by in _USUAL_OWNERS if vars(history.changes)[by.value].any()), By.OPERATOR)
        found = replace(found, row=replace(row, by=by.value), owners=named.at_peak(by), activations=named.activations())
        if not self._with_what_if:
            return found
        model = blocks.Model.joined(gathered.models)
        return replace(found, what_if=what_if.Simulation(history, row, failures, model).rows(rank.world_size or 1))


def fullest(devices: Sequence[DeviceMemory]) -> DeviceMemory | None:
    """Return the device that ran out of memory, or else the one that `main_device` picks."""
    failed = [one for one in devices if any(failure.is_last for failure in one.failures)]
    row = main_device([one.row for one in failed or devices])
    return next((one for one in devices if one.row is row), None)


def main_device(rows: Sequence[MemoryRow]) -> MemoryRow | None:
    """Return the one with the highest peak. A CPU that holds a model only while it loads does not count."""
    working = [row for row in rows if row.device != CPU and row.peak_bytes > row.roles["other"]]
    return max(working or rows, key=lambda row: row.peak_bytes, default=None)


def _capacity(device: Device) -> int | None:
    properties = parse_json(device.properties or "{}")
    stated = properties.get("totalGlobalMem") if isinstance(properties, dict) else None
    return stated if type(stated) is int and 0 < stated < 2**62 else None
