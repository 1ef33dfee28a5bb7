"""Helps the sandbox with libraries that make system calls past the C library, where the kernel would refuse them."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from kprof_trace.capture.process.imports import ImportWatcher
from kprof_trace.capture.process.patches import Patches

_SAFETENSORS = "safetensors._safetensors_rust"  # it renames its temporary file that way


def redirect() -> None:
    ImportWatcher().when_imported(
        _SAFETENSORS, lambda: Patches().wrap(sys.modules[_SAFETENSORS], "serialize_file", _serialize)
    )


def _serialize(original: Callable[..., None], tensors: Any, filename: Any, *arguments: Any, **keywords: Any) -> None:
    """The library may have mapped the file that it replaces, so that one must not be truncated."""
    with open(f"{os.fspath(filename)}.new", "wb") as file:
        in_sandbox = os.readlink(f"/proc/self/fd/{file.fileno()}")
    original(tensors, in_sandbox, *arguments, **keywords)
    os.replace(file.name, filename)
