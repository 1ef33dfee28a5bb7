"""Finds the job's models: the outermost modules with parameters that it calls.

`Module.__call__` defers to the attribute `_compiled_call_impl` if that is set, which is how `Module.compile` works. On
the class it shows us every call, and on a model that model's calls. Unlike a hook, it is never traced by torch.compile,
and is left out when a model is saved or copied.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from kprof_trace.capture.process.patches import Patches
from kprof_trace.tuning.agent.source import SetUp, way_to_submodule

_SLOT = "_compiled_call_impl"
_MOST_CALLS = 200  # of the models found so far, after which no more are looked for


class Model:
    def __init__(self, module: Any) -> None:
        self.module, self.size = module, sum(one.numel() for one in module.parameters())
        self.set_up = SetUp(module)
        self.is_compiled = any("_orig_mod" in one._modules or vars(one).get(_SLOT) for one in self.parts)
        self.call: Callable[..., Any] = module._call_impl  # a fix may replace it

    def code_of(self, submodule: str = "") -> str:
        """Return the expression for the model, or for a part of it, at the place of `set_up`."""
        return self.set_up.model + way_to_submodule(submodule)

    @property
    def parts(self) -> list[Any]:
        return list(self.module.modules())

    @property
    def has_convolutions(self) -> bool:
        from torch import nn

        return any(isinstance(one, nn.Conv2d | nn.ConvTranspose2d) for one in self.parts)


class Models:
    def __init__(self, on_found: Callable[[Model], None], on_return: Callable[[Model, Any], None]) -> None:
        self.found: list[Model] = []
        self.has_autocast = False
        self._on_found, self._on_return = on_found, on_return
        self._patches, self._known, self._depth, self._calls = Patches(), set[int](), 0, 0

    def watch(self) -> None:
        from torch import nn

        def first_call(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
            return self._meet(module, module._call_impl)(*arguments, **keywords)

        def compile_in_place(original: Any, *arguments: Any, **keywords: Any) -> None:
            original(*arguments, **keywords)
            module, compiled = original.__self__, vars(original.__self__)[_SLOT]
            vars(module)[_SLOT] = lambda *given, **named: self._meet(module, compiled)(*given, **named)

        self._patches.set(nn.Module, _SLOT, first_call)
        self._patches.wrap(nn.Module, "compile", compile_in_place)

    def stop_looking(self) -> None:
        self._patches.undo()

    def _meet(self, module: Any, call: Callable[..., Any]) -> Callable[..., Any]:
        """Return what to call in the place of `call`."""
        import torch

        if self._depth or id(module) in self._known or torch.compiler.is_compiling():
            return call
        if torch.utils.data.get_worker_info() is not None:
            self.stop_looking()
            return call
        parameters = list(module.parameters())
        if not parameters:
            return call
        if any(map(torch.nn.parameter.is_lazy, parameters)):  # it is met again once it has its shapes
            return functools.partial(self._inside, call)
        model = Model(module)
        model.call = call
        self.found.append(model)
        self._known.update(map(id, model.parts))
        self.has_autocast |= torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
        self._on_found(model)
        vars(module)[_SLOT] = run = functools.partial(self._run, model)
        return run

    def _inside(self, call: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        self._depth += 1
        try:
            return call(*arguments, **keywords)
        finally:
            self._depth -= 1

    def _run(self, model: Model, /, *arguments: Any, **keywords: Any) -> Any:
        output = self._inside(model.call, *arguments, **keywords)
        self._calls += 1
        if self._calls == _MOST_CALLS:
            self.stop_looking()
        if not self._depth:
            self._on_return(model, output)
        return output
