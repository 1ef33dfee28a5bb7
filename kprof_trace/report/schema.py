"""JSON Schemas of what `--json` prints, made from the typed rows."""

from __future__ import annotations

import dataclasses
import enum
import pkgutil
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any

Schema = dict[str, Any]

# The type of each command's result. They are named, so that listing them imports nothing.
RESULTS = {
    "summary": "analysis.summary.summary:Summary",
    "explain": "report.explain_page:Explanation",
    "compare": "analysis.compare.comparison:Comparison",
    "tune": "analysis.trials.rows:Tuning",
    "bench": "analysis.trials.rows:Benchmark",
    "kernel": "analysis.inspect.one_kernel:KernelViews",
    "merge": "report.alignment:Merged",
    "doctor": "doctor.examination:Examination",
}
_SIMPLE = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def of_command(command: str) -> Schema:
    result, rows = pkgutil.resolve_name(f"kprof_trace.{RESULTS[command]}"), dict[str, Schema]()
    schema = _of_fields(result, rows)
    # A report leaves out the results that were not asked for.
    kept, hints = getattr(result, "KEPT_IF_NONE", ()), typing.get_type_hints(result)
    schema["required"] = [
        name for name in schema["required"] if name in kept or type(None) not in typing.get_args(hints[name])
    ]
    if command == "explain":  # of several runs, it also has each by itself
        text = {"type": "string"}
        left_out = {"type": "object", "properties": {"title": text, "reason": text}, "required": ["title", "reason"]}
        schema["properties"] |= {
            "title": text,
            "runs": {"type": "array", "items": {"$ref": "#"}},
            "runs_left_out": {"type": "array", "items": left_out},
        }
    heading = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": f"kprof {command} --json"}
    return {**heading, **schema, "$defs": rows}


def _of_fields(row: type, rows: dict[str, Schema]) -> Schema:
    hints = typing.get_type_hints(row)
    properties = {field.name: _of_type(hints[field.name], rows) for field in dataclasses.fields(row)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def _of_type(hint: Any, rows: dict[str, Schema]) -> Schema:
    """Describe a type. The rows that it refers to are added to `rows`."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint in _SIMPLE:
        return {"type": _SIMPLE[hint]}
    if origin in (types.UnionType, typing.Union):
        if all(option in _SIMPLE for option in arguments):
            return {"type": [_SIMPLE[option] for option in arguments]}
        return {"anyOf": [_of_type(option, rows) for option in arguments]}
    if origin in (list, Sequence):
        return {"type": "array", "items": _of_type(arguments[0], rows)}
    if origin in (dict, Mapping):
        return {"type": "object", "additionalProperties": _of_type(arguments[1], rows)}
    if origin is typing.Literal:
        return {"enum": list(arguments)}
    if hint is Any:
        return {}
    if issubclass(hint, enum.Enum):
        return {"enum": [member.value for member in hint]}
    if hint.__name__ not in rows:
        rows[hint.__name__] = {}  # first, since a row may hold others of its type
        rows[hint.__name__] = _of_fields(hint, rows)
    return {"$ref": f"#/$defs/{hint.__name__}"}
