"""Runs the known jobs, and gathers what a bug report needs and nothing that says whose machine this is."""

from __future__ import annotations

import contextlib
import getpass
import importlib.metadata
import importlib.util
import json
import platform
import re
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from kprof_trace.api.trace import load
from kprof_trace.capture.collectors.cupti import trust
from kprof_trace.doctor import engines
from kprof_trace.doctor.checks import REPORT_IT, Check, Details, Inspection, Status
from kprof_trace.doctor.jobs import ENGINES, RUN
from kprof_trace.errors import TraceError
from kprof_trace.util.text import clipped

_TIMEOUT_SECONDS = 120
_JOBS_AT_ONCE = 4
_RUNTIMES = {"torch": "torch cpu", "tinygrad": "tinygrad"}
_PRIVATE = re.compile(r"(?<![\w<])(~|\.{0,2})/[^\s'\",:;)]+|GPU-[0-9a-f-]{36}|\b\d{1,3}(\.\d{1,3}){3}\b")


@dataclass(frozen=True)
class Examination:
    passed: bool
    versions: dict[str, str | None]
    checks: list[Check]


def examine() -> Examination:
    installed = [name for name in _RUNTIMES if importlib.util.find_spec(name)]
    with ThreadPoolExecutor(_JOBS_AT_ONCE) as pool:
        results = list(pool.map(_run, ["host", *map(_RUNTIMES.__getitem__, installed)]))
        devices = [device for _, details in results for device in details.get("devices", ())]
        has_torch = any("devices" in details for _, details in results)
        if has_torch:
            kinds = dict.fromkeys(device.partition(":")[0] for device in devices or ["cpu"])
            later = ["recorder", *(f"torch {device}" for device in devices), *(RUN + kind for kind in kinds)]
            results += pool.map(_run, later)
            has_recorder = any(
                check.job == "recorder" and check.status == Status.OK for own, _ in results for check in own
            )
            if (
                has_recorder
                and "cuda" in kinds
                and any(details.get("versions", {}).get("cuda") for _, details in results)
            ):
                results.append(_run(ENGINES))  # by itself, since it times launches
    checks = [check for found, _ in results for check in found] + list(_not_checked(installed, devices))
    versions: dict[str, str | None] = {
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
    }
    versions |= {name: _version_of(name) for name in ("kprof_trace", "tinygrad", "cuda-bindings")}
    for _, details in results:
        versions |= details.get("versions", {})
    checks = [replace(check, cause=check.cause and _public(check.cause)) for check in checks]
    return Examination(all(check.status != Status.FAILED for check in checks), versions, checks)


def _run(job: str) -> tuple[list[Check], Details]:
    def failed(cause: str, remedy: str) -> tuple[list[Check], Details]:
        if job == ENGINES:
            with contextlib.suppress(OSError):
                trust.record(do_agree=False)
        return [Check(job, "recording", Status.FAILED, cause, remedy)], {}

    try:
        with tempfile.TemporaryDirectory(prefix="kprof-") as folder:
            path = Path(folder, "known.pftrace")
            launcher = ["-m", "kprof_trace", "run", "-o", str(path)] if job.startswith(RUN) else []
            command = [sys.executable, *launcher, "-m", f"{__package__}.jobs", job, str(path)]
            done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace", timeout=_TIMEOUT_SECONDS)
            if done.returncode or not done.stdout:
                runtime = "torch" if launcher or job == ENGINES else job.split()[0]
                return failed(_why_it_died(done), f"Check that {runtime} runs without kprof_trace. If so: {REPORT_IT}")
            details = json.loads(done.stdout.splitlines()[-1])
            if "cannot_run" in details:
                cause = f"it cannot run here even unrecorded ({details['cannot_run']})"
                return [Check(job, "recording", Status.SKIPPED, cause, "Its CPU back end needs clang.")], details
            if "cannot_build" in details:
                status = Status.SKIPPED if "no C++ compiler" in details["cannot_build"] else Status.FAILED
                remedy = f"Kineto records instead of our recorder, at a higher cost. {details['remedy']}"
                return [Check(job, "build", status, details["cannot_build"], remedy)], {}
            if not path.exists():
                return failed(_last_line(done.stderr), "Check that the temporary folder (TMPDIR) has room.")
            if job == ENGINES:
                return list(engines.checks(path, details)), details
            return list(Inspection(job, load(path), details).checks()), details
    except subprocess.TimeoutExpired:
        return failed(f"it hung for {_TIMEOUT_SECONDS} s", "Check that the device answers, as with nvidia-smi.")
    except TraceError as error:
        return failed(f"its trace cannot be read: {error}", REPORT_IT)
    except OSError as error:
        return failed(f"it could not be started: {error}", "Check that the temporary folder (TMPDIR) can be written.")


def _why_it_died(done: subprocess.CompletedProcess[str]) -> str:
    return f"it died: {signal.strsignal(-done.returncode)}" if done.returncode < 0 else _last_line(done.stderr)


def _last_line(text: str) -> str:
    return clipped(text.strip().rpartition("\n")[2], 300) or "it said nothing"


def _not_checked(installed: list[str], devices: list[str]) -> Iterator[Check]:
    for name in sorted(_RUNTIMES.keys() - installed):
        yield Check(name, "recording", Status.SKIPPED, "it is not installed")
    if not devices:
        cause = "torch finds no GPU, so its kernels, copies, arrows, graph replays and clocks were not checked"
        remedy = "If there is one, check the driver, CUDA_VISIBLE_DEVICES, and that torch is not a CPU build."
        yield Check("GPU", "recording", Status.SKIPPED, cause, remedy)


def _version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _public(text: str) -> str:
    """Take paths, addresses, serial numbers and the names of the user and the host out of a runtime's message."""
    names = [socket.gethostname()]
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    return re.sub(rf"\b({'|'.join(map(re.escape, filter(None, names)))})\b", "<name>", _PRIVATE.sub("<private>", text))
