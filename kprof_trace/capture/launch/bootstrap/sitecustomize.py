"""Starts the recording of a child of `kprof run --children`. Python imports this at start-up."""

import contextlib
import importlib
import os
import sys


def _start() -> None:
    # Hand over to the sitecustomize that this one hides, if there is one.
    folder, ours = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    try:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)
    with contextlib.suppress(ImportError):  # the child may be another Python, without this package
        from kprof_trace.capture.launch import children

        children.start_in_new_interpreter()


if __name__ == "sitecustomize":
    _start()
