"""A callback for Transformers' `Trainer`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from accelerate import Accelerator
from transformers import Trainer, TrainerCallback

from kprof_trace.integrations.training import TrainingRecorder

__all__ = ["KprofCallback"]

# Callbacks are not told of these phases. Hooks on the model would be, but torch.compile would trace them.
_PHASES = (
    (Trainer, "get_batch_samples", "load batch"),
    (Accelerator, "backward", "backward"),
    (Accelerator, "clip_grad_norm_", "clip gradients"),
    (Trainer, "evaluate", "evaluate"),
    (Trainer, "_save_checkpoint", "checkpoint"),
)


class KprofCallback(TrainingRecorder, TrainerCallback):  # type: ignore[misc]
    """Records `train()`, with one step for each update of the weights. It takes the arguments of `record`."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._start()
        for owner, method, phase in _PHASES:
            if self._is_recording and hasattr(owner, method):
                self._replace(owner, method, self._as_phase(phase, getattr(owner, method)))

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._begin("forward", global_step=state.global_step)

    on_substep_end = on_step_begin

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._end("forward")
        self._begin("optimizer")

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._end("forward", "optimizer")
        self._step()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.stop()

    def _as_phase(self, phase: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def in_range(*arguments: Any, **keywords: Any) -> Any:
            self._end("forward")
            self._begin(phase)
            try:
                return method(*arguments, **keywords)
            finally:
                self._end(phase)

        return in_range
