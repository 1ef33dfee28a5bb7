"""Switches the models that have a fused attention to it."""

from __future__ import annotations

import sys

from kprof_trace.tuning.agent.models import Model
from kprof_trace.tuning.fixes.fix import Fix


class Sdpa(Fix):
    id = "sdpa"
    title = "Use fused attention"
    does_nothing = "the model has no switch for it, so its attention must be rewritten by hand"
    changes_random_stream = True  # of dropout

    def on_model(self, model: Model) -> None:
        base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
        for name, part in model.module.named_modules():
            if isinstance(part, base) and part.config._attn_implementation == "eager" and part._supports_sdpa:
                part.set_attn_implementation("sdpa")
                if part.config._attn_implementation == "sdpa":  # a model that cannot switch only warns
                    self.edits.append(model.set_up.adding(f'{model.code_of(name)}.set_attn_implementation("sdpa")'))
