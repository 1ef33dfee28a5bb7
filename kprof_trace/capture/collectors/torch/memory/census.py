"""Finds the job's parameters, gradients and optimizer state. It keeps none of them alive."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from kprof_trace.capture.process.patches import Patches
from kprof_trace.capture.process.uncompiled import nothing, when_compiled
from kprof_trace.model.memory import Use

Held = Iterable[tuple[object, Use]]  # what is no tensor is passed over


class Census:
    """The heap is searched once. Later models and optimizers are met as they are made, and a model's parameters are
    told of at once, since a job with no steps may drop it before the next count.
    """

    def __init__(self, tell: Callable[[Callable[[], Held]], None]) -> None:
        self._tell, self._patches, self._has_news = tell, Patches(), False
        self._owners: weakref.WeakValueDictionary[int, Module | Optimizer] = weakref.WeakValueDictionary()
        register = torch.nn.modules.module.register_module_parameter_registration_hook
        self._hook = register(when_compiled(nothing)(lambda module, _, tensor: self._meet(module, tensor)))
        for owner, method in (
            (Module, "_apply"),  # to(), cuda() and the like
            (Module, "__setstate__"),  # a copy, or a model that was unpickled
            (Optimizer, "add_param_group"),
            (Optimizer, "__setstate__"),
        ):
            self._patches.wrap(owner, method, self._after)

    def close(self) -> None:
        self._hook.remove()
        self._patches.undo()

    def search_heap(self) -> Held:
        """Return every tensor that Python knows of, and its gradient."""
        tensors = []
        for found in gc.get_objects():
            if issubclass(type(found), Tensor):
                tensors.append(found)
            elif issubclass(type(found), Module | Optimizer):
                self._owners[id(found)] = found
        return [(one, Use.UNDECIDED) for tensor in tensors for one in (tensor, _gradient(tensor))]

    def count(self) -> Held:
        return [pair for reference in self._owners.valuerefs() for pair in _held_by(reference())]

    def take_news(self) -> bool:
        """Return whether a model or an optimizer was made or moved since the last call."""
        has_news, self._has_news = self._has_news, False
        return has_news

    def _after(self, original: Any, *args: Any, **keywords: Any) -> Any:
        result = original(*args, **keywords)
        if not torch.compiler.is_compiling():
            self._meet(original.__self__)
        return result

    def _meet(self, owner: Module | Optimizer, new: Tensor | None = None) -> None:
        self._owners[id(owner)] = owner
        self._has_news |= new is not None or isinstance(owner, Optimizer) or bool(vars(owner).get("_parameters"))
        if isinstance(owner, Module):
            self._tell(lambda: _held_by(owner) if new is None else [(new, Use.PARAMETERS)])


def _held_by(owner: Module | Optimizer | None) -> Iterator[tuple[object, Use]]:
    """This reads attributes directly, so that it runs none of the job's code."""
    attributes = {} if owner is None else vars(owner)
    parameters = [*attributes.get("_parameters", {}).values()]
    if isinstance(owner, Optimizer):
        parameters += [tensor for group in attributes.get("param_groups", ()) for tensor in group["params"]]
        yield from ((tensor, Use.OPTIMIZER) for tensor in _leaves(attributes.get("state")))
    for tensor in parameters:
        yield tensor, Use.PARAMETERS
        yield _gradient(tensor), Use.GRADIENTS


def _gradient(tensor: Tensor | None) -> Tensor | None:
    return tensor.grad if tensor is not None and tensor.is_leaf else None


def _leaves(value: object, depth: int = 4) -> Iterator[object]:
    if depth and isinstance(value, dict | list | tuple):
        for item in list(value.values() if isinstance(value, dict) else value):
            yield from _leaves(item, depth - 1)
    else:
        yield value


def plain_tensors(held: Held) -> Iterator[tuple[Tensor, Use]]:
    """A subclass such as DTensor has its memory in the tensors that it wraps."""
    for tensor, use in held:
        if not isinstance(tensor, Tensor):
            continue
        if hasattr(type(tensor), "__tensor_flatten__"):
            names = tensor.__tensor_flatten__()[0]  # type: ignore[attr-defined]
            yield from plain_tensors((getattr(tensor, name), use) for name in names)
        else:
            yield tensor, use
