"""Calls back before the process ends or is replaced, by any of the ways that Python offers."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from kprof_trace.capture.process.patches import Patches

_ABRUPT = ("_exit", "execv", "execve")  # the other forms of exec call these


class Exits:
    def __init__(
        self,
        at_exit: Callable[[], None],
        at_abrupt_exit: Callable[[str], None],
        on_status: Callable[[object], None],
    ) -> None:
        """The second callback gets the name of the function that the job called, such as `os._exit`.

        The third gets the status that the job asks to exit with. It may yet catch that, and go on.
        """
        self._at_exit, self._at_abrupt_exit, self._on_status = at_exit, at_abrupt_exit, on_status
        self._patches = Patches()
        self._pid = 0  # while this is open

    def open(self) -> None:
        self._pid = os.getpid()
        atexit.register(self._on_exit)
        for name in _ABRUPT:
            self._patches.set(os, name, self._wrapped(getattr(os, name), name))
        self._patches.wrap(sys, "exit", self._exit)

    def close(self) -> None:
        self._pid = 0
        atexit.unregister(self._on_exit)
        self._patches.undo()

    def _on_exit(self) -> None:
        if self._pid == os.getpid():
            self._at_exit()

    def _exit(self, original: Callable[..., Any], *arguments: Any) -> Any:
        if self._pid == os.getpid() and arguments:
            self._on_status(arguments[0])
        return original(*arguments)

    def _wrapped(self, original: Callable[..., Any], name: str) -> Callable[..., Any]:
        @functools.wraps(original)
        def leave(*arguments: Any, **keywords: Any) -> Any:
            try:
                if self._pid == os.getpid():
                    if name == "_exit" and arguments:
                        self._on_status(arguments[0])
                    self._at_abrupt_exit(f"os.{name}")
            finally:
                result = original(*arguments, **keywords)
            return result

        leave.__module__ = "os"  # where pickle will look for it
        return leave
