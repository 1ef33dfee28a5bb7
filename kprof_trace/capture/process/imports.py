"""Calls back once a module has been imported, without importing it."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable
from types import ModuleType

import wrapt

from kprof_trace.capture.process import handlers

# wrapt cannot take a hook back. So it gets one for each module, and that serves whoever is still waiting.
_waiting: dict[str, list[Callable[[], object]]] = {}


class ImportWatcher:
    def __init__(self) -> None:
        self._watched: list[tuple[str, Callable[[], object]]] = []

    def when_imported(self, name: str, callback: Callable[[], object]) -> None:
        if sys.modules.get(name) is not None:
            importlib.import_module(name)  # this waits if another thread is still importing it
            callback()
            return
        has_hook = name in _waiting
        _waiting.setdefault(name, []).append(callback)
        self._watched.append((name, callback))
        if not has_hook:
            wrapt.register_post_import_hook(_on_import, name)

    def close(self) -> None:
        while self._watched:
            name, callback = self._watched.pop()
            with contextlib.suppress(KeyError, ValueError):  # it has been called
                _waiting[name].remove(callback)


def _on_import(module: ModuleType) -> None:
    # Its code has run. Until it is marked as initialised, a thread that a callback waits for would block importing it.
    module.__spec__._initializing = False  # type: ignore[union-attr]
    for callback in _waiting.pop(module.__name__, ()):
        try:
            callback()
        except Exception as error:  # this is the job's own import statement, and it must succeed
            handlers.reraise_if_the_jobs(error)
