"""Starts what `kprof` asks of a new process: a recording, fixes or a trial. Python imports this at start-up."""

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
    modules = ["tuning.agent.start"] * ("KPROF_TRIAL" in os.environ)
    if "KPROF_INVITATION" in os.environ or "KPROF_PLAN" in os.environ:
        modules.append("capture.launch.spawns" if "KPROF_INVITATION" in os.environ else "capture.launch.children")
    with contextlib.suppress(ImportError):  # the child may be another Python, without this package
        for module in modules:
            importlib.import_module(f"kprof_trace.{module}").start_in_new_interpreter()


if __name__ == "sitecustomize":
    _start()
