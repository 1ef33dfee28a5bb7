"""What an interval of time was spent on."""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from kprof_trace.model.columns import Column, Ids


class Cause(IntEnum):
    COMPUTE = 0
    COMMUNICATION = 1
    COPY = 2
    LAUNCH = 3  # calls that launch work, and the device's delay before and between kernels
    DISPATCH = 4  # operators and other calls on the host, unless they compute on a CPU
    PYTHON = 5  # whatever a thread does outside any operator
    INPUT = 6
    COMPILE = 7
    GC = 8
    ALLOCATOR = 9
    UNKNOWN = 10
    WAITING = 11  # never on the critical path, which continues in whatever was waited for
    RECOVERY = 12  # used only for a device's idle time: the host is catching up after a sync
    EXCLUDED = 13  # it is not the job's steady work, and stays out of verdicts, shares and savings

    @property
    def kind(self) -> str:
        """The coarser name that reports show."""
        if self in (Cause.DISPATCH, Cause.PYTHON, Cause.GC, Cause.ALLOCATOR):
            return "host"
        return "unknown" if self is Cause.WAITING else self.name.lower()


KINDS = ("compute", "communication", "copy", "launch", "host", "input", "compile", "unknown", "excluded")

# Names on the critical path for time that is in no event.
NO_EVENT = "outside any recorded event"
LAUNCH_DELAY = "from launch to start"
BETWEEN_KERNELS = "between kernels"
SYNC_DELAY = "from the device's end to the host's"
HANDOFF = "between threads"
UNSEEN_WAIT = "waiting for something that is not in the trace"
OTHER_RANKS = "waiting for ranks that are not in the trace"
ASLEEP = "asleep or blocked"
UNSEEN_GPU = "GPU work that is not in the trace"

# The names of excluded time.
LEAD_IN = "lead-in: work queued before the trace began"
NOT_RECORDING = "lead-in: before this rank's first event"
FIRST_STEPS = "warm-up: start-up and the first steps"
START_UP = "warm-up: imports, module loading and first launches"
COMPILATION = "warm-up: compilation"
CAPTURE = "warm-up: capturing graphs"
WARM_UPS = (FIRST_STEPS, START_UP, COMPILATION, CAPTURE)
STOPPING = "the profiler's stop, after the job's last event"
FLUSH = "the recorder's own flush"
PROFILER_STALL = "the profiler's own stalls"
GPU_UNSEEN = "time in which the GPU's work was not recorded"
NO_REQUESTS = "waiting for requests"
FATAL_STEP = "the step that the job died in"


def label(cause: Cause | Column, text: int | Ids) -> Ids:
    """Pack a cause and the id of a name into one number."""
    return np.asarray(np.asarray(text, np.int64) * len(Cause) + cause)


def cause_of(labels: Ids) -> Ids:
    return labels % len(Cause)


def text_of(labels: Ids) -> Ids:
    return labels // len(Cause)


def name_of_kind(kind: str) -> str:
    """Return what people are shown for one of the `KINDS`, which are keys for scripts."""
    return {"host": "CPU", "excluded": "left out"}.get(kind, kind)
