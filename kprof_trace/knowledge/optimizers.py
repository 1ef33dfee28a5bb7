"""How much state torch's optimizers keep, for a trace that does not show it being allocated."""

from __future__ import annotations

import re

_STEP = re.compile(r"Optimizer\.step#(\w+)\.step")
_COPIES = {
    **dict.fromkeys(("Adam", "AdamW", "FusedAdam", "Adamax", "NAdam", "RAdam", "Adadelta", "Rprop", "FusedLAMB"), 2),
    **dict.fromkeys(("RMSprop", "Adagrad", "ASGD", "Muon", "Lion"), 1),
}


def copies_of_parameters(step: str, has_momentum: bool) -> int:
    """Return how many tensors the optimizer of this range keeps for each parameter, or 0 if that is unknown."""
    name = found[1] if (found := _STEP.match(step)) else ""
    return int(has_momentum) if name == "SGD" else _COPIES.get(name, 0)


def scales_momentum(operator: str) -> bool:
    """Whether this operator, inside SGD's step, shows that it has momentum."""
    return operator in ("aten::mul_", "aten::_foreach_mul_")
