"""Predicts the peak after a change, by replaying the recorded allocations with other sizes and lifetimes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from kprof_trace.analysis.summary.memory.blocks import BlockCalls, Input, Model
from kprof_trace.analysis.summary.memory.history import History
from kprof_trace.analysis.summary.memory.rows import MemoryRow, MemoryWhatIf, OutOfMemoryRow
from kprof_trace.model.columns import FOREVER, Amounts, Column, Ids, Rows, groups, pick, reduce_by
from kprof_trace.model.memory import Use, level_of
from kprof_trace.passes.enrich.memory.phases import span_at
from kprof_trace.util.text import counted, size

# What is left free for fragmentation. With a tenth alone, three of nine jobs ran out on the stand-in GPU.
_HEADROOM, _HEADROOM_BYTES = 0.15, 64 << 20
_USUAL_RANKS = 8
_NEARLY_ALL, _LEFT_OF_ATTEMPT = 0.9, 0.25
_SMALLEST_OUTPUT = 0.05  # of the largest tensor that a block leaves. After its output come only statistics
_SCALING = (
    "what scales with the batch is what the forward and backward passes allocate and soon free, but for copies and "
    "gradients of a parameter's size"
)


class Simulation:
    def __init__(self, history: History, memory: MemoryRow, failures: Sequence[OutOfMemoryRow], model: Model) -> None:
        self._history, self._memory, self._model, changes = history, memory, model, history.changes
        self._count, self._is_activation = len(changes), (changes.use == Use.ACTIVATIONS) & (history.size > 0)
        self._asked = np.zeros(self._count, np.int64)  # by the allocation that the job died of
        self._died_at, self._since = FOREVER, 0
        for failure in failures:
            if failure.is_last:
                self._asked[history.last_by(failure.time_ns)], self._died_at = failure.asked_bytes or 0, failure.time_ns
            else:
                self._since = max(self._since, self._recovery_from(failure))
        self._level = changes.total + self._asked

    def _recovery_from(self, failure: OutOfMemoryRow) -> int:
        """An attempt that failed, as in a search for the batch size, is not the job. Return the change after it."""
        first, activations = self._history.last_by(failure.time_ns), self._history.changes.activations
        is_dropped = activations[first:] <= _LEFT_OF_ATTEMPT * activations[first]
        later = np.flatnonzero(is_dropped & (np.diff(activations[first:], append=0) > 0))
        return first + int(later[0]) if len(later) else 0

    def _batch_at(self, change: int) -> Input | None:
        changes = self._history.changes
        return self._model.batch_between(int(changes.time[self._since]), int(changes.time[change]))

    def rows(self, world_size: int) -> list[MemoryWhatIf]:
        return [*self._of_batch(), *self._of_checkpoints(), *self._of_optimizer(world_size), *self._largest_batch()]

    def _row(self, change: str, level: Column, assumes: str) -> MemoryWhatIf:
        memory, is_cut = self._memory, bool(self._asked.any())
        return MemoryWhatIf(change, memory.rank, memory.device, round(level[self._since :].max()), is_cut, assumes)

    def _alive(self, rows: Rows, since: Ids | None = None, until: Ids | None = None) -> Amounts:
        since, until = rows if since is None else since, self._history.freed_at[rows] if until is None else until
        return level_of(self._history.size[rows], since, until, self._count)

    def _scaling(self) -> Amounts:
        changes = self._history.changes
        fixed = self._alive(np.flatnonzero(self._is_activation & changes.is_fixed))
        return np.asarray(np.maximum(changes.activations - fixed, 0) + self._asked)

    def _of_batch(self) -> Iterator[MemoryWhatIf]:
        scaling = self._scaling()
        batch = self._batch_at(self._since + int(scaling[self._since :].argmax()))
        half = batch.shape[0] // 2 if batch else None
        if scaling.any() and half != 0:
            yield replace(
                self._row("half-batch", self._level - scaling / 2, _SCALING), batch_factor=0.5, batch_size=half
            )

    def _largest_batch(self) -> Iterator[MemoryWhatIf]:
        """Batches may differ, so the size is that of the one which would be the first not to fit."""
        usable, scaling = self._memory.usable_bytes, self._scaling()
        rows = self._since + np.flatnonzero(scaling[self._since :])
        if not usable or self._memory.counts_from_start or self._asked.any() or not len(rows):
            return
        spare = _HEADROOM * usable + _HEADROOM_BYTES
        room = max(usable - spare, self._level[rows].max()) - self._level[rows]  # the recorded batch did fit
        tightest = int((room / scaling[rows]).argmin())
        factor, batch, count = 1 + float(room[tightest] / scaling[rows[tightest]]), self._batch_at(rows[tightest]), None
        assumes = f"nothing grows faster than the batch, and {size(spare)} of the usable {size(usable)} is left free"
        if batch and batch.shape[0]:
            factor = (count := math.floor(factor * batch.shape[0])) / batch.shape[0]
            assumes += f"; that the batch is now {batch.shape[0]}, as in {batch.operator}'s input {list(batch.shape)}"
        row = self._row("largest-batch", self._level + (factor - 1) * scaling, assumes)
        yield replace(row, batch_factor=math.floor(100 * factor) / 100, batch_size=count)

    def _of_optimizer(self, world_size: int) -> Iterator[MemoryWhatIf]:
        changes, width = self._history.changes, self._model.gradient_bytes
        state = changes.optimizer
        if 100 * state.max() <= changes.parameters.max():
            return
        if (width or 4) >= 4 or state.max() >= 3 * changes.gradients.max():
            share = 2 / max(width or 4, 4)
            assumes = "the optimizer keeps its state in 16 bits" + ("" if width else ", where it now has 32")
            yield self._row("16-bit-optimizer", self._level - state * (1 - share), assumes)
        if not self._model.is_sharded:
            ranks = world_size if world_size > 1 else _USUAL_RANKS
            freed = (state + self._copies_in_update()) * (1 - 1 / ranks)
            assumes = f"the optimizer's state is split evenly over {ranks} ranks, as ZeroRedundancyOptimizer does"
            yield self._row("sharded-optimizer", self._level - freed, assumes)

    def _copies_in_update(self) -> Amounts:
        """A foreach optimizer makes a temporary for all its parameters at once, so that shrinks with its shard."""
        history, changes = self._history, self._history.changes
        is_brief = (changes.use == Use.OTHER) & (history.size > 0) & (history.freed_at < FOREVER)
        level = self._alive(np.flatnonzero(is_brief & changes.is_fixed))
        return level if level.max() >= _NEARLY_ALL * changes.gradients.max() else 0 * level

    def _of_checkpoints(self) -> Iterator[MemoryWhatIf]:
        """Of the classes whose calls keep about the most for the backward pass, take the finest."""
        kinds = {kind: self._trained(calls) for kind, calls in self._model.blocks.items()}
        saved = {
            kind: self._history.size[self._saved_by(calls)[0]].sum() for kind, calls in kinds.items() if len(calls)
        }
        if self._model.recomputes or not any(saved.values()):
            return
        kind = max((kind for kind in saved if saved[kind] >= _NEARLY_ALL * max(saved.values())), key=lambda one: one[1])
        calls = kinds[kind]
        times = [np.median(calls.work_ns[own]) * len(own) for _, own in groups(calls.module)]
        steps = {self._history.step_at(time) for time in calls.start.tolist()} - {None}
        assumes = f"each of the {counted(len(times), kind[0] + ' block')} keeps only its input, and runs again"
        row = self._row("checkpointing", self._level + self._with_checkpoints(calls), assumes)
        yield replace(
            row, added_ns_per_step=round(sum(times) / len(steps)) if steps and not row.is_lower_bound else None
        )

    def _trained(self, calls: BlockCalls) -> BlockCalls:
        """Keep the calls that have a backward pass, and those whose job died before it."""
        last_pass = calls.backward_end.max(initial=-FOREVER)
        is_cut = (calls.backward_start == FOREVER) & (calls.start > last_pass) & (self._died_at < FOREVER)
        is_kept = (is_cut | (calls.backward_start < FOREVER)) & (calls.end >= self._history.changes.time[self._since])
        return replace(calls, backward_start=np.where(is_cut, self._died_at, calls.backward_start)).take(is_kept)

    def _saved_by(self, calls: BlockCalls) -> tuple[Rows, Ids]:
        """Return the allocations that a call keeps until its backward pass, and their calls."""
        rows, call = self._made_in(calls)
        is_saved = self._history.freed_at[rows] >= self._first_after(calls.backward_start)[call]
        return rows[is_saved], call[is_saved]

    def _made_in(self, calls: BlockCalls) -> tuple[Rows, Ids]:
        call = span_at((calls.start, calls.end), self._history.changes.time)
        rows = np.flatnonzero(self._is_activation & (call >= 0))
        return rows, call[rows]

    def _first_after(self, times: Column) -> Ids:
        return np.minimum(np.searchsorted(self._history.changes.time, times), self._count - 1)

    def _with_checkpoints(self, calls: BlockCalls) -> Amounts:
        """Return the change in the level. A block drops what it saved, and makes it again when its backward begins."""
        sizes, freed_at, count = self._history.size, self._history.freed_at, len(calls)
        start, end, back, done = map(
            self._first_after, (calls.start, calls.end, calls.backward_start, calls.backward_end)
        )
        made, maker = self._made_in(calls)
        left, leaver = made[freed_at[made] >= end[maker]], maker[freed_at[made] >= end[maker]]
        is_large = sizes[left] >= _SMALLEST_OUTPUT * reduce_by(np.maximum, leaver, sizes[left], count)[leaver]
        output = reduce_by(np.maximum, leaver[is_large], left[is_large], count, -1)

        saved, saver = self._saved_by(calls)
        dropped, dropper = saved[saved != output[saver]], saver[saved != output[saver]]
        is_run_again = calls.backward_end > -FOREVER
        until = np.where(is_run_again[dropper], back[dropper], freed_at[dropped])
        change = -self._alive(dropped, np.minimum(end[dropper], until), until)
        # The next block keeps this one's output as its input.
        taken = np.flatnonzero((output[:-1] >= 0) & (pick(freed_at, output[:-1]) >= start[1:]) & is_run_again[1:])
        kept, freed = output[taken], np.minimum(freed_at[output[taken]], done[taken + 1])
        change += self._alive(kept, freed, done[taken + 1])
        # Running it again also needs its temporaries, for a moment.
        own = level_of(sizes[made], made, np.minimum(freed_at[made], end[maker]), self._count)
        extra = reduce_by(np.maximum, maker, own[made], count) - reduce_by(np.add, saver, sizes[saved], count)
        np.add.at(change, back, np.maximum(extra, 0) * is_run_again)
        return change
