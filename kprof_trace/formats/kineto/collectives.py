"""Reads Kineto's description of each collective: from its kernel, or else from the host calls around its launch."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from kprof_trace.knowledge import tensors
from kprof_trace.knowledge.collectives import (
    is_collective_operator,
    is_collective_record,
    is_communication,
    operation_of,
)
from kprof_trace.knowledge.costs.call import tensors_among
from kprof_trace.knowledge.messages import GROUP_KEYS, group_of
from kprof_trace.model.args import parse_json
from kprof_trace.model.columns import Amounts, Rows, map_rows, union
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part
from kprof_trace.model.tables import Collectives, Messages

_KERNEL_KEYS = (
    *("Collective name", "Seq", "dtype", "In msg nelems", "Out msg nelems", "In split size", "Out split size"),
    *(*GROUP_KEYS, "Process Group Description", "Group size", "Src Rank", "Dst Rank"),
)
_MAX_ELEMENTS = 2**56


def from_host(part: Part) -> Part:
    """Copy the arguments of each collective's record to its kernels, as Kineto does when it has recorded both."""
    records = part.named(part.rows(Kind.OPERATOR | Kind.RANGE), is_collective_record)
    launches = part.launches.take(part.events.are(Kind.KERNEL, part.launches.row))
    record = part.holding(records, launches.call)
    kernels, record = launches.row[record >= 0], record[record >= 0]
    part = part.with_args(kernels, {key: part.arg(key, record) for key in _KERNEL_KEYS if part.pool.find(key) >= 0})
    return describe(part, part.collectives.take(~part.events.are(Kind.KERNEL, part.collectives.row)))


def describe(part: Part, *on_host: Collectives) -> Part:
    """Fill in the declared kernels, the host's collectives and their messages. Launches and aliases must be set."""
    part = replace(part, collectives=Collectives.concat([_declared(part), *on_host]))
    return replace(part, messages=_messages(part))


def _declared(part: Part) -> Collectives:
    """Return the kernels that their arguments declare to be communication, or describe as such."""
    kernels = part.rows(Kind.KERNEL)
    is_declared = part.arg("Collective name", kernels).text_ids() > 0
    describing = (*GROUP_KEYS, "Seq", "In msg nelems")
    is_described = np.logical_or.reduce([part.arg(key, kernels).present for key in describing])
    rows = np.concatenate([kernels[is_declared], part.named(kernels[is_described & ~is_declared], is_communication)])
    return of_rows(part, rows)


def of_rows(part: Part, rows: Rows) -> Collectives:
    # One generic NCCL kernel runs any operation, so a declared name comes before the kernel's own.
    stated = part.arg("Collective name", rows).text_ids()
    names = np.where(stated > 0, stated, part.events.name[rows])
    return Collectives.of(
        row=rows,
        operation=part.convert_texts(operation_of, names),
        group=group_of(part, rows),
        elements=part.arg("In msg nelems", rows).integers(),
        sequence=part.arg("Seq", rows).integers(),
    )


def _messages(part: Part) -> Messages:
    """Return the collectives' message sizes."""
    rows = union(part.collectives.row, part.named(part.rows(Kind.KERNEL), is_communication))
    if not len(rows):
        return Messages.of()
    call = part.launch_calls()[rows]
    call = np.where(part.events.are(Kind.KERNEL, rows), call, rows)
    on_host = part.rows(Kind.OPERATOR | Kind.RANGE)

    def around(candidates: Rows) -> Rows:
        return np.where(call >= 0, part.holding(candidates, call), -1)

    record = around(part.named(on_host, is_collective_record))
    source = np.where(part.arg("In msg nelems", rows).present | (record < 0), rows, record)
    found = _stated(part, rows, source)
    # If one call launched several kernels, the split of its message among them is unknown.
    issuer = around(union(part.having(Trait.COLLECTIVE_CALL, on_host), part.named(on_host, _is_own_operator)))
    is_alone = (issuer >= 0) & (np.bincount(issuer + 1)[issuer + 1] == 1)
    sent = np.where(found.sent >= 0, found.sent, np.where(is_alone, _first_input_bytes(part, issuer), -1))
    return replace(found, sent=sent)


def _is_own_operator(name: str) -> bool:
    return not is_collective_operator(name) and "::" in name and is_communication(name)


def _stated(part: Part, rows: Rows, source: Rows) -> Messages:
    item_size = part.map_texts(part.arg("dtype", source).text_ids(), tensors.item_size_of, np.int64)

    def size(key: str) -> Amounts:
        elements = part.arg(key, source).integers()
        return np.where((item_size > 0) & (elements >= 0) & (elements < _MAX_ELEMENTS), elements * item_size, -1)

    names, purposes = (part.arg(key, source).text_ids() for key in (GROUP_KEYS[0], "Process Group Description"))
    has_purpose = part.map_texts(purposes, lambda text: text not in ("", "undefined"), bool)
    return Messages.of(
        row=rows,
        sent=size("In msg nelems"),
        received=size("Out msg nelems"),
        group_name=np.where(has_purpose, purposes, names),
        group_size=np.maximum(part.arg("Group size", source).integers(), 0),
    )


def _first_input_bytes(part: Part, rows: Rows) -> Amounts:
    def size(*texts: int) -> int:
        shapes, dtypes = (parse_json(part.pool.text(text) or "null") for text in texts)
        inputs = tensors_among(tensors.parse_inputs(shapes, dtypes, None))
        return inputs[0].bytes if len(inputs) == 1 and inputs[0].elements < _MAX_ELEMENTS else -1

    shapes, dtypes = (part.field(field, rows).text_ids() for field in (Field.INPUT_SHAPES, Field.INPUT_DTYPES))
    return map_rows(size, np.int64, shapes, dtypes)
