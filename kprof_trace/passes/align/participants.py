"""A rank's participation in collectives, in a form that can be compared across files."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

import numpy as np

from kprof_trace.knowledge.collectives import END_TOGETHER, POINT_TO_POINT, SAME_SIZE
from kprof_trace.model import training
from kprof_trace.model.clocks import ClockFit
from kprof_trace.model.columns import (
    Amounts,
    Ids,
    Mask,
    Rows,
    Table,
    Times,
    count_earlier_equals,
    hash_together,
    marked,
    pick,
    spread,
)
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.parallel import Purpose
from kprof_trace.model.part import Part

_NOT_NEGATIVE = 2**62 - 1


@dataclass(frozen=True, eq=False)
class Participants(Table):
    """One row for each collective, and for each send and receive. A kernel may carry several of those."""

    row: Rows
    start: Times
    end: Times
    key: Ids  # a hash of the operation, its group and, where all ranks agree on it, its size
    group: Ids  # 0 where the source names none
    sequence: Ids  # -1 where the source has none
    step: Ids  # its step's number, or -1
    evidence: Mask  # whether it ends simultaneously on every rank, and so can be used to align clocks
    may_be_uneven: Mask  # an all-to-all whose splits were not recorded, so that a rank may have left it early
    is_exchange: Mask  # it sends or receives, and the trace does not say which
    direction: Ids  # 1 for a send, -1 for a receive, and 0 for any other. The remaining columns are for those two
    message: Rows  # its row in `Part.parallel_ranges`, whose columns the next ones are
    peer: Ids
    place: Ids
    tag: Ids
    elements: Amounts
    lead: Times
    on_device: Mask
    is_backward: Mask  # a send comes after work of a backward pass, and a receive before it

    def retimed(self, fit: ClockFit) -> Participants:
        return replace(self, start=fit(self.start), end=fit(self.end))


def participants_of(part: Part) -> Participants:
    events, found = part.events, part.collectives
    ranges = part.parallel_ranges
    listed = np.flatnonzero(ranges.are_messages & marked(found.row, len(events))[ranges.row])
    carriers = spread(found.row, np.arange(len(found)), len(events))[ranges.row[listed]]
    plain = np.flatnonzero(~marked(carriers, len(found)))
    found, message = found.take(np.append(plain, carriers)), np.append(np.full(len(plain), -1), listed)
    order = np.lexsort((found.row, events.start[found.row]))
    found, message = found.take(order), message[order]
    purpose = pick(ranges.purpose.astype(np.int64), message)
    direction = (purpose == Purpose.SEND).astype(np.int8) - (purpose == Purpose.RECEIVE)
    rows, on_device = found.row, events.are(Kind.KERNEL, found.row)
    operation = part.hash_texts(found.operation)
    size = np.where(part.map_texts(found.operation, SAME_SIZE.__contains__, bool), np.maximum(found.elements, 0), 0)
    key, step = hash_together(operation, found.group, size), part.step_numbers(rows)
    # Host collectives overlap each other and end far apart, but every rank issues them in one order.
    position_in_step = hash_together(step, count_earlier_equals(key, step)) & _NOT_NEGATIVE
    is_all_to_all = part.map_texts(found.operation, "alltoall".__eq__, bool) | events.have(Trait.ALL_TO_ALL, rows)
    splits = [part.field(field, rows).text_ids() for field in (Field.SENT_SPLITS, Field.RECEIVED_SPLITS)]
    is_uneven = part.map_texts(splits[0], _is_uneven, bool) | part.map_texts(splits[1], _is_uneven, bool)
    always_together = part.map_texts(found.operation, END_TOGETHER.__contains__, bool)
    ends_together = np.where(is_all_to_all, ~is_uneven, always_together)
    return Participants(
        row=rows,
        start=events.start[rows],
        end=events.end[rows],
        key=key,
        group=np.where(message >= 0, pick(ranges.group, message), found.group),
        sequence=np.where(on_device, found.sequence, position_in_step),
        step=step,
        evidence=on_device & ends_together,
        may_be_uneven=is_all_to_all & ((splits[0] == 0) | (splits[1] == 0)),
        is_exchange=part.map_texts(found.operation, POINT_TO_POINT.__contains__, bool) & ~is_all_to_all & (message < 0),
        direction=direction,
        message=message,
        **{name: pick(vars(ranges)[name], message) for name in ("peer", "place", "tag", "elements")},
        lead=np.maximum(pick(ranges.lead, message), 0),
        on_device=on_device,
        is_backward=_are_backward(part, rows, direction) if len(listed) else np.zeros(len(rows), bool),
    )


def _are_backward(part: Part, rows: Rows, direction: Ids) -> Mask:
    work = training.computing(part)
    next_work = np.searchsorted(work.issued, training.issue_times(part, rows))
    beside = np.where(next_work - (direction > 0) < len(work), next_work - (direction > 0), -1)
    return np.asarray(pick(work.of_pass, beside) == training.Pass.BACKWARD)


def _is_uneven(splits: str) -> bool:
    """Return whether the splits differ, in which case a rank with little to exchange finishes early."""
    return len(set(re.findall(r"\d+", splits))) > 1
