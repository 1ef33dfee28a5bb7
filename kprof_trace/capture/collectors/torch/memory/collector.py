"""With `memory=True`, writes allocations to the journal, and from time to time which tensors hold them."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import sys
from collections.abc import Callable

import torch

from kprof_trace import _native
from kprof_trace._native import Tag
from kprof_trace.capture.collectors.base import Collector, Data
from kprof_trace.capture.collectors.torch import accelerators
from kprof_trace.capture.collectors.torch.memory import capacity
from kprof_trace.capture.collectors.torch.memory.census import Census, Held, plain_tensors
from kprof_trace.capture.collectors.torch.native import build
from kprof_trace.capture.context import Context, Stop
from kprof_trace.capture.journal.base import Journal
from kprof_trace.capture.options import RecordOptions
from kprof_trace.capture.process.uncompiled import uncompiled
from kprof_trace.errors import RecordingError
from kprof_trace.knowledge import frames
from kprof_trace.model.reasons import Reason
from kprof_trace.model.tables import Step
from kprof_trace.util.choices import Engine

_RAREST_COUNT = 256  # in steps
_MANY_FROZEN = 10_000  # Python freezes a few hundred objects by itself


class AllocationCollector(Collector):
    provides, writes_to_journal, if_unavailable = (Data.ALLOCATIONS,), True, Reason.NO_MEMORY_RECORDER
    _census: Census | None = None

    @classmethod
    def unavailable(cls, options: RecordOptions) -> str | None:
        if accelerators.may_have_other_than_cuda():
            obstacle: str | None = "it knows only the allocators of the CPU and of CUDA"
        else:
            obstacle = build.obstacle(build.ALLOCATIONS)
        if obstacle and options.engine == Engine.NATIVE:
            raise RecordingError(f"engine='native' cannot record memory, because {obstacle}")
        return obstacle

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._library = build.library(build.ALLOCATIONS)
        self._library.kprof_note_tensors.restype = ctypes.c_int64
        self._capacities: dict[int, dict[str, int]] = {}
        self._steps = self._in_tensors = 0

    def start(self, journal: Journal) -> None:
        self._journal, self._census = journal, Census(self._note)
        reader = _native.line_reader(frames.library_folders()) if sys.platform == "linux" else None
        if not self._library.kprof_start(ctypes.c_void_p(_native.store_address(journal.slot)), ctypes.c_void_p(reader)):
            self._note_missing("the CPU's allocations, since the job has an allocator of its own")
        if gc.get_freeze_count() > _MANY_FROZEN:
            self.context.diagnostics.add(Reason.TENSORS_FROZEN)
        accelerators.listeners.append(self._on_device_start)
        accelerators.watch_for_start()
        if torch.cuda.is_initialized():
            self._on_device_start("cuda")
        self._note(self._census.search_heap, are_earlier=True)
        self._count(are_earlier=True)

    def resume(self) -> None:
        self._count()

    def on_step(self, step: Step) -> None:
        """A count takes about 2 µs for each tensor, so it is made ever more rarely while the job makes no new model."""
        self._steps = 1 if self._census and self._census.take_news() else self._steps + 1
        if self._steps.bit_count() == 1 or not self._steps % _RAREST_COUNT:
            began = _native.raw_clock_ns()
            self._count()
            self._journal.write(Tag.PAUSE, began, _native.raw_clock_ns())
        else:
            self._settle()

    def can_be_cut(self, *, between_steps: bool) -> bool:
        return between_steps

    def stop(self, why: Stop) -> None:
        if not why.is_stuck:  # the stuck thread may hold an allocator's lock
            self._count(asks_devices=why.may_wait)
        super().stop(why)

    def close(self) -> None:
        if census := self._census:
            self._census = None
            self._library.kprof_stop()
            census.close()
            with contextlib.suppress(ValueError):
                accelerators.listeners.remove(self._on_device_start)

    def _count(self, *, are_earlier: bool = False, asks_devices: bool = True) -> None:
        if self._census is None:
            return
        self._note(self._census.count, are_earlier=are_earlier, are_all=True)
        if asks_devices:
            with contextlib.suppress(RuntimeError, OSError):  # as after a device fault
                for device, size, usable in (*capacity.of_host(self._in_tensors), *capacity.of_gpus()):
                    self._capacities[device] = {"capacity": size, "usable": usable}
        self._settle()

    def _settle(self) -> None:
        self._library.kprof_settle()
        now = _native.raw_clock_ns()
        for device, values in self._capacities.items():
            self._journal.write(Tag.CAPACITY, now, now, values=values, stream=device)

    def _note(self, find: Callable[[], Held], *, are_earlier: bool = False, are_all: bool = False) -> None:
        guard = self.context.relying_on_torch("telling what tensors are for")
        with guard, uncompiled(), torch._C.DisableTorchFunction():
            found = list(plain_tensors(find()))
            tensors = (ctypes.c_void_p * len(found))(*[tensor._cdata for tensor, _ in found])
            uses, count = bytes(use for _, use in found), ctypes.c_size_t(len(found))
            self._in_tensors = self._library.kprof_note_tensors(tensors, uses, count, are_earlier, are_all)

    def _on_device_start(self, device: str) -> None:
        if device == "cuda" and not self._library.kprof_watch_cuda():
            self._note_missing("the GPU's allocations, which need its own caching allocator")

    def _note_missing(self, what: str) -> None:
        self.context.diagnostics.add(Reason.TORCH_FEATURE_MISSING, detail=what)
