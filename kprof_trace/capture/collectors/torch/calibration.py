"""Measures what each engine costs for an operator, an allocation and a Python frame.

The work runs on a thread of ours, where none of the job's modes apply. It uses small CPU tensors, and no autograd,
random numbers or thread pool.
"""

from __future__ import annotations

import contextlib
import ctypes
import operator
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np
import torch

from kprof_trace import _native
from kprof_trace._native import Pool, Slot, Tag
from kprof_trace.capture.collectors import calibration
from kprof_trace.capture.collectors.calibration import SCRATCH, Stopwatch
from kprof_trace.capture.collectors.torch import kineto_library, kineto_session
from kprof_trace.capture.collectors.torch.native.log import Log
from kprof_trace.capture.journal.calls import read_calls
from kprof_trace.capture.process import hidden
from kprof_trace.model.columns import Times
from kprof_trace.model.event_costs import EventCosts, nesting_gap, shortest_frame
from kprof_trace.model.notes import Diagnostics

_HAS_GLOBAL_CALLBACKS = "_ZN2at18hasGlobalCallbacksEv"
_PATIENCE_SECONDS = 1
_TIMES, _CALLS, _LOOPS = 10, 20, 300


def _record_operators(is_on: bool) -> None:
    """Switch every profiler's callbacks, for the calling thread alone."""
    torch.autograd._enable_record_function(is_on)


def _require_no_observer() -> None:
    """Whatever watches all threads would see our work, as the job's execution trace or a flight recorder would."""
    has_callbacks = ctypes.CDLL(torch._C.__file__)[_HAS_GLOBAL_CALLBACKS]
    has_callbacks.restype = ctypes.c_bool
    if has_callbacks() or kineto_session.is_any_profiler_running():
        raise RuntimeError("operators are being observed")


class _Operators:
    """Views and computations on a small tensor. They are called from C, so that they cause no Python frames."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch, self._recorded_rounds, self._is_recorded = stopwatch, 0, False
        _record_operators(False)
        self._tensor = torch.ones(4, 4, dtype=torch.float32, device="cpu")
        self._call(torch.t, torch.neg, times=1)  # an operator's first call is slow

    def added_ns(self) -> float:
        """Run operators with and without recording them, and return what it added in all."""
        return self._stopwatch.added(self._round, self._switch) * self._recorded_rounds

    def allocation_ns(self) -> float:
        """Return the time for making or freeing a tensor, while operators are not recorded."""
        _record_operators(False)
        return self._stopwatch.usual(lambda: self._call(torch.neg, torch.neg)) / (4 * _TIMES)

    def _switch(self, is_on: bool) -> None:
        self._is_recorded = is_on
        _record_operators(is_on)

    def _round(self) -> None:
        self._recorded_rounds += self._is_recorded
        self._call(torch.t, torch.neg)

    def _call(self, *functions: Callable[..., object], times: int = _TIMES) -> None:
        deque(map(operator.call, functions * times, repeat(self._tensor)), 0)


def _of_operators(added_ns: float, start: Times, end: Times) -> EventCosts:
    return EventCosts(operator_ns=added_ns / len(start), nesting_gap_ns=nesting_gap(start, end))


def of_recorder(*, shapes: bool, values: bool) -> EventCosts:
    """Measure the native engine, which must not be running. With `values`, the operator log runs beside it."""
    _require_no_observer()
    found: list[tuple[float, int]] = []

    def work() -> None:
        with contextlib.suppress(Exception):
            found.append((_Operators(Stopwatch()).added_ns(), threading.get_native_id()))

    with calibration.scratch_journal(), contextlib.ExitStack() as logs:
        logs.callback(Log(Slot.HEAP, shapes=shapes, ids=values, into=SCRATCH).stop)
        if values:
            logs.callback(Log(Slot.VALUES).stop)
        hidden.start(work).wait(_PATIENCE_SECONDS)
        calls, _ = read_calls(Pool(), _native.drain_heap(SCRATCH)[0])
    if not found:
        return EventCosts()
    added_ns, thread = found[0]
    own = calls.take(calls.are(Tag.OPERATOR) & (calls.thread == thread))
    return _of_operators(added_ns, own.start, own.end)


class KinetoTrial:
    """A short profile of the CPU alone. It must come after the recording's own, since torch sets Kineto up for what is
    first asked of it, and would then never record a device.
    """

    def __init__(self, *, operators: bool, shapes: bool, memory: bool, stacks: bool) -> None:
        self.key = "kineto", operators, shapes, memory, stacks
        self._with_operators, self._memory, self._stacks = operators, memory, stacks
        self._costs = EventCosts()
        self.profile = torch.autograd.profiler.profile(
            use_kineto=True, record_shapes=shapes, profile_memory=memory, with_stack=stacks
        )

    def measure(self) -> EventCosts:
        _require_no_observer()
        kineto_session.own_thread.run(self._measure)
        return self._costs

    def _measure(self) -> None:
        stopwatch = Stopwatch()
        with contextlib.ExitStack() as undo:
            undo.callback(_record_operators, True)
            operators = _Operators(stopwatch)
            plain_allocation = operators.allocation_ns()
            plain_calls, plain_loop = stopwatch.usual(_make_calls), stopwatch.usual(_interpret)
            undo.callback(kineto_library.take_warnings)
            kineto_library.prepare(self.profile._prepare_trace, Diagnostics())
            self.profile._start_trace()
            undo.callback(self.profile.__exit__, None, None, None)
            added_ns = operators.added_ns() if self._with_operators else 0
            allocation = operators.allocation_ns() if self._memory else 0
            # The lines go nowhere, since no recording with stacks has a ring. No file counts as a library's.
            if self._stacks and _native.start_lines(Slot.RING, re.compile("(?!)").match):
                undo.callback(_native.stop_lines)
            calls, loop = (stopwatch.usual(_make_calls), stopwatch.usual(_interpret)) if self._stacks else (0, 0)

        assert self.profile.kineto_results
        # The plain list of torch 2.11 leaves out Python's frames.
        events = list(_flattened(self.profile.kineto_results.experimental_event_tree()))
        if self._with_operators:
            start, end = _times(event for event in events if event.name.startswith("aten::"))
            self._costs = _of_operators(added_ns, start, end)
        if self._memory:
            self._costs = replace(self._costs, allocation_ns=max(allocation - plain_allocation, 0))
        if self._stacks:
            start, end = _times(event for event in events if event.tag.name in ("PyCall", "PyCCall"))
            shortest, share = shortest_frame(end - start) or 0, max(1 - plain_loop / loop, 0)
            # Some of what tracing adds to a call is the slower interpreter, which the share accounts for.
            added_ns = calls - plain_calls - share * (calls - 2 * _CALLS * shortest)
            frame_ns = max(added_ns, 0) / (3 * _CALLS)
            self._costs = replace(self._costs, frame_ns=frame_ns, shortest_frame_ns=shortest, interpreter_share=share)


def _flattened(events: Iterable[Any]) -> Iterator[Any]:
    for event in events:
        yield event
        yield from _flattened(event.children)


def _times(events: Iterable[Any]) -> tuple[Times, Times]:
    start, end = np.array([(event.start_time_ns, event.end_time_ns) for event in events], np.int64).T
    return start, end


def _make_calls() -> None:
    """Each turn is three frames: those of a Python function, a builtin method and a builtin function."""
    for _ in range(_CALLS):
        _length("")


def _length(text: str) -> int:
    return len(text.strip())


def _interpret() -> None:
    total = 0
    for number in range(_LOOPS):
        if number % 3:
            total += number * number
        else:
            total -= 1
