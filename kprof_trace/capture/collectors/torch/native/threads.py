"""Puts runtime calls on the threads that made them.

CUPTI knows a thread by its pthread id, cut to 32 bits. Kineto translates that to the system's id only for threads whose
operators it recorded itself, so beside our recorder we must. Recovery uses this too, so it must not import torch.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kprof_trace.capture.context import MOST_THREAD_NAMES, Context
from kprof_trace.model import intervals
from kprof_trace.model.columns import Times
from kprof_trace.model.kinds import Kind
from kprof_trace.model.part import Part
from kprof_trace.model.tracks import Track, TrackList

_Read = ctypes.PYFUNCTYPE(None, ctypes.c_uint64, ctypes.c_uint32, ctypes.c_int64)

# The pthread id of each thread that has started a profiler. Kineto gives its tid to every later thread with that id.
_profiled: dict[int, int] = {}


def note_profiled_thread() -> None:
    _profiled[threading.get_native_id()] = threading.get_ident()


class Thread(NamedTuple):
    cupti_id: int
    tid: int
    since: int  # on the raw clock. A thread that has ended passes its pthread id on to a later one


class Threads:
    def __init__(self, context: Context, library: ctypes.PyDLL) -> None:
        self._context, self._library = context, library
        self._latest: dict[int, Thread] = {}  # by CUPTI's id

    def take(self) -> Callable[[Part], Part]:
        """Return the function that mends a part of Kineto's, of the time since the last call."""
        met: list[Thread] = []
        self._library.kprof_new_threads(_Read(lambda pthread, *rest: met.append(Thread(cupti_id(pthread), *rest))))
        met = sorted([*self._latest.values(), *met], key=lambda thread: thread.since)
        self._latest = {thread.cupti_id: thread for thread in met}
        # A Python thread may call CUDA without ever running an operator.
        others = (Thread(cupti_id(one.ident or 0), self._context.name_thread(one), 0) for one in threading.enumerate())
        met += [thread for thread in others if thread.cupti_id not in self._latest]
        # A save that is cut short by a kill is finished from the buffer, which needs them too.
        self._context.publish(cupti_threads=tuple(met[-MOST_THREAD_NAMES:]))
        return lambda part: for_the_recorder(part, met, self._context.clock.from_raw, self._context.track_of)


def for_the_recorder(
    part: Part, threads: Sequence[Sequence[int]], to_unix: Callable[[Times], Times], track_of: Callable[[int], Track]
) -> Part:
    """Make a part of Kineto's fit to be joined to the recorder's: with no operators, and its calls on their threads."""
    part = part.without(part.rows(Kind.OPERATOR | Kind.RANGE))  # Kineto records allocations only with those
    cupti_ids, tids, since = np.array(threads, np.int64).reshape(-1, 3).T.copy()
    since = to_unix(since)
    calls = np.flatnonzero(part.events.are(Kind.RUNTIME))
    stated = part.map_tracks(lambda track: _stated_id(track.thread or 0), np.int64)[part.events.track[calls]]
    times: Times = part.events.start[calls]
    found = intervals.latest(cupti_ids, since, stated, times)
    found = np.where(found >= 0, found, intervals.earliest(cupti_ids, since, stated, times))
    used, index = np.unique(found[found >= 0], return_inverse=True)
    tracks, track = TrackList(part.tracks), part.events.track.copy()
    numbers = [tracks.number(track_of(tid)) for tid in tids[used].tolist()]
    track[calls[found >= 0]] = np.array(numbers, np.uint32)[index]
    return replace(part.with_events(track=track), tracks=tracks.freeze())


def _stated_id(thread: int) -> int:
    return cupti_id(_profiled.get(thread, thread))


def cupti_id(pthread: int) -> int:
    """Return a pthread id as Kineto writes it."""
    return abs(ctypes.c_int32(pthread).value)
