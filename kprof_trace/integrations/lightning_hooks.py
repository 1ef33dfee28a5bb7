"""The hooks that both Lightning packages share. Each package accepts only subclasses of its own `Callback`."""

from __future__ import annotations

import re
from typing import Any

from kprof_trace.integrations.training import TrainingRecorder

# Lightning tells its profiler where these phases begin and end. It tells callbacks less, or later.
_ACTIONS = re.compile(
    r"\[\w+\]\.(train_dataloader_next)|\[Strategy\]\w+\.(training_step)|(save_checkpoint|optimizer_step)"
)
_PHASES = {
    "train_dataloader_next": "load batch",
    "training_step": "forward",
    "optimizer_step": "optimizer",  # of manual optimization
    "save_checkpoint": "checkpoint",
}


class LightningHooks(TrainingRecorder):
    _global_step = 0
    _is_in_optimizer = _ends_in_optimizer = False

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._start()
        if not self._is_recording:
            return
        self._global_step = trainer.global_step
        # With manual optimization, a training step contains the other phases too.
        phases = _PHASES if module.automatic_optimization else _PHASES | {"training_step": "training step"}
        start, stop = trainer.profiler.start, trainer.profiler.stop

        def phase_of(action: str) -> str:
            found = _ACTIONS.fullmatch(action)
            return phases[found[found.lastindex or 0]] if found else ""

        def start_action(action: str) -> None:
            start(action)
            if phase := phase_of(action):
                self._begin(phase, global_step=self._global_step)

        def stop_action(action: str) -> None:
            self._end(phase_of(action))
            stop(action)

        self._replace(trainer.profiler, "start", start_action)
        self._replace(trainer.profiler, "stop", stop_action)
        for optimizer in trainer.optimizers:
            if module.automatic_optimization and hasattr(optimizer, "_optimizer_step_pre_hooks"):
                self._undo.enter_context(optimizer.register_step_pre_hook(self._enter_optimizer))
                self._undo.enter_context(optimizer.register_step_post_hook(self._leave_optimizer))

    def on_before_backward(self, *_: Any) -> None:
        self._begin("backward", global_step=self._global_step)

    def on_after_backward(self, *_: Any) -> None:
        self._end("backward")

    # Lightning mostly runs the last forward and backward pass inside `optimizer.step`, and so inside torch's range for
    # that. Our range for the update must then end in there too, or the two would cross.

    def _enter_optimizer(self, *_: Any) -> None:
        self._is_in_optimizer = True

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        self._ends_in_optimizer = self._is_in_optimizer
        self._begin("optimizer", global_step=self._global_step)

    def _leave_optimizer(self, *_: Any) -> None:
        self._is_in_optimizer = False
        if self._ends_in_optimizer:
            self._end("optimizer")

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._end("optimizer")
        if trainer.global_step != self._global_step:
            self._global_step = trainer.global_step
            self._step()

    def on_validation_start(self, *_: Any) -> None:
        self._begin("evaluate")

    def on_validation_end(self, *_: Any) -> None:
        self._end("evaluate")

    def on_train_end(self, *_: Any) -> None:
        self.stop()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._stop(exception)
