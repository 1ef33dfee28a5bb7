"""Runs the job only as far as it is told to, and times that."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import time
from multiprocessing.connection import Client, Connection
from typing import TYPE_CHECKING, Any

from kprof_trace.capture import active
from kprof_trace.capture.process.imports import ImportWatcher
from kprof_trace.capture.process.uncompiled import uncompiled
from kprof_trace.tuning import machine
from kprof_trace.tuning.agent import results
from kprof_trace.tuning.agent.fixing import Fixing
from kprof_trace.tuning.agent.loaders import Loaders
from kprof_trace.tuning.agent.models import Model
from kprof_trace.tuning.agent.steps import Steps
from kprof_trace.tuning.protocol import Ending, Facts, Memory, Order, Plan, Progress, StepEnd

if TYPE_CHECKING:
    from kprof_trace.capture.recording import Recording

_STEPS_TO_FIND_MODELS = 2  # a text encoder may be called before the model that does the work


class Turns:
    def __init__(self, plan: Plan, address: str) -> None:
        self._plan, self._address = plan, address
        self._connection: Connection | None = None
        self._recording: Recording | None = None
        self._count, self._until, self._began = 0, 1, time.perf_counter_ns()
        results.seed(0)
        self._steps, self._results, self._loaders = Steps(plan.step_on, self._end_step), results.Results(), Loaders()
        self._fixing = Fixing(plan.fixes, self._on_begin, self._on_return)
        for part in (self._steps, self._results, self._loaders):
            ImportWatcher().when_imported("torch", part.watch_torch)
        os.register_at_fork(after_in_child=self._forget_connection)

    def _forget_connection(self) -> None:
        self._connection, self._recording, self._count, self._until = None, None, 0, 1

    def _on_begin(self) -> None:
        if self._plan.other_seed is not None:
            results.seed(self._plan.other_seed)

    def _on_return(self, model: Model, output: Any) -> None:
        if not self._steps.has_optimizer:
            self._results.add(output)
        self._steps.on_return(model)

    def _end_step(self) -> None:
        self._count += 1
        self._results.end_step()
        if self._recording:
            self._recording.step()
        if self._count >= self._until and not (_uses_gpu() and sys.modules["torch"].cuda.is_current_stream_capturing()):
            with uncompiled():
                self._end_turn()

    def _end_turn(self) -> None:
        if _uses_gpu():
            sys.modules["torch"].cuda.synchronize()
        elapsed_ns = time.perf_counter_ns() - self._began
        self._fixing.begin()
        if self._count >= (_STEPS_TO_FIND_MODELS if self._steps.end is StepEnd.MODEL else 1):
            self._fixing.models.stop_looking()
        if self._recording:
            self._recording.stop()
            _, self._recording = self._recording.trace, None  # which waits until it is saved
        values, edits, prefetch = self._results.values(), self._fixing.edits, self._loaders.prefetch()
        rank, facts = _rank_and_count()[0], self._facts()
        order = self._exchange(Progress(rank, self._count, elapsed_ns, facts, values, edits, _gpu_memory(), prefetch))
        self._until = order.until
        if order.trace:
            self._record(order.trace)
        self._began = time.perf_counter_ns()

    def _exchange(self, progress: Progress) -> Order:
        try:
            if self._connection is None:
                self._connection = Client(self._address)
                atexit.register(self._report_ending)
            self._connection.send(progress)
            order: Order = self._connection.recv()
        except (EOFError, OSError):  # kprof is gone. An exception would let the job save what it has
            os.kill(os.getpid(), signal.SIGKILL)
        return order

    def _report_ending(self) -> None:
        with contextlib.suppress(OSError):
            if self._connection:
                self._connection.send(Ending(self._count))

    def _record(self, path: str) -> None:
        from kprof_trace.capture.recording import record

        on_step, active.on_step = active.on_step, None  # or this recording too would be turned off
        self._recording = record(path, steps=(1, self._until - self._count))
        active.on_step = on_step
        self._recording.start()

    def _facts(self) -> Facts:
        torch, models = sys.modules.get("torch"), self._fixing.models
        if torch is None:
            return Facts(self._steps.end)
        ranks = _rank_and_count()[1]
        dtypes = {one.dtype for model in models.found for one in model.module.parameters()}
        return Facts(
            step_end=self._steps.end,
            ranks=ranks,
            threads=torch.get_num_threads(),
            cores=max(machine.cores() // ranks, 1),
            loader_workers=self._loaders.workers,
            on_gpu=_uses_gpu(),
            trains=self._steps.has_optimizer,
            has_model=bool(models.found),
            has_convolutions=any(model.has_convolutions for model in models.found),
            has_16_bits=models.has_autocast or bool(dtypes & {torch.float16, torch.bfloat16}),
        )


def _rank_and_count() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def _uses_gpu() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())


def _gpu_memory() -> Memory:
    if not _uses_gpu():
        return Memory()
    cuda = sys.modules["torch"].cuda
    device = max(range(cuda.device_count()), key=cuda.max_memory_reserved)
    return Memory(cuda.max_memory_allocated(device), cuda.max_memory_reserved(device), cuda.mem_get_info(device)[0])
