"""The options of `record()` and `kprof run`. Each is declared here once, with its help and its checks.

`record()` takes its signature from these classes, and `kprof run` its flags. So that its help is quick to show, this
module does not load NumPy.
"""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from kprof_trace.capture.window import Keep, Window
from kprof_trace.errors import TraceError
from kprof_trace.model.number_sets import Numbers, NumberSet
from kprof_trace.util.choices import Engine, choose
from kprof_trace.util.text import nanoseconds

SOURCES = ("torch", "tinygrad", "cuda")
_STEPS_BESIDE_SLOW, _MOST_STEPS_KEPT = 10, 10**6
_HEAVY_SWITCHES = ("live", "kernel_code", "stacks", "modules", "ops")  # too costly for a flight recorder


class Flag(NamedTuple):
    """How the command line shows and parses an option. One with no `metavar` is a switch."""

    help: str
    metavar: str | None
    type: type


def _option(default: object, help: str, metavar: str | None = None, type: type = str) -> Any:
    return field(default=default, metadata={"flag": Flag(help, metavar, type)})


@dataclass(kw_only=True)
class RecordOptions:
    """Making one checks it, and raises TraceError if an option is wrong."""

    steps: Numbers | None = _option(None, "Record only these steps; B is excluded.", "A:B")
    flush_every: int | None = _option(None, "Append to the file every N steps.", "N", int)
    keep_last: int | str | None = _option(None, "Keep only the last N steps, or as in 30s.", "N|TIME")
    save_slow: float | None = _option(None, "Save steps this much over the median.", "FACTOR", float)
    all_ranks: bool = _option(False, "Measure the ranks' clocks, and merge on rank 0.")
    engine: str = _option("auto", "What records torch's operators and the GPU's work.", "ENGINE", Engine)
    shapes: bool | None = _option(None, "Record operators' input shapes: on, unless --keep-last.")
    stacks: bool = _option(False, "Record Python frames and lines.")
    modules: bool = _option(False, "Record each module's calls, by its path.")
    memory: bool = _option(False, "Record allocations, and what they are for.")
    ops: bool = _option(False, "Log every operator's inputs and outputs.")
    mirror: str | None = _option(None, "Run each operator again there, and compare.", "tinygrad")
    live: bool = _option(False, "Print each operator as it runs.")
    only: int | None = _option(None, "Record and mirror only the operator of this number.", "N", int)
    isolate: str | None = _option(None, "Time these compiled kernels alone, at the end.", "REGEX")
    kernel_code: bool = _option(False, "Keep compiled kernels' source and IR.")
    threads: bool = _option(False, "Record operators on all threads.")
    sampling: bool = _option(True, "Sample Python stacks and the machine's state.")
    sources: Iterable[str] | str | None = _option(None, f"Only these: {','.join(SOURCES)}.", "LIST", list)

    # These follow from the options above.
    runtimes: tuple[str, ...] = field(init=False)
    window: Window = field(init=False)

    def __post_init__(self) -> None:
        self.sources = self.runtimes = _checked_sources(self.sources)
        self.engine = choose(Engine, self.engine, "engine")
        self.window = Window(flush_every=self.flush_every, keep=_checked_keep(self.keep_last, self.save_slow))
        self._check_window()
        self._check_inspection()
        if self.engine == Engine.NATIVE and self.stacks:
            raise TraceError("stacks needs Kineto, and cannot be combined with the native engine")
        if self.shapes is None:
            self.shapes = not self.window.keep
        self.modules = self.modules or (self.memory and not self.window.keep)  # they own the activations
        self.ops = self.ops or self.watches_operators  # they know an operator by its number in the log

    @property
    def asks_for_kineto(self) -> bool:
        return self.engine == Engine.KINETO or self.stacks

    @property
    def watches_operators(self) -> bool:
        return self.mirror is not None or self.live or self.only is not None

    @property
    def looks_into_kernels(self) -> bool:
        return self.kernel_code or self.isolate is not None

    def _check_window(self) -> None:
        if self.window.keep:
            if self.steps is not None or self.flush_every is not None:
                raise TraceError("keep_last and save_slow cannot be combined with steps or flush_every")
            heavy = [name for name in ("mirror", "only", "isolate") if getattr(self, name) is not None]
            heavy += [name for name in _HEAVY_SWITCHES if getattr(self, name)]
            if heavy or self.engine == Engine.KINETO:
                raise TraceError(f"keep_last and save_slow cannot be combined with {heavy[0] if heavy else 'Kineto'}")
        if self.flush_every is not None and (not isinstance(self.flush_every, int) or self.flush_every < 1):
            raise TraceError(f"flush_every: {self.flush_every!r} is not a positive number of steps")
        if self.steps is not None:
            self.steps = steps = _checked_steps(self.steps)
            self.window = replace(self.window, first_step=steps.start, end_step=steps.stop)

    def _check_inspection(self) -> None:
        if self.mirror is not None and str(self.mirror).lower() != "tinygrad":
            raise TraceError(f"mirror: there is no runtime {self.mirror!r}; the only one is tinygrad")
        if self.only is not None and (type(self.only) is not int or self.only < 0):
            raise TraceError(f"only: {self.only!r} is not the number of an operator")
        if self.memory and (self.mirror is not None or self.isolate is not None):
            raise TraceError("memory cannot be combined with mirror or isolate, whose copies would count as the job's")
        if "torch" not in self.runtimes and (self.mirror is not None or self.only is not None):
            raise TraceError("mirror and only are about torch's operators, so sources must include torch")
        try:
            re.compile("" if self.isolate is None else self.isolate)
        except (re.error, TypeError) as error:
            raise TraceError(f"isolate: {self.isolate!r} is no regular expression: {error}") from None


