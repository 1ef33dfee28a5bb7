"""`ops=True`: keeps each dispatched operator's inputs and outputs, through torch's execution trace observer.

A dispatch mode could do the same, but torch takes other code paths under one, so results can
change, and Kineto would record every operator twice. The observer only listens.
"""

from __future__ import annotations

import functools
import json
import os
import re
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from kprof_trace.capture.session.source import Context
from kprof_trace.knowledge import operators
from kprof_trace.knowledge.tensors import dtype_name
from kprof_trace.model.args import JSON, Arg, to_json
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Kind
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason

_RECORD_ID = re.compile(r'"rf_id", "type": "uint64", "value": (\d+)')
_SCHEMA = re.compile(r'"op_schema", "type": "string", "value": "(.*?)"\},')
_VALUES = re.compile(r'^\s*"(?:in|out)puts": (\{.*\}),$')


class _Signature(NamedTuple):
    names: list[str]
    written: list[int]


class OperatorObserver:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._api: Any = torch._C._profiler
        self._path: str | None = None
        self._finished: list[str] = []
        self._count = 0

    def start(self) -> None:
        add = self._api._add_execution_trace_observer
        descriptor, self._path = tempfile.mkstemp(prefix="kprof-ops-", suffix=".json")
        os.close(descriptor)
        add(self._path)
        self._api._enable_execution_trace_observer()

    def stop(self) -> None:
        if self._path is not None:
            self._finished.append(self._path)
            self._path = None
            self._api._disable_execution_trace_observer()
            self._api._remove_execution_trace_observer()

    def abandon(self) -> None:
        """In a forked child: write nothing more to the parent's file."""
        if self._path is not None:
            self._path = None
            self._api._disable_execution_trace_observer()

    def close(self) -> None:
        self.stop()
        while self._finished:
            os.unlink(self._finished.pop())

    def describe(self, part: Part) -> Part:
        """Number the operators that a dispatch mode would see, and the compiled kernels, and add their values."""
        nodes = dict(node for path in self._finished for node in _nodes(path))
        self.close()
        rows = part.rows(Kind.OPERATOR)
        ids = part.arg("Record function id", rows).integers().tolist()
        compiled = set(part.named(rows, operators.COMPILED_KERNEL.match).tolist())
        by_row = {
            row: nodes[id]
            for row, id in zip(rows.tolist(), ids, strict=True)
            if id in nodes and (row in compiled or _signature(nodes[id][0]))
        }
        logged = part.in_time_order(part.outermost(np.array(list(by_row), int)))
        if len(rows) and not nodes:
            self._context.ledger.add(
                Reason.TORCH_FEATURE_MISSING, detail="the execution trace observer, or it is in use"
            )
        stated = part.map_texts(part.arg("written inputs", logged).text_ids(), str)
        texts = np.zeros((len(logged), 3), np.int64)
        for index, row in enumerate(logged.tolist()):
            schema, *values = by_row[row]
            signature = _signature(schema) or _Signature([], [int(i) for i in stated[index].split(",") if i])
            texts[index] = [part.pool.intern(to_json(value)) for value in _values(signature, *values)]
        columns: dict[str, Arg] = {
            key: Arg.of(texts[:, index].copy(), True, JSON)
            for index, key in enumerate((Field.OP_INPUTS, Field.OP_OUTPUTS, Field.OP_SCALARS))
        }
        self._count += len(logged)
        return part.with_args(
            logged, {Field.OP_NUMBER: Arg.of(np.arange(self._count - len(logged), self._count)), **columns}
        )


def _nodes(path: str) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Yield each node's id with its schema, inputs and outputs. By lines, since a user's name may break the JSON."""
    values: list[str] = []
    with open(path, encoding="utf-8", errors="replace") as file:
        for line in file:
            if found := _VALUES.match(line):
                values.append(found[1])
            elif (record := _RECORD_ID.search(line)) and (schema := _SCHEMA.search(line)) and len(values) >= 2:
                yield int(record[1]), (schema[1].replace('\\"', '"'), *values[-2:])
                values = []


@functools.lru_cache(4096)
def _signature(schema: str) -> _Signature | None:
    """None for what is no operator, or is only a way of calling others."""
    if not schema or schema.startswith("profiler::"):
        return None
    name = schema.partition("(")[0]
    try:
        composite, own = (
            torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in ("CompositeImplicitAutograd", "CPU")
        )
        arguments = torch._C.parse_schema(schema).arguments
    except RuntimeError:
        return _Signature([], [])
    written = [
        index for index, argument in enumerate(arguments) if argument.alias_info and argument.alias_info.is_write
    ]
    return None if composite and not own else _Signature([argument.name for argument in arguments], written)


def _values(signature: _Signature, inputs: str, outputs: str) -> tuple[list[Any], list[Any], dict[str, Any]]:
    """Return the input tensors, the output tensors and the other arguments. What it writes to is an output."""
    read, made, scalars = [], [tensor for _, tensors in _entries(outputs) for tensor in tensors], {}
    for index, (value, tensors) in enumerate(_entries(inputs)):
        if index in signature.written:
            made = [tensor for tensor in made if tensor not in tensors] + [t | {"written": True} for t in tensors]
        # A generated kernel's output holds nothing yet.
        if signature.names or index not in signature.written:
            read += tensors
        if not tensors and value not in ("<None>", [], None):
            scalars[signature.names[index] if index < len(signature.names) else str(index)] = value
    return read, made, scalars


def _entries(text: str) -> list[tuple[Any, list[dict[str, Any]]]]:
    try:
        parsed = json.loads(text, strict=False)
    except ValueError:
        return []
    entries = []
    for value, shape, kind in zip(parsed["values"], parsed["shapes"], parsed["types"], strict=False):
        dtypes = re.findall(r"Tensor\((.*?)\)(?=[,\]]|$)", kind)
        listed = zip(value, shape, strict=False) if kind.startswith("GenericList") else [(value, shape)]
        found = [(ids, size) for ids, size in listed if isinstance(ids, list) and len(ids) == 6] if dtypes else []
        tensors = [
            {"tensor": ids[0], "storage": ids[1], "shape": size, "dtype": dtype_name(dtype), "device": ids[5]}
            for (ids, size), dtype in zip(found, dtypes, strict=False)
            if "uninitialized" not in dtype
        ]
        entries.append((None if dtypes else value, tensors))
    return entries
