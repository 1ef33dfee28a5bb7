"""Runs per-rank work on threads, on forked processes or on a user's executor, with only a few results in memory."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

from kprof_trace.errors import TraceError

_Result = TypeVar("_Result")
_MAX_WORKERS = 4
_FEWEST_FORKED_JOBS = 8
_PR_SET_PDEATHSIG = 1
_MAX_PENDING = 64  # jobs on a user's executor at once

may_fork = False  # the command line sets this. A user's process may have threads and a GPU, which a fork would break
_is_alone = contextvars.ContextVar("is_alone", default=False)
_inherited: tuple[Callable[..., Any], Sequence[tuple[Any, ...]]]  # in a forked worker, the function and all its jobs


class Executor(Protocol):
    """A `concurrent.futures` executor, or a Dask client."""

    def submit(self, function: Any, /, *args: Any) -> Any: ...


class _UniqueCall(Generic[_Result]):
    def __init__(self, function: Callable[..., _Result], arguments: tuple[Any, ...]) -> None:
        self._function, self._arguments = function, arguments

    def __call__(self) -> _Result:
        return self._function(*self._arguments)

    def __dask_tokenize__(self) -> str:
        """Make each call unique. Dask would hash the arguments, and reuse a result for a file that has changed."""
        return os.urandom(16).hex()


class _Threads(contextlib.ExitStack):
    """A pool of threads that runs its jobs on the caller's thread from the moment that Python refuses it one.

    Python's pools take no job once the main thread has ended, which may happen in the middle of a save beside it.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count, self._is_refused = count, False
        self._pool: Executor | None = None

    def submit(self, function: Any, /, *args: Any) -> Any:
        from concurrent import futures

        if not self._is_refused:
            try:
                self._pool = self._pool or self.enter_context(futures.ThreadPoolExecutor(self._count))
                return self._pool.submit(function, *args)
            except RuntimeError:
                self._is_refused = True
        outcome: futures.Future[Any] = futures.Future()
        outcome.set_result(function(*args))
        return outcome


def map_in_order(
    function: Callable[..., _Result], jobs: Iterable[tuple[Any, ...]], executor: Executor | None
) -> Iterator[_Result]:
    """Yield `function(*job)` for each job. The native loops release the GIL, so threads do run at once."""
    if executor is not None:
        yield from _windowed(function, jobs, executor, _MAX_PENDING)
    elif _is_alone.get():
        yield from itertools.starmap(function, jobs)
    else:
        with _Threads(workers()) as pool:
            yield from _windowed(function, jobs, pool, workers() + 1)


@contextlib.contextmanager
def beside(function: Callable[[], object], *, is_worth_it: bool = True) -> Iterator[None]:
    """Run a function on another thread while the block runs, or else on this one."""
    if is_worth_it and not _is_alone.get():
        with _Threads(1) as pool:
            outcome = pool.submit(function)
            yield
            outcome.result()
    else:
        yield
        function()


def map_ranks(
    function: Callable[..., _Result], jobs: Sequence[tuple[Any, ...]], executor: Executor | None
) -> Iterator[_Result]:
    """Do as `map_in_order`, but on processes if there are many jobs. Small ranks spend their time under the GIL."""
    if executor or not may_fork or len(jobs) < _FEWEST_FORKED_JOBS or workers() == 1:
        yield from map_in_order(function, jobs, executor)
        return
    import multiprocessing
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    try:
        pool = ProcessPoolExecutor(workers(), multiprocessing.get_context("fork"), _become_worker, (function, jobs))
    except OSError:  # its locks need /dev/shm, which some containers lack
        yield from map_in_order(function, jobs, None)
        return
    try:
        with pool:
            yield from _windowed(_run_inherited, zip(range(len(jobs))), pool, workers() + 2)
    except BrokenProcessPool:
        raise TraceError("a process that worked on the ranks was killed; the machine may be out of memory") from None


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Keep the block's work on its own thread."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def workers() -> int:
    return min(len(os.sched_getaffinity(0)), _MAX_WORKERS)


def _become_worker(function: Callable[..., Any], jobs: Sequence[tuple[Any, ...]]) -> None:
    import ctypes

    global _inherited
    _inherited = function, jobs
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers it
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _run_inherited(index: int) -> Any:
    function, jobs = _inherited
    return contextvars.Context().run(function, *jobs[index])  # as on a thread, with no progress bar


def _windowed(
    function: Callable[..., _Result], jobs: Iterable[tuple[Any, ...]], executor: Executor, window: int
) -> Iterator[_Result]:
    pending: deque[Any] = deque()
    try:
        for job in jobs:
            pending.append(executor.submit(_UniqueCall(function, job)))
            if len(pending) >= window:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
