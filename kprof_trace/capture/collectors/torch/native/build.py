"""Builds the recorder once for each build of torch, and loads it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from kprof_trace import _native
from kprof_trace.capture.collectors.torch.native import cache
from kprof_trace.capture.process.announce import say
from kprof_trace.util.text import clipped

_CORE = Path(_native.__file__).parent
_INCLUDED = ("torch/**/*.h", "journal/*.h", "record/*.h", "core/*.h")
_TORCH = Path(torch.__file__).parent
_TIMEOUT_SECONDS = 600
_CHECK = "import ctypes, os, sys; os._exit(ctypes.CDLL(sys.argv[1]).kprof_check())"


class Source(NamedTuple):
    name: str  # of its file in _native/torch
    title: str
    seconds: int  # that a build takes


OPERATORS, ALLOCATIONS = Source("recorder", "operator recorder", 15), Source("allocations", "memory recorder", 5)


class BuildError(Exception):
    def __init__(self, cause: str, remedy: str = "It needs a C++20 compiler, named by CXX.") -> None:
        super().__init__(cause)
        self.remedy = remedy


def library(source: Source = OPERATORS) -> ctypes.PyDLL:
    """Raises BuildError, with the cause. A build that failed is not tried again in this process."""
    found = _loaded(source)
    if isinstance(found, BuildError):
        raise BuildError(str(found), found.remedy)
    return found


def obstacle(source: Source = OPERATORS) -> str | None:
    """Build the recorder if need be, and say why it cannot be used."""
    found = _loaded(source)
    return str(found) if isinstance(found, BuildError) else None


@functools.cache
def _loaded(source: Source) -> ctypes.PyDLL | BuildError:
    try:
        loaded = _load(_fetch(source))
        if loaded.kprof_layout_version() != _native.LAYOUT_VERSION:
            raise BuildError("it is of another version than the package's core", "Install kprof_trace again.")
        return loaded
    except BuildError as error:
        return BuildError(str(error), error.remedy)  # without the traceback, which holds the job's frames
    except (OSError, ValueError) as error:
        return BuildError(str(error), "Check CXX and KPROF_CXXFLAGS, and that the temporary folder (TMPDIR) has room.")


def _fetch(source: Source) -> bytes:
    name, unfit = _name(source), list[str]()
    for folder in cache.folders():
        try:
            built = cache.fetch(folder / name, functools.partial(_build, source))
        except cache.UnfitFolderError as error:
            unfit.append(str(error))
            continue
        if unfit:
            say(f"the {source.title} is kept in {folder}, and not in {unfit[0]}")
        return built
    raise BuildError(
        f"no folder can keep it: {', '.join(unfit)}",
        "Set XDG_CACHE_HOME to a folder that has room, and that only you can write to.",
    )


def _name(source: Source) -> str:
    sources = [_path(source), *sorted(path for pattern in _INCLUDED for path in _CORE.glob(pattern))]
    settings = (torch.__version__, torch.version.git_version, platform.machine(), platform.libc_ver(), _flags(source))
    digest = hashlib.sha256(b"".join([repr(settings).encode(), *map(Path.read_bytes, sources)])).hexdigest()
    return f"{source.name}-{digest[:20]}.so"


def _path(source: Source) -> Path:
    return _CORE / "torch" / f"{source.name}.cpp"


def _flags(source: Source) -> list[str]:
    """NDEBUG changes the layout of torch's classes, so it must be as torch had it."""
    libraries = _TORCH / "lib"
    of_cuda = "-DKPROF_CUDA", "-isystem", str(_CORE / "torch" / "allocations" / "without_cuda"), "-lc10_cuda"
    return [
        *("-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"),
        "-UNDEBUG" if torch.version.debug else "-DNDEBUG",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(of_cuda if source is ALLOCATIONS and torch.version.cuda else ()),
        *("-isystem", str(_TORCH / "include")),
        *(f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-ltorch_cpu", "-lc10"),
        *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()),  # Python has some of its symbols
        *shlex.split(os.environ.get("KPROF_CXXFLAGS", "")),
    ]


def _build(source: Source, scratch: Path, show_life: Callable[[], None]) -> bytes:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(compiler[0]):
        raise BuildError(f"there is no C++ compiler {compiler[0]!r}: install one, or set CXX")
    say(f"building the {source.title} for torch {torch.__version__}, once; this takes about {source.seconds} seconds")
    built, run = scratch / "recorder.so", functools.partial(_run, scratch, show_life)
    run("its build", [*compiler, str(_path(source)), "-o", str(built), f"-I{_CORE}", *_flags(source)])
    run("its self-check", [sys.executable, "-I", "-S", "-c", _CHECK, str(built)])
    return built.read_bytes()


def _run(scratch: Path, show_life: Callable[[], None], title: str, command: list[str]) -> None:
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        errors="replace",
        env=os.environ | {"TMPDIR": str(scratch)},
    ) as process:
        try:
            for _ in range(_TIMEOUT_SECONDS):
                show_life()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    said = process.communicate(timeout=1)[1]
                    break
            else:
                raise BuildError(f"{title} took more than {_TIMEOUT_SECONDS} s")
        finally:
            process.kill()
    if process.returncode:
        lines = said.splitlines() or [f"exit status {process.returncode}"]
        raise BuildError(
            f"{title} failed: {clipped(next((line for line in lines if 'error' in line), lines[-1]), 200)}"
        )


def _load(built: bytes) -> ctypes.PyDLL:
    """Load a copy that has no name. A mapped file that is later cut short, or replaced over NFS, raises SIGBUS."""
    if hasattr(os, "memfd_create"):
        with contextlib.suppress(OSError, AttributeError):
            # The loader knows a library by its path. So this stays open, lest another library be given its number,
            # and the look-up fails if an earlier one had it.
            copy = os.memfd_create("kprof_trace-recorder")
            with open(copy, "wb", closefd=False) as memory:
                memory.write(built)
            loaded = ctypes.PyDLL(f"{os.path.realpath('/proc/self')}/fd/{copy}")
            loaded["kprof_check"]
            return loaded
    with tempfile.NamedTemporaryFile(prefix="kprof_trace-recorder-", suffix=".so") as file:
        file.write(built)
        file.flush()
        return ctypes.PyDLL(file.name)
