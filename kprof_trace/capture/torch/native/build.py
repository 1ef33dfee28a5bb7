"""Builds the recorder once for each build of torch, and keeps it in the user's cache."""

from __future__ import annotations

import ctypes
import fcntl
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from kprof_trace import _native
from kprof_trace.capture.process.announce import say
from kprof_trace.text import clipped

_CORE = Path(_native.__file__).parent
_SOURCES = [
    *(Path(__file__).with_name(name) for name in ("recorder.cpp", "spelling.h", "watch.h")),
    *(_CORE / "record" / name for name in ("clock.h", "journal.h", "stores.h")),
]
_TORCH = Path(torch.__file__).parent
_PATIENCE_SECONDS = 600
_CHECK = "import ctypes, os, sys; os._exit(ctypes.CDLL(sys.argv[1]).kprof_check())"


class BuildError(Exception):
    pass


def library() -> ctypes.PyDLL:
    """Raises BuildError, with the cause. A build that failed is not tried again in this process."""
    found = _loaded()
    if isinstance(found, str):
        raise BuildError(found)
    return found


@functools.cache
def _loaded() -> ctypes.PyDLL | str:
    try:
        path = _cached_path()
        if not path.exists():
            _build_once(path)
        return ctypes.PyDLL(str(path))
    except (BuildError, OSError, RuntimeError, subprocess.TimeoutExpired) as error:
        return str(error)


def _cached_path() -> Path:
    facts = (torch.__version__, torch.version.git_version, platform.machine(), platform.libc_ver(), _flags())
    digest = hashlib.sha256(b"".join([repr(facts).encode(), *map(Path.read_bytes, _SOURCES)])).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "kprof_trace" / f"recorder-{digest[:20]}.so"


def _flags() -> list[str]:
    """NDEBUG changes the layout of torch's classes, so it must be as torch had it."""
    libraries = _TORCH / "lib"
    return [
        *("-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"),
        "-UNDEBUG" if torch.version.debug else "-DNDEBUG",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *("-isystem", str(_TORCH / "include")),
        *(f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-ltorch_cpu", "-lc10"),
        *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()),  # Python has some of its symbols
        *shlex.split(os.environ.get("KPROF_CXXFLAGS", "")),
    ]


def _build_once(path: Path) -> None:
    """Ranks that start together wait for the first."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise BuildError(f"there is no C++ compiler {compiler[0]!r}: install one, or set CXX")
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if not path.exists():
            say(f"building the operator recorder for torch {torch.__version__}, once; this takes about 15 seconds")
            unchecked = path.with_suffix(f".{os.getpid()}.new")
            try:
                _run("its build", [*compiler, str(_SOURCES[0]), "-o", str(unchecked), f"-I{_CORE}", *_flags()])
                _run("its self-check", [sys.executable, "-I", "-S", "-c", _CHECK, str(unchecked)])
                unchecked.replace(path)
            finally:
                unchecked.unlink(missing_ok=True)


def _run(title: str, command: list[str]) -> None:
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_PATIENCE_SECONDS
    )
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        raise BuildError(
            f"{title} failed: {clipped(next((line for line in lines if 'error' in line), lines[-1]), 200)}"
        )
