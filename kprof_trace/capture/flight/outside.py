"""Finds other processes' flight recorders, reads them, and asks them for full recordings."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kprof_trace._native import raw_clock_ns
from kprof_trace.api import loading
from kprof_trace.capture.buffer import layout
from kprof_trace.capture.buffer.layout import Answer
from kprof_trace.capture.buffer.peers import PeerBuffer
from kprof_trace.capture.journal import snapshot
from kprof_trace.capture.process.descendants import descendants
from kprof_trace.errors import TraceError, file_error
from kprof_trace.model.timeline import Timeline, held

_GPU_SECONDS = 1


def take(job: PeerBuffer, is_running: bool) -> snapshot.Snapshot:
    with job.opened() as read:
        return snapshot.take(read, raw_clock_ns() if is_running else None)


def fetch_gpu_records(jobs: Sequence[PeerBuffer]) -> None:
    """Have these jobs bring CUPTI's records into their buffers. A thread of ours does that, even while they hang."""
    request, deadline = raw_clock_ns(), time.monotonic() + _GPU_SECONDS
    for job in (asked := [job for job in jobs if job.metadata.gpus]):
        with contextlib.suppress(OSError), open(job.path, "r+b", buffering=0) as file:
            os.pwrite(file.fileno(), struct.pack("q", request), layout.Header.gpu_asked_at.offset)
    while asked and time.monotonic() < deadline:
        time.sleep(0.01)
        asked = [job for job in asked if PeerBuffer(job.path).header.gpu_given_for < request]


def of_process(pid: int) -> list[PeerBuffer]:
    """Return a process's buffer, and those of the processes below it, such as a launcher's ranks."""
    try:
        paths = _mapped_buffers(pid)
    except FileNotFoundError:
        raise TraceError(f"there is no process {pid}; if the job has died, use kprof recover") from None
    except OSError as error:
        raise file_error(f"process {pid}", "be read", error) from None
    for below in descendants(pid):
        with contextlib.suppress(OSError):
            paths += _mapped_buffers(below.pid)
    if not paths:
        raise TraceError(f"process {pid} has no flight recorder: start the job with keep_last, or --keep-last")
    return [PeerBuffer(path) for path in paths]


def record_next_steps(jobs: Sequence[PeerBuffer], steps: int, timeout_seconds: float) -> list[Timeline]:
    """All are asked before any is waited for, so that ranks record the same steps as nearly as can be."""
    with contextlib.ExitStack() as stack:
        requests = [stack.enter_context(_Request(job, steps)) for job in jobs]
        while sum(request.is_answered(timeout_seconds) for request in requests) < len(requests):
            time.sleep(0.02)
        return [request.result() for request in requests]


class _Request(contextlib.AbstractContextManager["_Request"]):
    def __init__(self, job: PeerBuffer, steps: int) -> None:
        self._job, self._answer = job, layout.answer_path(job.path)
        self._title = f"process {job.metadata.pid}"
        try:
            self._descriptor = os.open(job.path, os.O_RDWR)
        except OSError as error:
            raise file_error(job.path, "be written", error) from None
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self._get("answer") == Answer.RECORDING:
                raise BlockingIOError
        except BlockingIOError:
            os.close(self._descriptor)
            raise TraceError(f"{self._title} is still recording steps for an earlier kprof dump") from None
        self._steps_ended, self._deadline = -1, 0.0
        self._set("answer", Answer.NONE)
        self._set("asker_seen_at", raw_clock_ns())
        self._set("asked_steps", steps)

    def is_answered(self, timeout_seconds: float) -> bool:
        self._set("asker_seen_at", raw_clock_ns())
        if (answer := self._get("answer")) == Answer.FAILED:
            raise TraceError(f"{self._title} could not record those steps; its own stderr says why")
        if self._steps_ended != (steps_ended := self._get("steps_ended")):
            self._steps_ended, self._deadline = steps_ended, time.monotonic() + timeout_seconds
        if not self._job.path.exists():
            raise TraceError(f"{self._title} ended, or stopped recording, before those steps did")
        if answer != Answer.SAVED and time.monotonic() > self._deadline:
            advice = "If it hangs, dump it without --steps; if its steps are long, raise --timeout"
            raise TraceError(f"{self._title} ended no step in {timeout_seconds:g} s. {advice}")
        return answer == Answer.SAVED

    def result(self) -> Timeline:
        found = loading.read(self._answer)
        ranks = tuple(replace(rank, parts=tuple(map(held, rank.load()))) for rank in found.ranks)
        return replace(found, ranks=ranks)

    def __exit__(self, *exception: object) -> None:
        self._set("asked_steps", 0)
        self._set("asker_seen_at", 0)
        os.close(self._descriptor)
        with contextlib.suppress(OSError):
            self._answer.unlink()

    def _get(self, field: str) -> int:
        return int(struct.unpack("q", os.pread(self._descriptor, 8, getattr(layout.Header, field).offset))[0])

    def _set(self, field: str, value: int) -> None:
        os.pwrite(self._descriptor, struct.pack("q", value), getattr(layout.Header, field).offset)


def _mapped_buffers(pid: int) -> list[Path]:
    """List the buffers that a process has mapped. In a container, their paths lead through its own root."""
    lines = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).split("\n")
    names = {line.split(maxsplit=5)[5].replace("\\012", "\n") for line in lines if line.endswith(layout.SUFFIX)}
    return [Path(name if os.path.exists(name) else f"/proc/{pid}/root{name}") for name in sorted(names)]
