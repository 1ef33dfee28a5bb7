"""The environment in which a trial's writes go to a scratch folder. `_native/sandbox/overlay.h` says how."""

from __future__ import annotations

import getpass
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import _kprof_native

from kprof_trace.errors import TraceError

VARIABLE = "KPROF_SANDBOX"
_LIBRARY = Path(_kprof_native.__file__).with_name("_kprof_sandbox.so")
_PARTIAL_FOLDER = 0o1700
_NO_FILES = ("/dev", "/proc", "/sys")


def check() -> None:
    if not _LIBRARY.is_file():
        raise TraceError("trials need Linux, where what they write can be kept away from your files")


def variables(scratch: Path, folder: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Prepare a trial's `folder`, which is inside the `scratch` folder of all trials."""
    shadow, library = folder / "files", scratch / _LIBRARY.name
    shadow.mkdir()
    shadow.chmod(_PARTIAL_FOLDER)
    if not library.is_symlink():  # LD_PRELOAD cannot have a path with a space
        library.symlink_to(_LIBRARY)
    moved, left_alone = {}, [*_NO_FILES, str(scratch)]
    for variable, cache in _caches(environment).items():
        if cache.is_dir() and not Path.cwd().is_relative_to(cache.resolve()):
            left_alone += [os.path.abspath(cache), str(cache.resolve())]
        elif variable.isupper():
            moved[variable] = str(scratch / variable.lower())
    return moved | {
        VARIABLE: str(shadow),
        "KPROF_SANDBOX_OPEN": "\n".join(left_alone),
        "KPROF_SANDBOX_ENFORCE": "1",
        "LD_PRELOAD": ":".join(filter(None, [str(library), environment.get("LD_PRELOAD")])),
    }


def _caches(environment: Mapping[str, str]) -> dict[str, Path]:
    """Downloads and compiled code stay in their usual places, or, if there are none yet, are shared by all trials.

    The rest of ~/.cache is contained, since some projects keep their checkpoints there.
    """
    home = Path(os.path.expanduser("~"))
    cache = Path(environment.get("XDG_CACHE_HOME") or home / ".cache")
    hub = Path(environment.get("HF_HOME") or cache / "huggingface")
    usual = {
        "HF_HUB_CACHE": hub / "hub",
        "HF_DATASETS_CACHE": hub / "datasets",
        "HF_XET_CACHE": hub / "xet",
        "TORCH_HOME": cache / "torch",
        "TORCH_EXTENSIONS_DIR": cache / "torch_extensions",
        "TORCHINDUCTOR_CACHE_DIR": Path(tempfile.gettempdir(), f"torchinductor_{_user()}"),
        "CUDA_CACHE_PATH": home / ".nv" / "ComputeCache",
        "triton": home / ".triton",
        "kprof": cache / "kprof_trace",
    }
    return {name: Path(environment.get(name) or path) for name, path in usual.items()}


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name, and Inductor then does the same
        return f"uid_{os.getuid()}"
