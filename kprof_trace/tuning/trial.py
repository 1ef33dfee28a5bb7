"""One run of a command in a sandbox, which goes only as far as it is told to."""

from __future__ import annotations

import contextlib
import math
import os
import re
import secrets
import shutil
import signal
import socket
import struct
import subprocess
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple, Self

from kprof_trace.errors import file_error
from kprof_trace.tuning import machine
from kprof_trace.tuning.edits import Edit
from kprof_trace.tuning.processes import Family
from kprof_trace.tuning.protocol import Ending, Facts, Order, Plan, Progress, Settings
from kprof_trace.tuning.workspace import Workspace
from kprof_trace.util.text import clipped, duration

_POLL_SECONDS, _LOG_BYTES = 0.1, 1 << 16
_HEADROOM = 1.25  # over a job's memory, that a second copy must find free
_EXCEPTION = re.compile(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)\b: .*|.*: error: .*)$", re.MULTILINE)


class Side(NamedTuple):
    command: Sequence[str]
    fixes: Settings
    step_on: str | None = None
    other_seed: int | None = None


class TrialError(Exception):
    def __init__(self, side: Side, message: str, output: str = "") -> None:
        super().__init__(message)
        self.side, self.output = side, output


class HangError(TrialError):
    pass


class OutOfStepsError(Exception):
    """The job has ended well, or gone on to something that has no steps."""

    def __init__(self, side: Side, steps: int) -> None:
        self.side, self.steps = side, steps


class SeveralProgramsError(OutOfStepsError):
    """A program with steps has ended, and the command has started another."""


class OutOfTimeError(Exception):
    pass


