"""Seeds a trial, and keeps what its first steps compute: their losses, or else samples of the model's outputs."""

from __future__ import annotations

import functools
import os
import random
import sys
from collections.abc import Callable
from typing import Any

from kprof_trace.capture.process.imports import ImportWatcher
from kprof_trace.capture.process.patches import Patches
from kprof_trace.tuning.protocol import COMPARED_STEPS

_SAMPLE_SIZE, _MOST_IN_A_STEP = 256, 64


def seed(number: int) -> None:
    """Seed each generator, now or when it is imported. A script that sets its own seeds overrides this."""
    number = number * 10_000 + int(os.environ.get("RANK") or 0)
    random.seed(number)
    ImportWatcher().when_imported("numpy.random", lambda: sys.modules["numpy.random"].seed(number))
    ImportWatcher().when_imported("torch", lambda: sys.modules["torch"].manual_seed(number))


class Results:
    """Values stay in tensors until they are asked for, so that keeping them never waits for a GPU."""

    def __init__(self) -> None:
        self._steps: list[list[Any]] = [[]]
        self._patches = Patches()

    def watch_torch(self) -> None:
        import torch

        add = torch._disable_dynamo(functools.partial(Results.add, self))  # the whole step may be compiled

        def backward(original: Callable[..., None], tensors: Any, *arguments: Any, **keywords: Any) -> None:
            add(tensors)
            original(tensors, *arguments, **keywords)

        self._patches.wrap(torch.autograd, "backward", backward)

    def add(self, output: Any) -> None:
        import torch
        from torch.utils._pytree import tree_leaves

        if len(self._steps) > COMPARED_STEPS or len(self._steps[-1]) >= _MOST_IN_A_STEP:
            return
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return
        tensors = (one for one in tree_leaves(output) if type(one) is torch.Tensor and one.layout is torch.strided)
        tensor = next((one for one in tensors if one.numel() and not one.is_nested and not one.is_complex()), None)
        if tensor is not None:
            tensor = tensor.detach()
            # Every few positions along each dimension, which needs no copy of a tensor that is not contiguous.
            while tensor.numel() > _SAMPLE_SIZE:
                longest = tensor.shape.index(max(tensor.shape))
                tensor = tensor[(slice(None),) * longest + (slice(None, None, 3),)]
            self._steps[-1].append(tensor.clone())

    def end_step(self) -> None:
        if len(self._steps) <= COMPARED_STEPS:
            self._steps.append([])
        else:
            self._patches.undo()

    def values(self) -> list[list[float]]:
        for step in self._steps[:-1]:
            step[:] = [one if isinstance(one, list) else one.flatten().tolist() for one in step]
        return [[float(value) for one in step for value in one] for step in self._steps[:-1]]
