"""What the stack of each allocation in a snapshot shows: its line, and which pass of training made it."""

from __future__ import annotations

import re
from enum import IntEnum

import numpy as np

from kprof_trace._native import Pool
from kprof_trace.knowledge.frames import is_user_code
from kprof_trace.model.columns import Ids, Mask, pick, reduce_by

_PYTHON = re.compile(r"(.*\.py|<[^()]*>)\(\d+\): ")
_IN_BACKWARD = re.compile(r".*(: _engine_run_backward$|torch::autograd::Engine::)")
_CALLED_BY_AUTOGRAD = re.compile(r"(.*/)?torch/(autograd/|utils/checkpoint\.py)")
_IN_OPTIMIZER = re.compile(r"(?:.*/)?torch/optim/(?!lr_scheduler|swa_utils)_?(\w+)\.py\(\d+\): (?!__init__)")
_MAKES_PARAMETER = re.compile(r"(.*/)?torch/nn/modules/\w+\.py\(\d+\): (__init__|_apply)$")
_OPTIMIZERS = {
    name.lower(): name for name in ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "SGD")
}


class Pass(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    UPDATE = 2
    SETUP = 3  # of a model


class Stacks:
    """Each column has a cell for each stack."""

    def __init__(self, pool: Pool, frames: list[str], members: Ids, ends: Ids) -> None:
        """Stack `i` has the frames in `members` up to `ends[i]`, with the innermost first."""
        stack = np.repeat(np.arange(len(ends), dtype=np.int32), np.diff(ends, prepend=0).astype(np.int64))

        def matching(pattern: re.Pattern[str]) -> Mask:
            return np.array([pattern.match(frame) is not None for frame in frames], bool)

        def first(chosen: Mask, outermost: bool = False) -> Ids:
            """Return each stack's first frame among those chosen, or -1."""
            places = np.flatnonzero(chosen[members])
            found = reduce_by(np.maximum, stack[places], places if outermost else len(members) - places, len(ends), -1)
            return pick(members.astype(np.int64), found if outermost else np.where(found < 0, -1, len(members) - found))

        is_python = matching(_PYTHON)
        line = first(is_python & np.array([is_user_code(frame) for frame in frames], bool))
        self.line: Ids = np.array([pool.intern(frames[one]) if one >= 0 else 0 for one in line.tolist()], np.uint32)
        # On a GPU, autograd has a thread of its own, which runs no Python but for the hooks that it calls.
        root = first(is_python, outermost=True)
        in_backward = np.where(root < 0, is_python.any(), np.append(matching(_CALLED_BY_AUTOGRAD), False)[root])
        in_backward |= first(matching(_IN_BACKWARD)) >= 0
        passes = [in_backward, first(matching(_IN_OPTIMIZER)) >= 0, first(matching(_MAKES_PARAMETER)) >= 0]
        self.of_pass: Ids = np.select(passes, [Pass.BACKWARD, Pass.UPDATE, Pass.SETUP], Pass.FORWARD).astype(np.int8)
        # A closure runs the forward pass inside the optimizer's step.
        in_closure = first(matching(_IN_OPTIMIZER) | matching(re.compile(r".*: forward$")))
        self.of_pass[(self.of_pass == Pass.UPDATE) & ~np.append(matching(_IN_OPTIMIZER), False)[in_closure]] = (
            Pass.FORWARD
        )
        modules = (found[1] for frame in frames if (found := _IN_OPTIMIZER.match(frame)))
        self.optimizer = next((_OPTIMIZERS[name] for name in modules if name in _OPTIMIZERS), "Optimizer")
