"""Makes each C++ kernel that Inductor generated show as a slice of its own, with no recompile.

A compiled graph calls its kernels through the globals of a generated module, so replacing those
reaches models that were compiled long before. Triton kernels record themselves.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from kprof_trace.capture.process.imports import ImportWatcher
from kprof_trace.capture.process.patches import Patches
from kprof_trace.capture.session.source import Context
from kprof_trace.model.reasons import Reason

_CACHE_MODULE = "torch._inductor.codecache"
_GENERATED_PREFIX = "torch._inductor.runtime.compile_tasks."
_DEFINITION = re.compile(
    r"^(cpp_\w+) = async_compile\.cpp_pybinding\(\[(.*?)\], r?'''(.*?)'''", re.MULTILINE | re.DOTALL
)
_GEMM_DEPTH = re.compile(r"constexpr int64_t K = (\d+);")
_GEMM_OUTPUTS = re.compile(r"\bY\d*\b")


class InductorKernels:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._patches, self._imports = Patches(), ImportWatcher()
        self._seen: set[int] = set()
        self._imports.when_imported(_CACHE_MODULE, lambda: self._guarded(self._attach))

    def close(self) -> None:
        self._imports.close()
        self._patches.undo()

    def _guarded(self, action: Callable[..., None], *arguments: Any) -> None:
        try:
            action(*arguments)
        except Exception as error:
            self._context.ledger.add(Reason.TORCH_FEATURE_MISSING, detail=f"naming compiled kernels ({error})")

    def _attach(self) -> None:
        cache = sys.modules[_CACHE_MODULE].PyCodeCache
        # The cache's list can be cleared while its modules are still in use.
        imported = [module for name, module in list(sys.modules.items()) if name.startswith(_GENERATED_PREFIX)]
        for module in [*cache.modules, *imported]:
            self._name_kernels(module)
        self._patches.wrap(cache, "load_by_key_path", self._on_load)

    def _on_load(self, original: Callable[..., ModuleType], *arguments: Any, **keywords: Any) -> ModuleType:
        module = original(*arguments, **keywords)
        self._guarded(self._name_kernels, module)
        return module

    def _name_kernels(self, module: ModuleType) -> None:
        kernels = {name: value for name, value in vars(module).items() if name.startswith("cpp_") and callable(value)}
        if not kernels or id(module) in self._seen:
            return
        self._seen.add(id(module))
        try:
            with open(module.__file__ or "", encoding="utf-8") as file:
                definitions = {name: rest for name, *rest in _DEFINITION.findall(file.read())}
        except OSError:
            definitions = {}
        for name, kernel in kernels.items():
            self._patches.set(module, name, _recorded(name, kernel, *definitions.get(name, ("", ""))))


def _recorded(name: str, kernel: Callable[..., Any], types: str, source: str) -> Callable[..., Any]:
    record = torch._C._profiler._RecordFunctionFast
    written = [index for index, kind in enumerate(types.split(",")) if "*" in kind and "const" not in kind]
    facts = {"written inputs": ",".join(map(str, written))}
    # In a GEMM template every element of Y is a dot product of length K, whatever the batch and shape.
    depth = _GEMM_DEPTH.search(source)
    signature = source[source.rfind('extern "C"') :].partition(")")[0].split(",")
    outputs = [index for index, parameter in enumerate(signature) if _GEMM_OUTPUTS.search(parameter)] or written[:1]

    def run(*arguments: Any) -> Any:
        values: dict[str, Any] = facts
        if depth and outputs and outputs[-1] < len(arguments) and isinstance(arguments[outputs[-1]], torch.Tensor):
            values = facts | {"kernel_flop": 2 * int(depth[1]) * sum(arguments[index].numel() for index in outputs)}
        with record(name, arguments, values):
            return kernel(*arguments)

    return run
