"""Marks each forward pass of Transformers' `generate()` as a batch, with its tokens.

A batch lasts from one call of `prepare_inputs_for_generation` to the next, and so includes picking its tokens. No hook
is put on the model, since torch.compile guards on those. Only shapes are read, so the job never waits for a device.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import wrapt

from kprof_trace._native import Tag, raw_clock_ns
from kprof_trace.capture.collectors.base import Collector
from kprof_trace.capture.context import Context
from kprof_trace.capture.journal.base import Journal
from kprof_trace.capture.process.imports import ImportWatcher
from kprof_trace.capture.process.patches import Patches
from kprof_trace.model.fields import Field

_MODULE, _PREPARE = "transformers.generation.utils", "prepare_inputs_for_generation"
# With these, a pass checks several guessed tokens, and its shapes do not say how many it keeps.
_SPECULATION = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")


@dataclass
class _Generation:
    """One call of `generate()`, and the batch that it is in."""

    model: Any
    beams: int
    start: int
    part: int
    phase: str = ""
    tokens: int = 0


class GenerationCollector(Collector):
    provides, writes_to_journal = ("batches of generate()",), True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._lookout: GenerationLookout = context.collectors[GenerationLookout]

    def start(self, journal: Journal) -> None:
        self._lookout.journal = journal
        self.resume()

    def resume(self) -> None:
        self._lookout.part += 1

    def close(self) -> None:
        self._lookout.journal = None


class GenerationLookout:
    """It follows every call, since a window may open in the middle of one."""

    def __init__(self, context: Context) -> None:
        self.journal: Journal | None = None  # while the window is open
        self.part = 0  # a batch that a flush or the window's start cuts is in no part as a whole
        self._context, self._patches, self._imports = context, Patches(), ImportWatcher()
        self._running, self._lock = threading.local(), threading.Lock()
        self._users: dict[int, int] = {}  # how many threads generate with each model
        self._replaced: dict[int, Any] = {}
        self._imports.when_imported(_MODULE, context.relying_on_torch("the batches of generate()")(self._attach))

    def step_aside(self) -> None:
        pass

    def close(self) -> None:
        self._imports.close()
        self._patches.undo()

    def _attach(self) -> None:
        self._patches.wrap(sys.modules[_MODULE].GenerationMixin, "generate", self._generate)

    def _generate(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        model = getattr(original, "__self__", None) or getattr(original, "args", [None])[0]
        if getattr(self._running, "is_inside", False) or not hasattr(model, _PREPARE):
            return original(*arguments, **keywords)
        configs = keywords.get("generation_config"), *arguments[1:2], getattr(model, "generation_config", None)

        def setting(name: str) -> Any:
            values = (keywords.get(name), *(getattr(config, name, None) for config in configs))
            return next((value for value in values if value is not None), None)

        with contextlib.ExitStack() as stack:
            self._running.is_inside = True
            stack.callback(vars(self._running).clear)
            if all(setting(name) is None for name in _SPECULATION):
                self._running.call = _Generation(model, setting("num_beams") or 1, raw_clock_ns(), self.part)
                stack.enter_context(self._watching(model))
            result = original(*arguments, **keywords)
            if call := getattr(self._running, "call", None):
                self._end_batch(call, raw_clock_ns())
            return result

    @contextlib.contextmanager
    def _watching(self, model: Any) -> Iterator[None]:
        """The method is replaced on the model itself, since its class may override it, and PEFT replaces it too."""
        key, members = id(model), vars(model)
        with self._lock:
            self._users[key] = self._users.get(key, 0) + 1
            if self._users[key] == 1:
                self._replaced[key] = members.get(_PREPARE)
                members[_PREPARE] = wrapt.FunctionWrapper(getattr(model, _PREPARE), self._prepare)
        try:
            yield
        finally:
            with self._lock:
                self._users[key] -= 1
                if not self._users[key]:
                    del self._users[key], members[_PREPARE]
                    if (own := self._replaced.pop(key)) is not None:
                        members[_PREPARE] = own

    def _prepare(self, original: Any, _instance: Any, arguments: Any, keywords: Any) -> Any:
        call, now = getattr(self._running, "call", None), raw_clock_ns()
        inputs = original(*arguments, **keywords)
        if call is not None:
            with self._context.relying_on_torch("the batches of generate()"):
                is_prefill = not call.phase or (call.phase == "prefill" and bool(keywords.get("is_first_iteration")))
                has_encoded = not call.phase and inputs.get("encoder_outputs") is not None
                self._end_batch(call, now)
                rows, length = _shape_of(inputs, has_encoded)
                call.start, call.part = call.start if has_encoded else now, self.part
                call.phase = "prefill" if is_prefill else "decode"
                call.tokens = rows // call.beams * (length if is_prefill else 1)
        return inputs

    def _end_batch(self, call: _Generation, now: int) -> None:
        tokens, call.tokens = call.tokens, 0
        if tokens and self.journal and call.part == self.part:
            self._context.name_thread(threading.current_thread())
            field = Field.PREFILL_TOKENS if call.phase == "prefill" else Field.DECODE_TOKENS
            self.journal.write(Tag.ANNOTATION, call.start, now, call.phase, {field.value: tokens})


def _shape_of(inputs: Mapping[str, Any], has_encoded: bool) -> tuple[int, int]:
    """Return the rows and the length of a pass's input. The prompt of an encoder has been through that already."""
    names = ("inputs_embeds", "input_ids", "decoder_inputs_embeds", "decoder_input_ids")
    given = [inputs["encoder_outputs"][0]] if has_encoded else [inputs.get(name) for name in names]
    tensor = next(one for one in given if one is not None)
    return int(tensor.shape[0]), int(tensor.shape[1])
