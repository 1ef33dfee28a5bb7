"""Pauses and ends all the processes of a trial, even those that have left its group, as torchrun's ranks do.

As a program, `python -m kprof_trace.tuning.processes SCRATCH` waits for the end of its input, and then ends every trial
of that scratch folder and removes it. So nothing is left behind if `kprof` itself is killed.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from kprof_trace.capture.process.descendants import descendants
from kprof_trace.capture.process.identity import has_ended
from kprof_trace.tuning import machine, sandbox

_DYING_SECONDS = 30


class Family:
    """The processes that have a folder's sandbox in their environment, and all that are below the first of them."""

    def __init__(self, folder: Path, first: int | None = None) -> None:
        self._mark, self._first = os.fsencode(f"\0{sandbox.VARIABLE}={folder}{os.sep}"), first
        self._paused: set[int] = set()

    def pause(self) -> None:
        self._paused = self._signal_all(signal.SIGSTOP, self._paused)

    def resume(self) -> None:
        _signal(self._paused, signal.SIGCONT)

    def kill(self) -> None:
        """All are stopped first. One that saw another die could otherwise begin to save."""
        self.pause()
        _signal(self._paused, signal.SIGKILL)
        until = time.monotonic() + _DYING_SECONDS  # their memory is free only once they have ended
        while time.monotonic() < until and not all(map(has_ended, self._paused)):
            time.sleep(0.005)

    def peak_memory(self, ranks: Iterable[int]) -> int:
        """Return the ranks' peaks, plus what the other processes do not share with them."""
        ranks = set(ranks)
        own = sum(machine.kilobytes(Path(f"/proc/{pid}/status"), "VmHWM") for pid in ranks)
        others = (Path(f"/proc/{pid}/smaps_rollup") for pid in self._paused - ranks)
        return 1024 * (own + sum(machine.kilobytes(path, "Private_Dirty") for path in others))

    def _signal_all(self, number: int, likely: set[int]) -> set[int]:
        """A process may start another before the signal reaches it, so look until no new one appears."""
        done = _signal(filter(self._is_marked, likely), number)
        while new := self._members() - done:
            done |= _signal(new, number)
        return done

    def _members(self) -> set[int]:
        found = set(filter(self._is_marked, (int(name) for name in os.listdir("/proc") if name.isdecimal())))
        return found if self._first is None else {*found, self._first, *(one.pid for one in descendants(self._first))}

    def _is_marked(self, pid: int) -> bool:
        with contextlib.suppress(OSError):
            return self._mark in b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
        return False


def _signal(pids: Iterable[int], number: int) -> set[int]:
    pids = set(pids)
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)
    return pids


if __name__ == "__main__":
    sys.stdin.read()
    Family(Path(sys.argv[1])).kill()
    shutil.rmtree(sys.argv[1], ignore_errors=True)
