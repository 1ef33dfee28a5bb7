"""Lets kernels be launched without waiting for them."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from kprof_trace.tuning.agent.source import statement_replaced_by
from kprof_trace.tuning.edits import Edit
from kprof_trace.tuning.fixes.fix import Fix

_VARIABLES = ("CUDA_LAUNCH_BLOCKING", "HIP_LAUNCH_BLOCKING", "AMD_SERIALIZE_KERNEL")


class AsyncLaunch(Fix):
    id = "async-launch"
    title = "Launch kernels without waiting for them"
    does_nothing = "no variable makes launches block"
    needs_gpu = True

    def at_start(self) -> None:
        """The variable stays in `os.environ`, so that the processes that a launcher starts can name it too."""
        for name in _VARIABLES:
            if os.environ.get(name, "0") != "0":
                os.putenv(name, "0")
                self.edits.append(Edit(f"unset {name}"))
        self.patches.wrap(os, "putenv", self._put)

    def _put(self, original: Callable[..., None], key: Any, value: Any) -> None:
        if (name := os.fsdecode(key)) in _VARIABLES and os.fsdecode(value) != "0":
            code, value = f'os.environ["{name}"] = "0"', "0"
            self.edits.append(statement_replaced_by(code, containing=name) or Edit(code))
        original(key, value)
