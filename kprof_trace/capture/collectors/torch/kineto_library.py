"""What Kineto does to the whole process: it logs to stderr, and leaves a thread behind."""

from __future__ import annotations

import ctypes
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch

from kprof_trace import _native
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.reasons import Reason
from kprof_trace.util.text import clipped

_LEVEL_VARIABLE, _WARNINGS = "KINETO_LOG_LEVEL", "2"
# These say that we asked for no operators, or what our own notes say better.
_ROUTINE_WARNING = re.compile(r"PU trace is empty|No Valid Trace Events|GPU op timestamp|CPU activity with pid 0")
_CONFIG_LOADER, _STOP_THREAD = "_ZN9libkineto12ConfigLoader8instanceEv", "_ZN9libkineto12ConfigLoader10stopThreadEv"
_LONGEST_WAIT_SECONDS = 0.5  # a thread that the job starts meanwhile may never sleep


def prepare(prepare_trace: Callable[[], object], diagnostics: Diagnostics) -> None:
    """Prepare a profile. The first in a process sets Kineto up."""
    older_threads = _threads()
    if _LEVEL_VARIABLE in os.environ:  # the user wants to see the log
        prepare_trace()
    else:
        # Kineto reports a failure of CUPTI, and a full buffer, as warnings, which torch's own level would hide.
        _native.collect_kineto_log(True)
        os.environ[_LEVEL_VARIABLE] = _WARNINGS
        try:
            _native.start_kineto_quietly(prepare_trace)
        finally:
            del os.environ[_LEVEL_VARIABLE]
    _stop_config_thread(_threads() - older_threads, diagnostics)


def take_warnings() -> list[str]:
    """Return what Kineto has warned of since `prepare`, and give its log back to the job."""
    if _LEVEL_VARIABLE not in os.environ:
        _native.collect_kineto_log(False)
    lines = (" ".join(line.decode(errors="replace").split()) for line in _native.take_kineto_log())
    return [clipped(line, 200) for line in lines if not _ROUTINE_WARNING.search(line)]


def _stop_config_thread(new_threads: set[Path], diagnostics: Diagnostics) -> None:
    """At exit Kineto waits for this thread. A forked child does not have it, and so would wait for ever.

    It only polls for the requests of a monitoring daemon, so it stays if the job uses one.
    """
    if "KINETO_USE_DAEMON" in os.environ:
        return
    try:
        library = ctypes.CDLL(torch._C.__file__)  # look-ups go on to the libraries that it needs
        instance, stop_thread = library[_CONFIG_LOADER], library[_STOP_THREAD]
    except (AttributeError, OSError):
        diagnostics.add(
            Reason.TORCH_FEATURE_MISSING, detail="stopping Kineto's thread, so a forked child may hang at exit"
        )
        return
    instance.restype = ctypes.c_void_p
    # The thread misses a request to stop that comes while it reads its config, and then sleeps for five seconds.
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while (new_threads := set(filter(_is_awake, new_threads))) and time.monotonic() < deadline:
        time.sleep(0.001)
    stop_thread(ctypes.c_void_p(instance()))


def _threads() -> set[Path]:
    return set(Path("/proc/self/task").glob("*"))


def _is_awake(thread: Path) -> bool:
    try:
        state = (thread / "stat").read_bytes().rpartition(b")")[2].split()[0]
    except OSError:  # it has ended
        return False
    return state != b"S"
