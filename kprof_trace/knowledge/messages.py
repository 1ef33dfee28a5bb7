"""Finds the sends and receives that each kernel or host range carries, and what the trace says of their peers.

- With gloo, a range carries one, and lasts until its `wait()`. If shapes were recorded, the call has the peer's number
  in a group that it does not name.
- With NCCL, the call launches a kernel. Its record has the peer's rank, and a label has that number in the group.
- The calls of `batch_isend_irecv` launch nothing. One kernel with no arguments follows them, and carries them all.
"""

from __future__ import annotations

import math
import re

import numpy as np

from kprof_trace.knowledge.collectives import is_collective_record, is_communication, issues_collective
from kprof_trace.model import intervals
from kprof_trace.model.args import parse_json
from kprof_trace.model.columns import NO_ROWS, Ids, Rows, marked, pick, spread, union
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.parallel import ParallelRanges, Purpose
from kprof_trace.model.part import Part

GROUP_KEYS = ("Process Group Name", "Process Group Ranks")
_PURPOSES = {"send": Purpose.SEND, "recv": Purpose.RECEIVE}
_CALL = re.compile(r"(?:c10d::|nccl:)(send|recv)")
_PLACE_IN_LABEL = re.compile(r"nccl:(?:send|recv) \d+(?:->|<-)(\d{1,9})$")
_MAX_NUMBER = 2**56


def read(part: Part, on_host: Rows) -> ParallelRanges:
    events, collectives = part.events, part.collectives
    declared = part.map_texts(collectives.operation, lambda name: _PURPOSES.get(name, 0), np.uint8)
    carriers = union(collectives.row[declared > 0], part.named(part.rows(Kind.KERNEL), _may_carry))
    if not len(carriers):
        return ParallelRanges.of()
    named = part.named(on_host, _CALL.match)
    calls = part.in_time_order(part.outermost(named))
    launch = np.where(events.are(Kind.KERNEL, carriers), part.launch_calls()[carriers], carriers)
    own_call = np.where(launch >= 0, part.holding(calls, launch), -1)
    stated = np.maximum(spread(collectives.row, declared.astype(np.int64), len(events))[carriers], 0)
    is_single = (stated > 0) | (own_call >= 0)

    # A call that launched nothing is in a batch, whose kernel comes next on its thread, outside any other collective.
    batched = calls[~marked(own_call, len(events) + 1)[calls]]
    others = union(part.named(on_host, issues_collective), part.having(Trait.ALL_TO_ALL, on_host))
    batches = np.flatnonzero(~is_single & (launch >= 0) & (part.holding(others, launch) < 0))
    launches = events.track[launch[batches]], events.start[launch[batches]]
    batch = pick(carriers[batches], intervals.earliest(*launches, events.track[batched], events.start[batched]))

    row = np.append(carriers[is_single], batch[batch >= 0])
    call = np.append(own_call[is_single], batched[batch >= 0])
    of_call = np.where(call >= 0, part.map_names(call, _purpose_of_call, np.uint8), 0)
    stated = np.append(stated[is_single], np.zeros(len(row) - is_single.sum(), np.int64))
    labels, records = part.named(named, _PLACE_IN_LABEL.match), part.named(on_host, is_collective_record)
    records = records[part.map_texts(part.arg("Collective name", records).text_ids(), _PURPOSES.__contains__, bool)]
    label, record = (_inside(part, calls, inner, call) for inner in (labels, records))
    source = np.where(record >= 0, record, row)
    purpose = np.where(stated > 0, stated, of_call)

    def of_inputs(position: int) -> Ids:
        values = np.where(call >= 0, part.field(Field.INPUT_VALUES, call).text_ids(), 0)
        return part.map_texts(values, lambda text: _scalar(text, position), np.int64)

    destination, origin = (part.arg(key, source).integers() for key in ("Dst Rank", "Src Rank"))
    shapes = np.where(call >= 0, part.field(Field.INPUT_SHAPES, call).text_ids(), 0)
    elements, is_range = part.arg("In msg nelems", source).integers(), ~events.are(Kind.KERNEL, row)
    return ParallelRanges.of(
        row=row,
        purpose=purpose,
        group=group_of(part, source),
        peer=np.maximum(np.where(purpose == Purpose.SEND, destination, origin), -1),
        place=np.where(label >= 0, part.map_names(label, _place_in_label, np.int64), of_inputs(2)),
        tag=np.maximum(of_inputs(3), 0) * is_range,  # NCCL ignores tags
        elements=np.where(elements > 0, elements, part.map_texts(shapes, _elements, np.int64)),
        lead=np.where(is_range & (call >= 0), events.start[row] - events.start[call], 0),
    )


def group_of(part: Part, rows: Rows) -> Ids:
    """Return a hash of each event's process group, which is equal on all its ranks, or 0 if it names none."""
    name, ranks = (part.hash_texts(part.arg(key, rows).text_ids()) for key in GROUP_KEYS)
    return name + ranks


def _may_carry(kernel_name: str) -> bool:
    return "SendRecv" in kernel_name and is_communication(kernel_name)


def _inside(part: Part, calls: Rows, inner: Rows, wanted: Rows) -> Rows:
    """For each wanted call, return one of the inner slices that it holds, or -1."""
    holder = part.holding(calls, inner) if len(inner) else NO_ROWS
    return pick(spread(holder[holder >= 0], inner[holder >= 0].astype(np.int64), len(part.events)), wanted)


def _purpose_of_call(name: str) -> int:
    return _PURPOSES[found[1]] if (found := _CALL.match(name)) else 0


def _place_in_label(name: str) -> int:
    return int(found[1]) if (found := _PLACE_IN_LABEL.match(name)) else -1


def _scalar(values: str, position: int) -> int:
    """Return one input of a call whose inputs are the tensors, the group, the peer and the tag, or else -1."""
    found = parse_json(values or "null")
    text = str(found[position]) if isinstance(found, list) and len(found) == 4 else ""
    return int(text) if re.fullmatch(r"[0-9]{1,15}", text) else -1


def _elements(shapes: str) -> int:
    """Return the size of the only tensor in a call's first input, or -1."""
    match parse_json(shapes or "null"):
        case [[[*sizes]], *_] if all(isinstance(size, int) and size >= 0 for size in sizes):
            return min(math.prod(sizes), _MAX_NUMBER)
    return -1
