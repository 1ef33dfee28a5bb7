"""Parses the names of Python frames. Profilers write "path(line): function", with the import path left off."""

from __future__ import annotations

import os
import re
import sys

_FRAME = re.compile(r"(.+)\((\d+)\): (.*)", re.DOTALL)
_MODULE = "nn.Module: "
_PACKAGES = "torch|functorch|torchgen|triton|numpy|tinygrad|kprof_trace|wrapt|sympy"
_STANDARD = "|".join(sorted(sys.stdlib_module_names))
# Matches the start of a library file's full or shortened path. It is left as text because it is slow to compile.
_LIBRARY_FILE = (
    rf"<(?!stdin|ipython-input)|({_PACKAGES}|{_STANDARD})(/|\.py$)|.*/(site|dist)-packages/({_PACKAGES})/"
    r"|.*/lib/python3\.\d+/(?!site-packages|dist-packages)|.*torchinductor_|.*\bc[a-z2-7]{51}\.py$"
)


def library_folders() -> list[str]:
    """Return the folders of the runtimes that this process has imported."""
    packages = (getattr(sys.modules.get(name), "__file__", None) for name in _PACKAGES.split("|"))
    return [os.path.join(os.path.dirname(file), "") for file in packages if file]


def libraries_here() -> re.Pattern[str]:
    """Return a pattern for the full paths of this process's library files, wherever they are installed."""
    folders = map(re.escape, library_folders())
    return re.compile("|".join([_LIBRARY_FILE, r".*/(site|dist)-packages/cuda/", *folders]))  # we use its bindings


def is_user_code(frame: str) -> bool:
    """Return whether a frame is in user code. A model's code counts as that, whichever package it is in."""
    found = _FRAME.fullmatch(frame)
    return found is not None and not re.match(_LIBRARY_FILE, found[1].replace("\\", "/"))


def is_built_in(frame: str) -> bool:
    """Return whether a frame is a call of a function in C, in which no bytecode runs."""
    return frame.startswith("<built-in ")


def innermost_user_frame(stack: str) -> str:
    """Return the innermost frame of user code. `stack` has frames joined by semicolons, innermost first."""
    return next(filter(is_user_code, stack.split(";")), "")


def function_of(frame: str) -> str:
    found = _FRAME.fullmatch(frame)
    return found[3] if found else frame


def module_of(frame: str) -> str:
    """Return the instance that a frame runs, such as "Linear_3", or the empty text."""
    return frame.removeprefix(_MODULE) if frame.startswith(_MODULE) else ""


def short_path(path: str) -> str:
    """Leave off this process's import path, as torch does in its frames."""
    folders = [os.path.join(os.path.abspath(folder), "") for folder in sys.path if isinstance(folder, str)]
    return path.removeprefix(max(filter(path.startswith, folders), key=len, default=""))
