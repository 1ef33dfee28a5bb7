"""Calls back once a module has been imported, without importing it."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher:
    """A finder that lets the others find a module, and steps in after it has run."""

    def __init__(self) -> None:
        self._callbacks: dict[str, list[Callable[[], None]]] = {}
        self._ready: list[Callable[[], None]] = []
        self._nesting = threading.local()

    def when_imported(self, name: str, callback: Callable[[], None]) -> None:
        if sys.modules.get(name) is not None:
            callback()
            return
        self._callbacks.setdefault(name, []).append(callback)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def close(self) -> None:
        self._callbacks.clear()
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._callbacks or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, found), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def run(self, loader: Any, module: ModuleType, name: str) -> None:
        """Callbacks wait for the outermost watched import, so that none sees half of a package."""
        self._nesting.depth = getattr(self._nesting, "depth", 0) + 1
        try:
            loader.exec_module(module)
        finally:
            self._nesting.depth -= 1
        self._ready += self._callbacks.pop(name, [])
        while self._ready and not self._nesting.depth:
            with contextlib.suppress(Exception):  # this is the job's own import statement, and it must succeed
                self._ready.pop()()


class _Loader:
    def __init__(self, loader: Any, watcher: ImportWatcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._watcher.run(self._loader, module, module.__spec__.name)
