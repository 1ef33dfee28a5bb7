"""`ops`, `mirror`, `live` and `only`: collects each operator's values, and what is done with it while the job waits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kprof_trace.capture.collectors.base import Collector, Converter, Data
from kprof_trace.capture.collectors.torch.native import build
from kprof_trace.capture.collectors.torch.native.values import OperatorValues
from kprof_trace.capture.context import Stop
from kprof_trace.capture.journal.base import Journal
from kprof_trace.capture.options import RecordOptions
from kprof_trace.errors import RecordingError
from kprof_trace.model.reasons import Reason

if TYPE_CHECKING:
    from kprof_trace.capture.collectors.torch.inspection import Inspection


class OperatorLogCollector(Collector):
    provides, if_unavailable = (Data.OPERATOR_VALUES,), Reason.NO_NATIVE_RECORDER
    values: OperatorValues | None = None
    _inspection: Inspection | None = None

    @classmethod
    def unavailable(cls, options: RecordOptions) -> str | None:
        if (obstacle := build.obstacle()) and options.watches_operators:
            raise RecordingError(f"mirror, live and only need our recorder, which cannot be used, because {obstacle}")
        return obstacle

    def start(self, journal: Journal) -> None:
        self.values = OperatorValues(self.context)
        if self.context.options.watches_operators:
            from kprof_trace.capture.collectors.torch import inspection

            self._inspection = inspection.Inspection(self.context, self.values)

    def stop(self, why: Stop) -> None:
        if why.is_last and self._inspection:
            self._inspection.finish()
        if why.is_last and self.values:
            self.values.stop()

    def can_be_cut(self, *, between_steps: bool) -> bool:
        return False

    def drain(self) -> Converter:
        assert self.values
        if (inspection := self._inspection) is None:
            return self.values.take()
        add_values = self.values.take(inspection.take())
        return lambda events: inspection.restricted(add_values(events))

    def close(self) -> None:
        if self._inspection:
            self._inspection.close()
        if self.values:
            self.values.close()
