"""What a recording's sources are asked to record."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from kprof_trace.choices import Engine
from kprof_trace.errors import TraceError

# Each source, and the module whose import starts it. Any library can load CUDA, so that source
# always starts, and looks for the driver when it has something to ask.
RUNTIMES = {"torch": "torch", "tinygrad": "tinygrad", "cuda": "sys"}


@dataclass(frozen=True, kw_only=True)
class RecordOptions:
    shapes: bool
    stacks: bool
    memory: bool
    ops: bool
    threads: bool
    sources: tuple[str, ...]
    modules: bool = False
    engine: str = Engine.AUTO

    def __post_init__(self) -> None:
        if self.engine == Engine.NATIVE and (self.stacks or self.memory):
            raise TraceError("stacks and memory need Kineto, and cannot be combined with the native engine")


def checked_sources(sources: Iterable[str] | str | None) -> tuple[str, ...]:
    if sources is None:
        return tuple(RUNTIMES)
    names = [sources] if isinstance(sources, str) else list(sources)
    if unknown := [name for name in names if name not in RUNTIMES]:
        raise TraceError(f"sources: there is no source {unknown[0]!r}; the sources are: {', '.join(RUNTIMES)}")
    return tuple(name for name in RUNTIMES if name in names)
