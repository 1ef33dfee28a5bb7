"""What the trials of one command share: a scratch folder, a deadline, and a process that cleans up after them."""

from __future__ import annotations

import itertools
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Self

from kprof_trace.tuning import sandbox
from kprof_trace.tuning.agent import trackers
from kprof_trace.tuning.protocol import VARIABLE

UNCONTAINED = (
    "What the trials write to files is thrown away. Experiment trackers and uploads to the Hugging Face Hub are off.",
    "Not contained: whatever else goes over a network, as to S3; /dev/shm; and caches of downloads and compiled code.",
)


class Workspace:
    def __init__(self, budget_seconds: float) -> None:
        sandbox.check()
        self.deadline = time.monotonic() + budget_seconds
        self.reserved_seconds = 0.0  # that the trials of the moment must leave for later ones
        self._numbers = itertools.count()

    def __enter__(self) -> Self:
        self.scratch = Path(tempfile.mkdtemp(prefix="kprof-")).resolve()
        command = [sys.executable, "-m", "kprof_trace.tuning.processes", str(self.scratch)]
        self._cleaner = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, cwd=self.scratch)
        return self

    def __exit__(self, *_: object) -> None:
        self._cleaner.communicate()

    @property
    def seconds_left(self) -> float:
        return self.deadline - self.reserved_seconds - time.monotonic()

    def new_trial(self) -> tuple[Path, dict[str, str]]:
        """Return a trial's folder and its environment."""
        folder = self.scratch / str(next(self._numbers))
        folder.mkdir()
        environment = {name: value for name, value in os.environ.items() if name != VARIABLE}
        environment.setdefault("PYTHONHASHSEED", "0")
        with socket.socket() as probe:  # two launchers run at once, so each needs a port of its own
            probe.bind(("127.0.0.1", 0))
            environment["MASTER_PORT"] = environment["PET_MASTER_PORT"] = str(probe.getsockname()[1])
        return folder, environment | trackers.variables(folder) | sandbox.variables(self.scratch, folder, environment)
