"""The options that take one of a few words. This module imports next to nothing, so that `kprof --help` is quick."""

from __future__ import annotations

from enum import StrEnum
from typing import TypeVar

from kprof_trace.errors import TraceError

_Choice = TypeVar("_Choice", bound=StrEnum)


class Align(StrEnum):
    AUTO = "auto"
    NONE = "none"


class TableFormat(StrEnum):
    PARQUET = "parquet"
    CSV = "csv"


class Engine(StrEnum):
    """What records torch's operators."""

    AUTO = "auto"
    NATIVE = "native"
    KINETO = "kineto"


class Layout(StrEnum):
    """How the tracks of many ranks are grouped."""

    RANKS = "ranks"
    DEVICES = "devices"


class Metric(StrEnum):
    """What a comparison's gate measures."""

    STEP = "step"
    DEVICE = "device"
    ELAPSED = "elapsed"
    TOKEN = "token"


class By(StrEnum):
    """What work is grouped by."""

    KERNEL = "kernel"
    OPERATOR = "operator"
    SHAPE = "shape"
    MODULE = "module"
    LINE = "line"
    RANGE = "range"
    CATEGORY = "category"

    @property
    def is_tree(self) -> bool:
        return self in (By.MODULE, By.RANGE)


def choose(choices: type[_Choice], given: str, option: str) -> _Choice:
    try:
        return choices(str(given).strip().lower())
    except ValueError:
        raise TraceError(f"{option}: {given!r} is not one of: {', '.join(choices)}") from None
