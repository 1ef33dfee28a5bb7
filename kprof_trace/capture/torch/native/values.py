"""`ops=True`: keeps each dispatched operator's inputs and outputs, beside either engine.

A dispatch mode could do the same, but torch takes other code paths under one, so results can change.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from kprof_trace.capture.journal.records import Phase, Records, Texts
from kprof_trace.capture.session.source import Context
from kprof_trace.capture.torch.native.log import Channel, Log
from kprof_trace.knowledge import operators
from kprof_trace.knowledge.tensors import dtype_name
from kprof_trace.model.args import JSON, Arg, parse_json, to_json
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Kind
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason

_Tensor = dict[str, Any]
_IDENTITIES = ("tensor", "storage")
_TAKES_FOREIGN_TENSOR = "aten::lift_fresh"  # such as one from NumPy, which no operator made


class _Signature(NamedTuple):
    names: list[str]
    written: list[int]


class _Call(NamedTuple):
    overload: str
    inputs: list[Any]
    outputs: list[Any]
    first_number: int  # of what was made during it


class OperatorValues:
    def __init__(self, context: Context, library: ctypes.PyDLL) -> None:
        self._context, self._log = context, Log(library, Channel.VALUES)
        self._numbers: dict[tuple[str, int], int] = {}  # of what is at each address now
        self._numbered = self._count = 0  # tensors and storages; operators

    def close(self) -> None:
        self._log.stop()

    def take(self) -> Callable[[Part], Part]:
        """Return a function that adds the values so far to their operators."""
        texts: Texts = {}
        records, lost = self._log.drain(texts)
        self._context.ledger.add(Reason.OPERATORS_LOST, lost)
        return lambda part: self._describe(part, self._calls(records, list(texts)))

    def _describe(self, part: Part, calls: dict[int, _Call]) -> Part:
        """Number the operators that a dispatch mode would see, and the compiled kernels, and add their values."""
        rows = part.rows(Kind.OPERATOR)
        by_row: dict[int, tuple[_Signature, _Call]] = {}
        stated = part.map_texts(part.arg("written inputs", rows).text_ids(), str)
        for row, id, written in zip(
            rows.tolist(), part.arg("Record function id", rows).integers().tolist(), stated, strict=True
        ):
            if call := calls.get(id):
                if operators.COMPILED_KERNEL.match(name := part.name(row)):
                    by_row[row] = _Signature([], [int(index) for index in written.split(",") if index]), call
                elif signature := _signature(name, call.overload, _device_type(call)):
                    by_row[row] = signature, call
        logged = part.in_time_order(part.outermost(np.array(list(by_row), int)))
        texts = [[part.pool.intern(to_json(value)) for value in _values(*by_row[row])] for row in logged.tolist()]
        fields = (Field.OP_INPUTS, Field.OP_OUTPUTS, Field.OP_SCALARS)
        columns = {
            field.value: Arg.of(np.array([own[place] for own in texts], np.int64), True, JSON)
            for place, field in enumerate(fields)
        }
        self._count += len(logged)
        return part.with_args(
            logged, {Field.OP_NUMBER: Arg.of(np.arange(self._count - len(logged), self._count)), **columns}
        )

    def _calls(self, records: Records, texts: list[bytes]) -> dict[int, _Call]:
        """Return the calls by their ids, with numbers for their tensors in place of addresses."""
        records, calls = records.take(np.argsort(records.time, kind="stable")), dict[int, _Call]()
        for id, text, phase in zip(
            records.sequence.tolist(), records.text.tolist(), records.phase.tolist(), strict=True
        ):
            name, overload, values = parse_json(texts[text].decode(errors="replace"))
            if phase == Phase.BEGIN:
                self._number(values, set() if name == _TAKES_FOREIGN_TENSOR else None, self._numbered)
                calls[id] = _Call(overload, values, [], self._numbered)
            elif call := calls.get(id):
                given = {tensor[key] for tensor in _tensors(call.inputs) for key in _IDENTITIES}
                self._number(values, given, call.first_number)
                call.outputs.extend(values)
        return calls

    def _number(self, values: list[Any], given: set[int] | None, first_own: int) -> None:
        """Addresses are used again.

        So a result is new, unless its operator was `given` it, or made it in a nested call.
        """
        for tensor in _tensors(values):
            tensor["dtype"] = dtype_name(tensor["dtype"])
            for key in _IDENTITIES:
                number = self._numbers.get((key, tensor[key]))
                if number is None or (given is not None and number not in given and number < first_own):
                    number = self._numbers[key, tensor[key]] = self._numbered
                    self._numbered += 1
                tensor[key] = number


def _tensors(value: Any) -> Iterator[_Tensor]:
    if isinstance(value, dict):
        yield value
    for item in value if isinstance(value, list) else ():
        yield from _tensors(item)


def _device_type(call: _Call) -> str:
    devices = (tensor["device"].partition(":")[0] for tensor in _tensors([call.inputs, call.outputs]))
    return str(next((device for device in devices if device != "cpu"), "cpu"))


@functools.lru_cache(4096)
def _signature(name: str, overload: str, device_type: str) -> _Signature | None:
    """None for what is no operator, or on this device is only a way of calling others."""
    if name.startswith("profiler::"):
        return None
    try:
        arguments, whole = torch._C._get_schema(name, overload).arguments, f"{name}.{overload}".rstrip(".")
        keys = ("CompositeImplicitAutograd", torch._C._dispatch_key_for_device(device_type))
        composite, own = (torch._C._dispatch_has_kernel_for_dispatch_key(whole, key) for key in keys)
    except RuntimeError:
        return None
    written = [
        index for index, argument in enumerate(arguments) if argument.alias_info and argument.alias_info.is_write
    ]
    return None if composite and not own else _Signature([argument.name for argument in arguments], written)


def _values(signature: _Signature, call: _Call) -> tuple[list[Any], list[Any], dict[str, Any]]:
    """Return the input tensors, the output tensors and the other arguments. What it writes to is an output."""
    read, made, scalars = [], list(_tensors(call.outputs)), {}
    for index, value in enumerate(call.inputs):
        tensors = list(_tensors(value))
        if index in signature.written:
            own = {tensor["tensor"] for tensor in tensors}
            made = [tensor for tensor in made if tensor["tensor"] not in own] + [t | {"written": True} for t in tensors]
        # A generated kernel's output holds nothing yet.
        if signature.names or index not in signature.written:
            read += tensors
        if not tensors and value not in ([], None):
            scalars[signature.names[index] if index < len(signature.names) else str(index)] = value
    return read, made, scalars
