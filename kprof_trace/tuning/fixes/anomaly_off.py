"""Turns off autograd's anomaly detection."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kprof_trace.tuning.agent.source import Call, users_place
from kprof_trace.tuning.edits import Edit
from kprof_trace.tuning.fixes.fix import Fix

_OFF = "torch.autograd.set_detect_anomaly(False)"


class AnomalyOff(Fix):
    id = "anomaly-off"
    title = "Turn off anomaly detection"
    does_nothing = "it is off already"

    def on_torch(self) -> None:
        import torch

        self._places: set[object] = set()
        self.patches.wrap(torch, "set_anomaly_enabled", self._set)

    def _set(self, original: Callable[..., None], is_on: bool, *_: Any) -> None:
        from torch import autograd

        if is_on and (place := users_place()) not in self._places:
            self._places.add(place)
            if call := Call.running(autograd.set_detect_anomaly, autograd.detect_anomaly):
                self.edits.append(call.replaced_by(_OFF))
            elif trainer := Call.with_keyword("detect_anomaly"):  # Lightning's
                self.edits += trainer.with_keywords({"detect_anomaly": False}, {})
            else:
                self.edits.append(Edit(f"{_OFF}  # and wherever a configuration has detect_anomaly"))
        original(False)
