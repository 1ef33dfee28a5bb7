"""The options of `record()`, checked."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from kprof_trace.errors import TraceError
from kprof_trace.model.spans import Numbers, NumberSet

# Each source, and the module whose import starts it. Any library can load CUDA, so that source
# always starts, and looks for the driver when it has something to ask.
RUNTIMES = {"torch": "torch", "tinygrad": "tinygrad", "cuda": "sys"}


@dataclass(frozen=True)
class Options:
    shapes: bool = True
    stacks: bool = False
    memory: bool = False
    ops: bool = False
    threads: bool = False
    sources: tuple[str, ...] = tuple(RUNTIMES)
    steps: range | None = None
    flush_every: int | None = None
    all_ranks: bool = False


def checked_sources(sources: Iterable[str] | str | None) -> tuple[str, ...]:
    names = list(RUNTIMES) if sources is None else [sources] if isinstance(sources, str) else list(sources)
    if unknown := [name for name in names if name not in RUNTIMES]:
        raise TraceError(f"sources: there is no source {unknown[0]!r}; the sources are: {', '.join(RUNTIMES)}")
    return tuple(name for name in RUNTIMES if name in names)


def checked_window(steps: Numbers | None) -> range | None:
    if steps is None:
        return None
    ranges = sorted(NumberSet.of(steps, "steps").ranges, key=lambda numbers: numbers.start)
    window = range(ranges[0].start, ranges[-1].stop) if ranges else range(0)
    if not window or window.start < 0 or sum(map(len, ranges)) != len(window):
        raise TraceError(f"steps: {steps!r} is not one run of steps, such as 3:7")
    return window


def checked_flush(every: int | None) -> int | None:
    if every is not None and (not isinstance(every, int) or every < 1):
        raise TraceError(f"flush_every: {every!r} is not a positive number of steps")
    return every
