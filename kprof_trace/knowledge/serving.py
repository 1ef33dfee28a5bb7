"""Reads the ranges with which servers of language models mark each batch, and each capture of a graph."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from kprof_trace.model.columns import Rows
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Kind
from kprof_trace.model.part import Part
from kprof_trace.model.tables import Batches

MOST_TOKENS = 10**12
_NUMBER = "([0-9]{1,12})"
# vLLM has the requests of each phase, and then its tokens. Some versions add more, such as their square after a "_".
# With TraceLens's patch, vLLM and SGLang have the new tokens after "sq", and all those in the cache after "sk".
_PHASE = rf"{_NUMBER}\((?:sq)?{_NUMBER}(?:sk{_NUMBER})?(?![0-9])[^()]*\)"
_VLLM = re.compile(rf"execute_(?:[0-9]+_)?context_{_PHASE}_generation_{_PHASE}")
_SGLANG = re.compile(r"step\[(EXTEND|DECODE|MIXED) ([^]]*)]")
_SGLANG_FIGURE = re.compile(rf"(?<!\w)(\w+)={_NUMBER}(?![0-9])")
_CAPTURE = re.compile(rf"capture_{_NUMBER}_([A-Z_]+)")


class Batch(NamedTuple):
    """The columns of `Batches`. An amount that the label does not give is -1."""

    prefill_tokens: int
    decode_tokens: int
    requests: int
    cached_tokens: int


class CaptureLabel(NamedTuple):
    size: int  # the batch that the graphs are for. A server pads a smaller one to it
    mode: str

    @property
    def counts_requests(self) -> bool:
        """SGLang's size is in requests, and vLLM's in tokens. They differ under speculative decoding."""
        return self.mode == "DECODE"

    @property
    def is_piecewise(self) -> bool:
        """Whether the model is cut into many graphs, which each batch replays in the order of their captures."""
        return self.mode == "PIECEWISE"


def batches_among(part: Part, on_host: Rows) -> Batches:
    """Return the ranges that run a batch, by a server's label or by the arguments that `annotate` was given."""
    ranges = on_host[part.events.are(Kind.RANGE, on_host)]
    labelled = part.named(ranges, batch_of)
    found = Batches.of(labelled, *zip(*part.map_names(labelled, batch_of), strict=True))

    fields = Field.PREFILL_TOKENS, Field.DECODE_TOKENS, Field.CACHED_TOKENS
    prefill, decode, cached = (part.field(field, ranges).integers() for field in fields)
    stated = Batches.of(ranges, np.maximum(prefill, 0), np.maximum(decode, 0), -1, np.maximum(cached, -1))
    is_stated = (np.maximum(prefill, decode) > 0) & (np.maximum.reduce([prefill, decode, cached]) < MOST_TOKENS)
    return Batches.concat([found, stated.take(is_stated)])


def batch_of(label: str) -> Batch | None:
    if found := _VLLM.match(label):
        prompts, prefill, of_prompts, answers, decode, of_answers = (int(text or -1) for text in found.groups())
        cached = of_prompts + of_answers if min(of_prompts, of_answers) >= 0 else -1
        return Batch(prefill, decode, prompts + answers, cached) if prefill or decode else None
    if found := _SGLANG.match(label):
        figures = {key: int(text) for key, text in _SGLANG_FIGURE.findall(found[2])}
        requests = figures.get("bs", -1)
        prefill = (
            0 if found[1] == "DECODE" else figures.get("c_sq", figures.get("toks", -1) if found[1] == "EXTEND" else -1)
        )
        decode = 0 if found[1] == "EXTEND" else figures.get("g_sq", requests if found[1] == "DECODE" else -1)
        in_cache = [figures.get(key, -1) for key, tokens in (("c_sk", prefill), ("g_sk", decode)) if tokens]
        return Batch(prefill, decode, requests, sum(in_cache) if min(in_cache) >= 0 else -1) if in_cache else None
    return None


def capture_of(label: str) -> CaptureLabel | None:
    found = _CAPTURE.fullmatch(label)
    return CaptureLabel(int(found[1]), found[2]) if found else None
