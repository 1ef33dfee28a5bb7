"""Tells what one device's allocations are for, from when they were made and how long they lived.

Our recorder says which tensors are parameters, gradients and optimizer state. What it says stands.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from kprof_trace.model.columns import FOREVER, Amounts, Ids, Mask, count_earlier_equals, marked, pick, reduce_by
from kprof_trace.model.memory import NAMED_USES, Allocations, Use, level_of, lifetimes
from kprof_trace.passes.enrich.memory.phases import Phases, span_at

_LASTING_STEPS = 2  # a step's output may live on into the next. What outlives that too is no activation


def decide(table: Allocations, phases: Phases) -> Allocations:
    """Fill in the uses and the totals of changes that are in time order."""
    blocks = _Blocks(table, phases)
    # torch's total for the host also counts what earlier profilers saw allocated, even if it has been freed since.
    is_partial = bool((table.total < 0).any() or not (table.device[0] or table.is_labelled[0]))
    if (table.address < 0).any():
        total = np.cumsum(table.bytes) if is_partial else table.total
        other = np.full(len(table), Use.OTHER, np.uint8)
        return replace(table, use=other, total=total, is_partial=np.full(len(table), is_partial))
    use = blocks.uses()
    levels = {one: blocks.level(use == one, with_earlier=not is_partial) for one in NAMED_USES}
    total = blocks.level(blocks.is_new, with_earlier=False) if is_partial else table.total
    if not is_partial and not table.is_labelled[0]:
        _add_earlier(levels, blocks)
    room = np.maximum(total, 0)
    columns: dict[str, Any] = {"total": total, "is_partial": np.full(len(table), is_partial)}
    for one, level in levels.items():  # they can pass the total only if records were lost
        if level.any():
            columns[one.key] = np.minimum(level, room, out=level)
            room -= level
    del levels, room
    is_fixed = blocks.are_fixed(use)
    freed = np.flatnonzero(blocks.freed_at < FOREVER)
    freed = freed[table.bytes[blocks.freed_at[freed]] < 0]
    use[blocks.freed_at[freed]] = use[freed]
    return replace(table, use=use, is_fixed=is_fixed, **columns)


class _Blocks:
    """A block is known by the row that allocates it, or by the row that frees it if it is older than the part."""

    def __init__(self, table: Allocations, phases: Phases) -> None:
        self._table, self.phases, count = table, phases, len(table)
        self.size, self.freed_at = np.abs(table.bytes), lifetimes(table.address, table.bytes)
        self.is_new, is_freed = table.bytes > 0, self.freed_at < FOREVER
        self.is_old = (table.bytes < 0) & ~marked(self.freed_at[is_freed], count)
        self._time = phases.part.events.start[table.row]
        self._end = np.where(is_freed, self._time[np.minimum(self.freed_at, count - 1)], FOREVER)
        self._pass = span_at(phases.backward, self._time)
        # A gradient that is added to an existing one is freed at once, by the node that adds it.
        self._is_added = (self._pass >= 0) & (span_at(phases.accumulating, self._end) >= 0)
        self._is_gradient = self._gradients()
        self._trained_until = phases.backward[1].max(initial=-FOREVER)  # a job may drop its model after that

    def level(self, chosen: Mask, *, with_earlier: bool) -> Amounts:
        new, old = np.flatnonzero(chosen & self.is_new), np.flatnonzero(chosen & self.is_old & with_earlier)
        since, until = (
            np.append(np.where(self._table.is_earlier[new], 0, new), 0 * old),
            np.append(self.freed_at[new], old),
        )
        return level_of(self.size[np.append(new, old)], since, until, len(chosen))

    def uses(self) -> Ids:
        phases, time, stated = self.phases, self._time, self._table.use
        update = span_at(phases.updates, time)
        ends = phases.step_ends
        is_lasting = np.searchsorted(ends, self._end) - np.searchsorted(ends, time) >= _LASTING_STEPS
        is_before = time < phases.backward[0].min(initial=FOREVER)
        is_kept = is_before & (self._end > self._trained_until)
        is_dropped = self.is_old & (self._pass < 0) & (update < 0)
        rules: list[tuple[Mask, Use]] = [
            (is_dropped & (span_at(phases.zeroing, time) >= 0), Use.GRADIENTS),
            (self._like_gradients(is_dropped & is_before & (stated == 0)), Use.GRADIENTS),
            (self.is_old & (self._pass >= 0), Use.ACTIVATIONS),
            (self.is_old, Use.OTHER),
            ((span_at(phases.gathering, time) >= 0) & ~is_lasting, Use.PARAMETERS),
            ((span_at(phases.reducing, time) >= 0) & ~is_lasting, Use.GRADIENTS),
            (self._is_gradient, Use.GRADIENTS),
            ((update >= 0) & self._outlives(update), Use.OPTIMIZER),
            (update >= 0, Use.OTHER),
            (self._like_gradients(is_kept & self.is_new & ~self._table.is_labelled), Use.PARAMETERS),
            (is_lasting, Use.OTHER),
        ]
        found = np.full(len(time), Use.ACTIVATIONS, np.uint8)
        for applies, use in reversed(rules):  # so that the first to apply holds
            found[applies] = use
        return np.where(stated > 0, stated, found)

    def are_fixed(self, use: Ids) -> Mask:
        """Mark copies of a weight, as autocast makes, gradients of one on their way, and an update's temporaries."""
        sizes = self.size[np.isin(use, (Use.PARAMETERS, Use.GRADIENTS)) | self._is_added]
        is_activation = self.is_new & (use == Use.ACTIVATIONS)
        is_like = is_activation & np.isin(self.size, np.append(sizes, sizes // 2))
        ends = np.append(self.phases.backward[1], FOREVER - 1)
        is_average = self._end > ends[np.searchsorted(ends, self._time)]  # of a weight: it outlives the next pass
        is_copy = is_like & (self.phases.may_copy_weight(self._time) | (is_average & (len(ends) > 1)))
        in_forward = self.size[is_activation & (self._pass < 0) & ~is_copy]
        is_gradient = is_like & (self._is_added | ~np.isin(self.size, in_forward))
        in_update = self.is_new & (use == Use.OTHER) & (span_at(self.phases.updates, self._time) >= 0)
        return np.asarray(np.where(self._pass < 0, is_copy | in_update, is_gradient))

    def unseen_bytes(self) -> int:
        """Return what was there from before the trace to the end of its training."""
        is_training = self._time <= self._trained_until
        unseen = self._table.total - self.level(self.is_new | (self.is_old & is_training), with_earlier=True)
        return max(int(unseen[is_training].min()), 0) if is_training.any() else 0

    def trainable_bytes(self) -> int:
        """Return the most that one backward pass made of gradients, whether it kept them or added them to others."""
        own = np.flatnonzero(self.is_new & (self._is_gradient | self._is_added))
        return int(reduce_by(np.add, self._pass[own], self.size[own], len(self.phases.backward[0])).max(initial=0))

    def _gradients(self) -> Mask:
        """Gradients outlive their pass. So does a library's workspace, which stays when the gradients are freed."""
        outlives = self.is_new & (self._pass >= 0) & (self._end > pick(self.phases.backward[1], self._pass))
        is_certain = outlives & ((self._end < FOREVER) | (self._table.use == Use.GRADIENTS))
        return np.asarray(is_certain | (outlives & ~np.isin(self._pass, self._pass[is_certain])))

    def _outlives(self, update: Ids) -> Mask:
        """An update in which the job died has not freed its temporaries. Its labelled state is then all there is."""
        is_told = (self._table.use == Use.OPTIMIZER).any()
        return np.asarray((self._end > pick(self.phases.updates[1], update)) & ~is_told)

    def _like_gradients(self, among: Mask) -> Mask:
        """Mark one block for each gradient of a pass, of the same size."""
        made = self.is_new & (self._is_gradient | self._is_added)
        if not made.any() or not among.any():
            return np.zeros(len(among), bool)
        fullest = np.bincount(self._pass[made], self.size[made]).argmax()
        sizes, own = np.sort(self.size[made & (self._pass == fullest)]), np.flatnonzero(among)
        count = np.searchsorted(sizes, self.size[own], "right") - np.searchsorted(sizes, self.size[own])
        return marked(own[count_earlier_equals(self.size[own]) < count], len(among))


def _add_earlier(levels: dict[Use, Amounts], blocks: _Blocks) -> None:
    """Share out what a GPU held all through an imported trace. Parameters are as large as their gradients."""
    trainable, room = blocks.trainable_bytes(), blocks.unseen_bytes()
    for use, copies in ((Use.PARAMETERS, 1), (Use.GRADIENTS, 1), (Use.OPTIMIZER, blocks.phases.optimizer_copies)):
        missing = copies * trainable - int(levels[use].max())
        if 2 * missing > copies * trainable:  # or else it was allocated in the trace
            levels[use] = levels[use] + min(missing, room)
            room -= min(missing, room)
