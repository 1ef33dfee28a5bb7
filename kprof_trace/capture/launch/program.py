"""Runs a script or a module in this process, just as `python` would."""

from __future__ import annotations

import builtins
import io
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import BuiltinImporter, FrozenImporter, PathFinder, SourceFileLoader
from types import ModuleType, TracebackType
from typing import Any

from kprof_trace.errors import file_error

_run_as_main: Any = getattr(runpy, "_run_module_as_main")  # what the interpreter itself calls for -m  # noqa: B009


def prepare(target: str, is_module: bool, arguments: list[str]) -> Callable[[], None]:
    """Check that there is something to run, and return the function that runs it."""
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    path = os.path.abspath(target)
    start: Callable[[], object]
    if is_module:
        first_entry, start = os.getcwd(), lambda: _run_as_main(target)
    elif pkgutil.get_importer(path) is not None:  # a folder or a zip file
        first_entry, start = path, lambda: _run_as_main("__main__", False)
    else:
        try:
            with io.open_code(path) as file:
                source = file.read()
        except OSError as error:
            raise file_error(target, "be run", error) from None
        vars(main).update(__file__=path, __loader__=SourceFileLoader("__main__", path))
        if sys.version_info < (3, 15):
            vars(main).update(__cached__=None)
        first_entry = os.path.dirname(os.path.realpath(path))
        start = lambda: exec(compile(source, path, "exec", dont_inherit=True), vars(main))  # noqa: E731

    def run() -> None:
        sys.argv = ["-m" if is_module else target, *arguments]
        if not sys.flags.safe_path:
            sys.path[0] = first_entry
            _forget_shadowed_modules(first_entry)
        sys.modules["__main__"] = main
        try:
            start()
        except (Exception, KeyboardInterrupt):
            _hide_our_frames()
            raise

    return run


def _forget_shadowed_modules(folder: str) -> None:
    """Let the program import its own `secrets.py`, say, though we have loaded the standard one. We keep using that."""
    loaded = list(sys.modules)  # in order, and the interpreter's own start-up ends with `site`
    ours = loaded[loaded.index("site" if "site" in loaded else "__main__") + 1 :]
    shadowed = {name for name in ours if "." not in name and _is_found_first_in(folder, name)} - {"__main__"}
    for name in ours:
        if name.partition(".")[0] in shadowed:
            del sys.modules[name]


def _is_found_first_in(folder: str, name: str) -> bool:
    if BuiltinImporter.find_spec(name) or FrozenImporter.find_spec(name):
        return False
    spec = PathFinder.find_spec(name, [folder])
    return spec is not None and spec.origin not in (None, getattr(sys.modules[name], "__file__", None))


def _hide_our_frames() -> None:
    """Leave the exception to the interpreter, which sets the exit status, but print it as if we were not there."""
    hook = sys.excepthook

    def print_from_the_job(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        entry = frames
        while entry is not None:
            if entry.tb_frame.f_code.co_filename == __file__:
                frames = entry.tb_next
            entry = entry.tb_next
        hook(kind, error.with_traceback(frames), frames)

    sys.excepthook = print_from_the_job