class Trial:
    """It starts on entry, and is killed on exit, so that none of the job's handlers runs."""

    def __init__(self, workspace: Workspace, side: Side, runs_whole: bool = False) -> None:
        self.side, self._workspace, self._runs_whole = side, workspace, runs_whole
        self.steps, self.elapsed_ns = 0, 0  # so far, and on the slowest rank
        self.last_step_ns = 0.0
        self._ranks: dict[Connection, Progress] = {}
        self._pids: list[int] = []

    def __enter__(self) -> Self:
        self._folder, environment = self._workspace.new_trial()
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
            self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.bind(address := f"\0kprof-{secrets.token_hex(8)}")
            self._listener.listen(256)
            plan = Plan(
                self.side.fixes, True, None if self._runs_whole else address, self.side.step_on, self.side.other_seed
            )
            environment |= plan.variables(environment)
            self._began = time.perf_counter_ns()
            self._process = self._spawn(environment)
            self._family, self._endings = Family(self._folder, self._process.pid), stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._endings:
            if self._process.poll() is not None:  # its pid may be another's by now
                self._family = Family(self._folder)
            self._family.kill()
            self._process.wait()
            for connection in self._ranks:
                connection.close()

    def _spawn(self, environment: dict[str, str]) -> subprocess.Popen[bytes]:
        try:
            with open(self._folder / "output", "wb") as log:
                process = subprocess.Popen(
                    self.side.command,
                    env=environment,
                    start_new_session=True,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
        except OSError as error:
            raise file_error(self.side.command[0], "be run", error) from None
        with contextlib.suppress(OSError):  # if memory runs out, the trial should go, and not the user's other work
            Path(f"/proc/{process.pid}/oom_score_adj").write_text("1000")
        return process

    @property
    def progress(self) -> list[Progress]:
        """The latest of each rank, in the order of their ranks."""
        return sorted(self._ranks.values(), key=lambda one: one.rank)

    @property
    def facts(self) -> Facts:
        return self.progress[0].facts

    @property
    def values(self) -> list[list[float]]:
        by_step = zip(*(one.values for one in self.progress), strict=False)
        return [[value for own in step for value in own] for step in by_step]

    @property
    def edits(self) -> dict[str, list[Edit]]:
        return {name: own for one in reversed(self.progress) for name, own in one.edits.items()}

    @property
    def peak_memory(self) -> int:
        """Of the fullest GPU, or else of all its processes."""
        if self.facts.on_gpu:
            return max(one.gpu_memory.peak for one in self.progress)
        return self._family.peak_memory(self._pids)

    @property
    def leaves_room(self) -> bool:
        """Whether a second copy would fit beside it."""
        fits_gpus = all(_HEADROOM * one.gpu_memory.reserved <= one.gpu_memory.free for one in self.progress)
        return fits_gpus and _HEADROOM * self._family.peak_memory(self._pids) < machine.free_memory()

    def advance(self, until: int, patience_seconds: float = math.inf, trace: Path | None = None) -> int:
        """Run until so many steps have ended, pause, and return the time that this took. The first call is for one."""
        self._family.resume()
        with contextlib.suppress(OSError):  # a rank that has died is found out below
            for connection in self._ranks:
                connection.send(Order(until, str(trace) if trace else None))
        waiting = set(self._ranks)
        for _ in self._polls(patience_seconds):
            for ready in wait([self._listener, *waiting], _POLL_SECONDS):
                if not isinstance(ready, Connection):
                    waiting.update(self._accept())
                else:
                    self._ranks[ready] = self._receive(ready)
                    waiting.remove(ready)
            if self._ranks and not waiting and len(self._ranks) >= self.facts.ranks:
                break
            if not waiting and self._process.poll() is not None:
                self.finish()
                raise OutOfStepsError(self.side, self.steps)
        self._family.pause()
        elapsed_ns = max(one.elapsed_ns for one in self.progress)
        self.last_step_ns = elapsed_ns / max(until - self.steps, 1)
        self.steps, self.elapsed_ns = min(one.steps for one in self.progress), self.elapsed_ns + elapsed_ns
        return elapsed_ns

    def finish(self) -> int:
        """Wait for the command's own end, and return its whole time."""
        exited = os.pidfd_open(self._process.pid) if self._process.poll() is None else None
        try:
            for _ in self._polls(math.inf):
                ready = [exited] if exited is None else wait([exited, self._listener], _POLL_SECONDS)
                if self._listener in ready:
                    raise SeveralProgramsError(self.side, 0)
                if ready:
                    break
        finally:
            if exited is not None:
                os.close(exited)
        elapsed_ns, status = time.perf_counter_ns() - self._began, self._process.wait()
        if status:
            raise self._failure(status)
        return elapsed_ns

    def _polls(self, patience_seconds: float) -> Iterator[None]:
        began = time.monotonic()
        while self._workspace.seconds_left > 0:
            if time.monotonic() - began > patience_seconds:
                message = f"it did not get past step {self.steps} in {duration(patience_seconds * 1e9)}"
                raise HangError(self.side, message, self._output())
            yield
        raise OutOfTimeError

    def _accept(self) -> list[Connection]:
        """Anyone on this machine could connect, and what a rank sends is unpickled."""
        with self._listener.accept()[0] as peer:
            pid, user, _ = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if user != os.geteuid():
                return []
            self._pids.append(pid)
            return [Connection(peer.detach())]

    def _receive(self, connection: Connection) -> Progress:
        message = Ending(self.steps)  # a child of multiprocessing leaves without a word
        with contextlib.suppress(EOFError, OSError):
            message = connection.recv()
        if isinstance(message, Progress):
            return message
        for other in self._ranks.keys() - {connection}:  # so that they can end too
            with contextlib.suppress(OSError):
                other.send(Order(2**62))
        self.finish()
        raise OutOfStepsError(self.side, message.steps)

    def _failure(self, status: int) -> TrialError:
        output = self._output()
        errors = [line for line in _EXCEPTION.findall(output) if "ChildFailedError" not in line]
        if errors:
            return TrialError(self.side, clipped(errors[-1].strip(), 300), output)
        if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
            return TrialError(self.side, "it was killed, probably because it ran out of memory", output)
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        return TrialError(self.side, f"it {how}", output)

    def _output(self) -> str:
        with open(self._folder / "output", "rb") as log:
            log.seek(max(os.fstat(log.fileno()).st_size - _LOG_BYTES, 0))
            return log.read().decode(errors="replace")
