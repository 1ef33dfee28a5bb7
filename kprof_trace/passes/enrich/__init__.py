"""Enrichment: derives what follows from a part's events, once, before any filter, and the same way for every format.

It decides which events are work, and each one's operator and step. It also adds slices, counters and arrows to the
timeline, and notes what the capture lacks. Files that we wrote already contain the result.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from kprof_trace.knowledge import labels
from kprof_trace.model.arrows import with_arrows
from kprof_trace.model.columns import spread
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.part import Part, concat
from kprof_trace.model.tables import Arrows
from kprof_trace.passes.enrich import (
    bandwidth,
    batches,
    capture_faults,
    collectives,
    costs,
    device_ranges,
    implausible,
    memory,
    mirrored,
    owners,
    pacing,
    steps,
)
from kprof_trace.passes.enrich.graphs import captures, replays
from kprof_trace.passes.enrich.graphs import owners as graph_owners
from kprof_trace.passes.enrich.graphs.captures import Capture


class Enricher:
    """Enriches the parts of one rank, in order."""

    def __init__(
        self,
        diagnostics: Diagnostics,
        replay_numbers: Iterator[int] | None = None,
        seen: Mapping[int, Capture] | None = None,
    ) -> None:
        """`seen` has the captures that our recorder saw, by the number that it gives to their replays' launches."""
        self._seen, self._captures = {} if seen is None else seen, list[Capture]()
        self._has_marked_steps, self._batch_count = False, 0
        self._replay_numbers = replay_numbers or itertools.count()
        self._diagnostics = diagnostics
        self._uses_accelerator = False
        self._mirror = mirrored.Drawer()

    def enrich(self, part: Part, since: int | None = None) -> Part:
        """Enrich the next part. `since` is when its capture began, if some of its ranges began before that."""
        diagnostics = self._diagnostics
        self._uses_accelerator |= part.uses_accelerator  # a GPU job stays one, even if a part launches nothing
        part = labels.translate(replace(part, uses_accelerator=self._uses_accelerator))
        capture_faults.note(part, diagnostics)
        part = implausible.flag_and_mark(part, diagnostics)
        pacing.note_unknown_step_times(part, diagnostics)
        part = costs.estimate(_with_work(part), diagnostics)
        part = self._with_graphs(batches.timed(part))
        part = concat([part, device_ranges.draw(part, since), bandwidth.draw(part)])
        part = self._mirror.draw(memory.assign_and_draw(self._with_steps(part)), diagnostics)
        return replace(_with_launch_arrows(part, diagnostics), is_enriched=True)

    def _with_graphs(self, part: Part) -> Part:
        self._captures += captures.find(part)
        part = replays.draw(part, self._replay_numbers)
        return graph_owners.assign(part, self._captures, self._diagnostics, self._seen)

    def _with_steps(self, part: Part) -> Part:
        self._has_marked_steps |= bool(part.steps)
        if self._has_marked_steps or not len(part.batches):
            return steps.assign(part)
        part = replace(part, steps=batches.as_steps(part, self._batch_count))
        self._batch_count += len(part.steps)
        return steps.with_owning_steps(part)


def with_captures(part: Part, found: Sequence[Capture], diagnostics: Diagnostics) -> Part:
    """Give owners to the replays of an enriched part, from the captures in other files."""
    owned = graph_owners.assign(part, found, diagnostics)
    return part if owned is part else bandwidth.drawn_again(owned)


def ensure_enriched(part: Part) -> Part:
    """Derive the columns of a saved part that lacks them. It already has the slices that enrichment adds."""
    if part.is_enriched:  # an earlier release did not time its batches
        return memory.ensure_assigned(part if part.batches.time.any() else batches.timed(part))
    part = batches.timed(_with_work(implausible.flag(labels.translate(part))))
    return replace(memory.assign(steps.assign(costs.estimate_again(part))), is_enriched=True)


def _with_work(part: Part) -> Part:
    return collectives.mark_all_to_alls(collectives.add_by_name(owners.assign(part)))


def _with_launch_arrows(part: Part, diagnostics: Diagnostics) -> Part:
    """Draw an arrow from each launch to its work."""
    launches, start = part.launches, part.events.start
    if not len(launches):
        return part
    in_order = start[launches.row] >= start[launches.call]  # the others have a note of their own
    drawn_already = spread(part.arrows.target, part.arrows.source, len(start))[launches.row] == launches.call
    return with_arrows(part, Arrows(launches.call, launches.row).take(in_order & ~drawn_already), diagnostics)
