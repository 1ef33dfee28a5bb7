"""With `modules=True`, records each call of a module under its path in its model.

Dynamo guards on hooks, and traces whatever replaces `Module.__call__`, so neither is used. `Module._call_impl` becomes
a descriptor instead. It gives a timed method to torch's own caller alone, and the plain one to anyone else.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import MethodType
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.fx
from torch.nn import Module

from kprof_trace._native import make_range
from kprof_trace.capture.collectors import calibration
from kprof_trace.capture.collectors.base import Collector, Data
from kprof_trace.capture.context import Context
from kprof_trace.capture.journal.base import Journal
from kprof_trace.capture.process import handlers
from kprof_trace.model.event_costs import EventCosts
from kprof_trace.model.fields import Field

if TYPE_CHECKING:
    from kprof_trace._native import Range

# The attributes under which wrappers keep a model. They are no part of its paths.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
_ATTRIBUTE = "_call_impl"
_TIMED_CALLS = 20
# Inside a compiled function, Dynamo is offered every Python frame. That rules out a context manager for this.
_set_frame_hook: Callable[[Any], Any] = torch._C._dynamo.eval_frame.set_eval_frame


class ModuleCollector(Collector):
    """It is the descriptor, and writes each call as an annotation."""

    provides = (Data.MODULES,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._known: dict[int, tuple[weakref.ref[Module], Range | None]] = {}
        self._models: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()
        self._is_open = False

    @staticmethod
    def is_attached() -> bool:
        return isinstance(vars(Module).get(_ATTRIBUTE), ModuleCollector)

    def start(self, journal: Journal) -> None:
        self.attach()

    def attach(self) -> None:
        with self.context.relying_on_torch("naming modules"):
            self._original, self._caller = vars(Module)[_ATTRIBUTE], Module._wrapped_call_impl.__code__
            for function in (ModuleCollector.__get__, _timed):
                _keep_from_dynamo(function)
            if not self._known:
                self._name_existing_models()
            self.context.add_costs(calibration.remembered("modules", self._measure))
            setattr(Module, _ATTRIBUTE, self)
            self._is_open = True

    def detach(self) -> None:
        self._is_open = False
        self._step_aside()

    def close(self) -> None:
        self.detach()
        self._known.clear()

    @contextlib.contextmanager
    def absent(self) -> Iterator[None]:
        """Dynamo looks into classes while it compiles, and must find what it would without us."""
        was_there = self._step_aside()
        try:
            yield
        finally:
            if was_there and self._is_open and vars(Module)[_ATTRIBUTE] is self._original:
                setattr(Module, _ATTRIBUTE, self)

    def _measure(self) -> EventCosts:
        """Time the descriptor on a class of ours, which has none of the job's hooks. A lock stands in for the range."""

        class Layer:
            def __call__(self) -> None:
                self.run()

            def run(self) -> None:
                pass

        def call() -> None:
            for _ in range(_TIMED_CALLS):
                layer()

        layer, plain, trial = Layer(), Layer.run, ModuleCollector(self.context)
        trial._original, trial._caller = plain, Layer.__call__.__code__
        trial._known[id(layer)] = cast(Any, (weakref.ref(layer), threading.Lock()))
        added = calibration.Stopwatch().added(call, lambda is_on: setattr(Layer, "run", trial if is_on else plain))
        return EventCosts(module_ns=added / _TIMED_CALLS + (self.context.event_costs.range_ns or 0))

    def _step_aside(self) -> bool:
        is_there = vars(Module).get(_ATTRIBUTE) is self
        if is_there:
            setattr(Module, _ATTRIBUTE, self._original)
        return is_there

    def __get__(self, module: Module | None, owner: type | None = None) -> Any:
        method = self._original.__get__(module, owner)
        if module is None or sys._getframe(1).f_code is not self._caller:
            return method
        known = self._known.get(id(module))
        if known is None or known[0]() is not module:
            compiler = _set_frame_hook(None)
            try:
                self._name_model(module)
                known = self._known[id(module)]
            except Exception as error:  # such as a module that is called before its __init__ has run
                handlers.reraise_if_the_jobs(error)
                return method
            finally:
                _set_frame_hook(compiler)
        return method if known[1] is None else MethodType(_timed, (known[1], method))

    def _name_existing_models(self) -> None:
        """A job may call a model's parts, or its `forward`, and never the model itself."""
        modules = [found for found in gc.get_objects() if issubclass(type(found), Module)]
        inner = {id(child) for module in modules for _, child in _children(module)}
        models = [module for module in modules if id(module) not in inner]
        for model in sorted(models, key=lambda model: -sum(1 for _ in _walk(model))):
            self._name_model(model)

    def _name_model(self, model: Module) -> None:
        """A module that is in several models keeps its first path."""
        parts = [(path, module) for path, module in _walk(model) if not self._is_known(module)]
        core = [module for path, module in _walk(model) if not path][-1]
        if self._is_known(core):  # only a wrapper is new
            self._known |= {id(module): (weakref.ref(module), self._known[id(core)][1]) for _, module in parts}
            return
        # A compiler's graph takes its parameters as inputs, and is no layer: its work is its calling module's.
        if issubclass(type(core), torch.fx.GraphModule) and not any(vars(part).get("_parameters") for _, part in parts):
            self._known |= {id(module): (weakref.ref(module), None) for _, module in parts}
            return
        title = self._title(core) if any(path for path, _ in parts) else type(core).__name__
        for path, module in parts:
            values = {Field.MODULE_CLASS.value: type(module).__name__} | ({Field.MODEL.value: title} if path else {})
            self._known[id(module)] = weakref.ref(module), make_range(path or title, values)

    def _is_known(self, module: Module) -> bool:
        return id(module) in self._known and self._known[id(module)][0]() is module

    def _title(self, model: Module) -> str:
        """Living models of one class are numbered."""
        name = type(model).__name__
        titles = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
        title = next(title for title in titles if title not in self._models)
        self._models[title] = model
        return title


def _timed(call: tuple[Range, Callable[..., Any]], /, *args: Any, **keywords: Any) -> Any:
    timed, method = call
    compiler = _set_frame_hook(None)  # a thread's first range runs Python code of ours
    try:
        timed.__enter__()
    finally:
        _set_frame_hook(compiler)
    try:
        return method(*args, **keywords)
    finally:
        timed.__exit__(None, None, None)


def _children(module: Module) -> list[tuple[str, Module]]:
    """This runs none of the job's code, as `named_children` might."""
    found = vars(module).get("_modules")
    return [(name, child) for name, child in found.items() if child is not None] if found else []


def _walk(model: Module) -> Iterator[tuple[str, Module]]:
    """Yield each module once, with its path. A wrapper has the path of what it wraps."""
    pending, seen = [("", model)], set()
    while pending:
        path, module = pending.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield path, module
            for name, child in reversed(_children(module)):
                is_wrapped = name in _WRAPPED or (name == "module" and issubclass(type(module), _PARALLEL))
                pending.append((path if is_wrapped else f"{path}.{name}".lstrip("."), child))


def _keep_from_dynamo(function: Callable[..., Any]) -> None:
    """Dynamo then skips its frames, and still compiles those that it calls."""
    hook: Any = torch._C._dynamo.eval_frame
    hook.set_code_exec_strategy(
        function.__code__, hook._FrameExecStrategy(hook._FrameAction.SKIP, hook._FrameAction.DEFAULT)
    )
