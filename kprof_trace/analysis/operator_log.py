"""Every operator in order, with its values and the kernels that it launched."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from kprof_trace.knowledge import tensors
from kprof_trace.model import args, operators
from kprof_trace.model.columns import Column
from kprof_trace.model.kinds import OP_INPUTS, OP_NUMBER, OP_OUTPUTS, OP_SCALARS, Kind
from kprof_trace.model.launches import find_launches
from kprof_trace.model.part import Part
from kprof_trace.model.timeline import Timeline
from kprof_trace.text import short_kernel_name

KEYS = ["rank", "op", "name", "start_ns", "duration_ns", "inputs", "outputs", "scalars", "kernels"]


def entries(timeline: Timeline) -> Iterator[dict[str, Any]]:
    for rank in timeline.ranks:
        count = 0
        for part in rank.load():
            for entry in of_part(part, count).values():
                count += 1
                yield {"rank": rank.number or 0} | entry


def of_part(part: Part, first_number: int = 0) -> dict[int, dict[str, Any]]:
    """Return the entries by row. An imported trace has no outputs or identities, so those are None."""
    launches = find_launches(part)
    launches = launches.take((part.kind[launches.work] & np.uint16(Kind.WORK)) != 0)
    rows = _logged(part, launches.call)
    on_cpu = operators.cpu_kernels(part)
    work, calls = np.append(launches.work, on_cpu), np.append(launches.call, on_cpu)
    order = np.argsort(part.events.start[work], kind="stable")
    launched = defaultdict(list)
    for owner, row in zip(operators.holding(part, rows, calls[order]).tolist(), work[order].tolist(), strict=True):
        if owner >= 0:
            launched[owner].append(_kernel(part, row))
    return {
        row: _entry(part, row, number) | {"kernels": launched[row]}
        for number, row in enumerate(rows.tolist(), first_number)
    }


def _logged(part: Part, calls: Column) -> Column:
    rows = part.rows(Kind.OPERATOR)
    numbered = part.arg(OP_NUMBER, rows).present
    if numbered.any():
        rows = rows[numbered]
    else:
        working = operators.working_operators(part)
        launchers = operators.holding(part, rows, calls[operators.holding(part, working, calls) < 0])
        views = part.named(rows, lambda name: operators.base_name(name) in operators.VIEWS)
        # A reshape that had to copy is no view: its copy is logged instead.
        views = np.setdiff1d(
            operators.outermost(part, views), operators.holding(part, operators.outermost(part, views), working)
        )
        main = np.union1d(working, launchers[launchers >= 0])
        rows = np.union1d(main, views[operators.holding(part, main, views) < 0])
    return rows[np.argsort(part.events.start[rows], kind="stable")]


def _duration(part: Part, row: int) -> int:
    return int(part.events.end[row] - part.events.start[row])


def _kernel(part: Part, row: int) -> dict[str, Any]:
    values = args.unpack(part.pool, part.events.args[row])
    shape = {key: values.get(key) for key in ("grid", "block")}
    return {"name": short_kernel_name(part.name(row)), **shape, "duration_ns": _duration(part, row)}


def _entry(part: Part, row: int, number: int) -> dict[str, Any]:
    values = args.unpack(part.pool, part.events.args[row])
    entry = {
        "op": number,
        "name": part.name(row),
        "start_ns": int(part.events.start[row]),
        "duration_ns": _duration(part, row),
    }
    inputs, outputs, scalars = (values.get(key) for key in (OP_INPUTS, OP_OUTPUTS, OP_SCALARS))
    if _are_tensors(inputs) and _are_tensors(outputs) and isinstance(scalars, dict):
        return entry | {"op": values.get(OP_NUMBER, number), "inputs": inputs, "outputs": outputs, "scalars": scalars}
    found = tensors.parse_inputs(*(values.get(key) for key in tensors.INPUT_KEYS[:3]))
    concrete = values.get(tensors.INPUT_KEYS[3])
    return entry | {
        "inputs": [{"shape": list(t.shape), "dtype": t.dtype} for t in found if t] if found else None,
        "outputs": None,
        "scalars": {str(i): value for i, value in enumerate(concrete) if value} if isinstance(concrete, list) else None,
    }


def _are_tensors(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, dict)
        and "shape" in item
        and all(isinstance(item.get(key), int) for key in ("tensor", "storage"))
        for item in value
    )


def spell_tensor(tensor: dict[str, Any]) -> str:
    return f"{tensor.get('dtype', '')}{tensor['shape']}".replace(" ", "")
