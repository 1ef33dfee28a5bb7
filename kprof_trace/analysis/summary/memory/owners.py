"""Whose memory it is: the lines, modules and operators that allocated what is alive at a peak or a failure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from kprof_trace.analysis.summary.groups import no_owner, unique_names
from kprof_trace.analysis.summary.memory.history import History, known
from kprof_trace.analysis.summary.memory.rows import ActivationRow, MemoryOwnerRow, MemoryRow, OutOfMemoryRow
from kprof_trace.model import paths
from kprof_trace.model.columns import Amounts, Ids, groups, reduce_by
from kprof_trace.model.memory import USES, OutOfMemory, Use
from kprof_trace.util.choices import By

EARLIER = "(allocated before the trace)"
_EARLIER_OR_ROUNDING = "(rounding, or allocated before the trace)"
_LINES_NAMED = 3
_NEXT_TO_NOTHING = 0.01  # of what was allocated


class Owners:
    def __init__(self, history: History, memory: MemoryRow, names: list[str]) -> None:
        self._history, self._memory, self._names = history, memory, names
        self._at_peak = history.size * history.alive_at(history.peak)

    def at_peak(self, by: By) -> list[MemoryOwnerRow]:
        """List those who hold the peak, and those whose memory grows."""
        return sorted([*self._in_trace(by), *self._earlier()], key=lambda owner: (-owner.bytes_at_peak, owner.name))

    def activations(self) -> list[ActivationRow]:
        """List the modules depth first, and then the lines, each with the largest first."""
        changes, memory, found = self._history.changes, self._memory, []
        size = self._at_peak * (changes.use == Use.ACTIVATIONS) * (changes.part == changes.part[self._history.peak])
        for by in (By.MODULE, By.LINE):
            own = self._sums(vars(changes)[by.value], size)
            if own.keys() <= {""}:
                continue
            own[""] += max(memory.roles[Use.ACTIVATIONS.key] - own.total(), 0)
            sums = Counter[str]()
            for path, amount in (+own).items():
                sums.update(dict.fromkeys(paths.with_ancestors(path) or [""], amount))
            order = {path: [(-sums[one], one) for one in paths.with_ancestors(path)[::-1] or [""]] for path in sums}
            for path in sorted(sums, key=order.__getitem__):
                name, parts = paths.last(path) or no_owner(by), list(paths.split(path))
                found.append(ActivationRow(memory.rank, memory.device, by.value, name, parts, sums[path]))
        return found

    def failure(self, time: int, line: str, failed: OutOfMemory) -> OutOfMemoryRow:
        history, before = self._history, self._history.last_by(time)
        roles, step = history.roles_at(before), history.step_at(time)
        lines = self._sums(history.changes.line, history.size * history.alive_at(before))
        del lines[""]
        is_after_steps = history.steps and time >= history.steps[-1].end
        return OutOfMemoryRow(
            rank=self._memory.rank,
            device=self._memory.device,
            time_ns=time,
            step=history.steps[-1].number + 1 if is_after_steps else step,
            line=line or None,
            asked_bytes=known(failed.bytes[0]),
            allocated_bytes=sum(roles.values()),
            roles=roles,
            largest_lines=dict(lines.most_common(_LINES_NAMED)),
            reserved_bytes=known(failed.reserved[0]) or None,
            largest_free_bytes=known(failed.largest_free[0]),
            device_free_bytes=known(failed.device_free[0]),
            is_last=bool(history.size[before + 1 :].sum() <= _NEXT_TO_NOTHING * sum(roles.values())),
        )

    def _sums(self, owner: Ids, size: Amounts) -> Counter[str]:
        sums = reduce_by(np.add, owner, size, len(self._names))
        return Counter({self._names[number]: int(sums[number]) for number in np.flatnonzero(sums).tolist()})

    def _in_trace(self, by: By) -> Iterator[MemoryOwnerRow]:
        history, memory, names, at_peak = self._history, self._memory, self._names, self._at_peak
        changes, size, count = history.changes, history.size, len(history.last_in_step)
        owner = vars(changes)[by.value]
        # The first step's end at which each allocation is alive, and the first at which it is gone.
        born, gone = (np.searchsorted(history.last_in_step, at) for at in (np.arange(len(size)), history.freed_at))
        kept, gained = size * (gone - born), size * ((born > 0) & (born < gone) & (gone == count))
        listed = np.flatnonzero((at_peak > 0) | (kept > 0))
        titles = unique_names((names[number] for number in np.unique(owner[listed]).tolist()), by)
        for number, members in groups(owner[listed]):
            own = listed[members]
            allocated, freed = (np.bincount(step[own], size[own], count + 1) for step in (born, gone))
            level = np.cumsum(allocated - freed)
            growth = round(float(np.median(history.slopes(level[:count])))) if count > 1 else None
            if at_peak[own].any() or growth:
                weight = (gained if (growth or 0) > 0 else at_peak)[own]
                heaviest = (_heaviest(ids[own], weight) for ids in (changes.operator, changes.module, changes.line))
                main = (paths.last(names[one]) or None for one in heaviest)
                title, alive = titles[names[number]], int(at_peak[own].sum())
                yield MemoryOwnerRow(memory.rank, memory.device, title, alive, growth, *main)

    def _earlier(self) -> Iterator[MemoryOwnerRow]:
        """Where the allocator's own state is known, sizes are those asked for, and only the total is rounded up."""
        memory = self._memory
        unknown = EARLIER if memory.fragmented_bytes is None else _EARLIER_OR_ROUNDING
        in_trace = reduce_by(np.add, self._history.changes.use, self._at_peak, len(Use))
        rest = memory.peak_bytes - int(in_trace.sum())
        for use in USES:
            earlier = rest if use is Use.OTHER else min(memory.roles[use.key] - int(in_trace[use]), rest)
            if earlier > 0:
                name, rest = unknown if use is Use.OTHER else f"({use.noun} from before the trace)", rest - earlier
                yield MemoryOwnerRow(memory.rank, memory.device, name, earlier, None, None, None, None)


def _heaviest(owner: Ids, weight: Amounts) -> int:
    numbers, place = np.unique(owner, return_inverse=True)
    return int(numbers[reduce_by(np.add, place, weight, len(numbers)).argmax()])
