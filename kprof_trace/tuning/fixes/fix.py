"""The interface of a fix: when it is worth a trial, how it is applied to a running job, and what to write instead."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from kprof_trace.capture.process.imports import ImportWatcher
from kprof_trace.capture.process.patches import Patches
from kprof_trace.tuning.agent.models import Model
from kprof_trace.tuning.agent.source import Call, SetUp
from kprof_trace.tuning.edits import Edit
from kprof_trace.tuning.protocol import Facts


class Fix:
    """A subclass overrides the moments at which it acts, and adds to `edits` whenever it changes something.

    It must change only what its edits would, so that pasting them gains what the trial did. It imports torch in its
    methods, since it is loaded before the job has chosen its environment.
    """

    id: ClassVar[str]  # stable, and listed in docs/tune.md
    title: ClassVar[str]
    does_nothing: ClassVar[str] = "it found nothing to change"  # why it may have no edits
    takes_number: ClassVar[bool] = False
    needs_gpu: ClassVar[bool] = False
    lowers_precision: ClassVar[bool] = False
    changes_random_stream: ClassVar[bool] = False
    compiles: ClassVar[bool] = False
    replaces: ClassVar[tuple[str, ...]] = ()  # fixes that are dropped if this one is kept

    def __init__(self, number: int | None) -> None:
        self.number = number
        self.edits: list[Edit] = []
        self.patches = Patches()

    @classmethod
    def is_promising(cls, job: Facts) -> bool:
        """Whether to try it though no finding asks for it."""
        return False

    @classmethod
    def choose_number(cls, job: Facts, share: float | None) -> int | None:
        """`share` is the part of a step that its finding would save."""
        return None

    @classmethod
    def reachable_share(cls, job: Facts, share: float, number: int | None) -> float:
        """Return the part of a step that it is predicted to save with this number."""
        return share

    def at_start(self) -> None:
        """Python is starting."""

    def on_torch(self) -> None:
        """The job has imported torch."""

    def before_loop(self, set_up: SetUp) -> None:
        """The job is about to call its first model."""

    def on_model(self, model: Model) -> None:
        """The job is about to call this model for the first time."""


class TrainerArguments:
    """Remembers where a script configures a Trainer of Transformers, which builds the optimizer and the loaders."""

    def __init__(self, patches: Patches) -> None:
        self._call: Call | None = None
        self._given: Mapping[str, Any] = {}
        name = "transformers.training_args"
        ImportWatcher().when_imported(
            name, lambda: patches.wrap(sys.modules[name].TrainingArguments, "__post_init__", self._configure)
        )

    def edits(self, keywords: Mapping[str, object]) -> list[Edit]:
        """Return the edits that pass it these keywords, or none if the job has no Trainer."""
        if self._call:
            return self._call.with_keywords(keywords, self._given)
        written = ", ".join(f"{name}={value!r}" for name, value in keywords.items())
        return [Edit(f"TrainingArguments(..., {written})")] if self._given else []

    def _configure(self, original: Callable[[], None]) -> None:
        arguments = original.__self__  # type: ignore[attr-defined]
        self._call, self._given = Call.running(type(arguments)), dict(vars(arguments))
        original()