@dataclass(kw_only=True)
class RunOptions(RecordOptions):
    """Adds the options that only `kprof run` has. A timed window counts from the moment that this is made."""

    step_on: str | None = _option(None, "End a step after this function or range.", "NAME")
    delay: str | None = _option(None, "Start this long after the launch.", "SECONDS")
    duration: str | None = _option(None, "Save after this long; the job goes on.", "SECONDS")
    children: bool = _option(False, "Record worker processes too, and merge them.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.window.keep and self.children:
            raise TraceError("--keep-last cannot be combined with --children: put kprof run inside the launcher")
        if self.all_ranks and self.children:
            raise TraceError("--children merges the processes of one host, and cannot be combined with --all-ranks")
        if self.delay is None and self.duration is None:
            return
        if self.steps or self.window.keep:
            other = "--steps" if self.steps else "--keep-last"
            raise TraceError(f"choose the window either by {other} or by --delay and --duration")
        opens_at = time.monotonic() + _seconds(self.delay or "0", "--delay")
        closes_at = opens_at + _seconds(self.duration, "--duration") if self.duration else None
        self.window = replace(self.window, opens_at=opens_at, closes_at=closes_at)


def _checked_sources(sources: Iterable[str] | str | None) -> tuple[str, ...]:
    if sources is None:
        return SOURCES
    names = [sources] if isinstance(sources, str) else list(sources)
    if unknown := [name for name in names if name not in SOURCES]:
        raise TraceError(f"sources: there is no source {unknown[0]!r}; the sources are: {', '.join(SOURCES)}")
    return tuple(name for name in SOURCES if name in names)


def _checked_keep(keep_last: int | str | None, save_slow: float | None) -> Keep | None:
    if keep_last is None and save_slow is None:
        return None
    if save_slow is not None and not (isinstance(save_slow, int | float) and 1 < save_slow < math.inf):
        raise TraceError(f"save_slow: {save_slow!r} is not a factor above 1, such as 3")
    text = str(_STEPS_BESIDE_SLOW if keep_last is None else keep_last).strip()
    try:
        keep = Keep(steps=int(text)) if text.isdecimal() else Keep(ns=nanoseconds(text, "keep_last"))
    except (TraceError, ValueError):
        keep = Keep()
    if not (0 < keep.steps <= _MOST_STEPS_KEPT or 0 < keep.ns < 2**60):
        raise TraceError(f"keep_last: {keep_last!r} is not a number of steps up to a million, or a time such as '30s'")
    return keep


def _checked_steps(steps: Numbers) -> range:
    ranges = sorted(NumberSet.of(steps, "steps").ranges, key=lambda numbers: numbers.start)
    whole = range(ranges[0].start, ranges[-1].stop) if ranges else range(0)
    if not whole or whole.start < 0 or sum(map(len, ranges)) != len(whole):
        raise TraceError(f"steps: {steps!r} is not one run of steps, such as 3:7")
    return whole


def _seconds(text: str, option: str) -> float:
    seconds = nanoseconds(text, option, "s") / 1e9
    if not 0 <= seconds < 10**9:
        raise TraceError(f"{option}: {text} is out of range")
    return seconds
