"""Records torch: with one engine or the other, and with what both need beside them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from kprof_trace.capture.session.options import RecordOptions
from kprof_trace.capture.session.source import Context, Source, Stop
from kprof_trace.capture.torch import engines, kineto_source
from kprof_trace.capture.torch.compilations import CompilerWatch
from kprof_trace.capture.torch.inductor_kernels import InductorKernels
from kprof_trace.capture.torch.kineto_source import KinetoSource
from kprof_trace.capture.torch.modules import ModuleCalls
from kprof_trace.capture.torch.native.operators import NativeOperators
from kprof_trace.capture.torch.native.values import OperatorValues
from kprof_trace.model.part import Part, concat
from kprof_trace.model.reasons import Reason

if TYPE_CHECKING:
    from kprof_trace.capture.torch.inspection import Inspection


def create(context: Context) -> Source:
    return TorchSource(context)


def check(options: RecordOptions, may_use_kineto: bool) -> None:
    """Raise RecordingError if the engine that was asked for cannot be had, or another profiler is in Kineto's way."""
    if options.watches_operators:
        engines.recorder(options)
    has_native = engines.wants_native(options) and not isinstance(engines.recorder(options), str)
    if may_use_kineto and not has_native:
        kineto_source.refuse_nesting()


class TorchSource(Source):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        options = context.options
        found = engines.recorder(options) if engines.wants_native(options) or options.ops else None
        if isinstance(found, str):
            context.ledger.add(Reason.NO_NATIVE_RECORDER, detail=found)
        self._library = None if isinstance(found, str) else found
        self._is_native = self._library is not None and engines.wants_native(options)
        self._kineto = KinetoSource(context, devices_only=self._is_native)
        self._operators: NativeOperators | None = None
        self._values: OperatorValues | None = None
        self._inspection: Inspection | None = None
        self._is_last = False
        self._compiler: CompilerWatch | None = None
        self._closing = contextlib.ExitStack()

    def warm_up(self) -> None:
        self._kineto.warm_up()

    def start(self) -> None:
        if self._compiler is None:
            self._attach()
        self._kineto.start()

    def _attach(self) -> None:
        """Scopes come first, since the names for compiled kernels are made with them."""
        context, modules, library = self.context, None, self._library
        try:
            if context.options.modules:
                modules = self._closing.enter_context(contextlib.closing(ModuleCalls()))
        except (AttributeError, KeyError) as error:
            context.ledger.add(Reason.TORCH_FEATURE_MISSING, detail=f"naming modules ({error})")
        self._compiler = CompilerWatch(context, modules.absent if modules else contextlib.nullcontext)
        self._closing.callback(self._compiler.close)
        if library and self._is_native:
            self._operators = self._closing.enter_context(contextlib.closing(NativeOperators(context, library)))
        if library and context.options.ops:
            self._values = self._closing.enter_context(contextlib.closing(OperatorValues(context, library)))
        self._closing.callback(InductorKernels(context, self._values).close)
        if library and self._values and context.options.watches_operators:
            from kprof_trace.capture.torch import inspection

            self._inspection = inspection.Inspection(context, library, self._values)
            self._closing.callback(self._inspection.close)

    def can_stop(self) -> bool:
        return self._kineto.can_stop()

    def would_harm_by_stopping(self) -> bool:
        return self._kineto.would_harm_by_stopping()

    def stop(self, why: Stop) -> None:
        for thread in threading.enumerate():
            self.context.name_thread(thread)
        self._is_last = why.is_last
        if self._inspection and why.is_last:
            self._inspection.close()
        self._kineto.stop(why)
        if self._operators:
            self._operators.stop(why)
        if self._values and why.is_last:
            self._values.close()

    def take(self) -> Callable[[], Part]:
        from_kineto, own = self._kineto.take(), self._operators.read() if self._operators else None
        self.outlasting = self._operators.outlasting if self._operators else Part()
        inspected = self._inspection.take(self._is_last) if self._inspection else None
        add_values = self._values.take(inspected) if self._values else None

        def convert() -> Part:
            part = from_kineto()
            if own is not None:
                part = concat([own, part]) if len(part.events) else own
            part = self._compiler.describe(part) if self._compiler else part
            part = add_values(part) if add_values else part
            return self._inspection.restricted(part) if self._inspection else part

        return convert

    def has_much_to_convert(self) -> bool:
        return self._kineto.has_much_to_convert()

    def close(self) -> None:
        self._closing.close()
        self._kineto.close()

    def abandon(self) -> None:
        self._closing.close()
        self._kineto.abandon()
