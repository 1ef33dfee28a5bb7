"""An optimizer makes several passes over its tensors, where its fused form makes one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.explain.candidates import Candidate, Evidence, with_faster_work
from kprof_trace.analysis.explain.graph.causes import Cause
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text
from kprof_trace.knowledge.categories import Category
from kprof_trace.model.columns import distinct, groups, pick
from kprof_trace.model.kinds import Trait
from kprof_trace.util.text import duration

# In passes over a tensor of the parameters' size. Fused Adam reads four tensors and writes three. The last operator of
# the unfused one, addcdiv, reads three and writes one, and all its operators make twenty passes.
_ADAM_OVER_ADDCDIV, _ADAM_OVER_ALL = 7 / 4, 7 / 20
_MOMENTUM_OVER_ALL = 5 / 8
_CPU_ARITHMETIC = 1.5  # on a CPU, a square root and two divisions for each element take longer than the memory does
_PYTHON_LEFT, _PYTHON_LEFT_OF_FOREACH = 0.2, 0.6  # the share that only gathers the tensors


@dataclass
class Updates(Evidence):
    step_name: str = ""


class OptimizerRule(Rule[Updates]):
    id = "optimizer"
    kind = "compute"
    fix = "fused-optimizer"
    min_share = 0.02  # since the fix is one flag
    supersedes = ("elementwise", "low-utilization", "small-operators", "launch-bound", "host-work")

    def detect(self, graph: PartGraph) -> Iterator[Candidate[Updates]]:
        """Each optimizer is a subject. With no ranges, Adam's foreach kernels are known by their names."""
        host, part, work = graph.host, graph.host.part, graph.work
        own = np.flatnonzero(work.category == Category.OPTIMIZER)
        step = host.index.inside(Trait.OPTIMIZER_STEP, work.row[own])
        for name, members in groups(pick(part.events.name.astype(np.int64), step)):
            chosen, steps = own[members], np.unique(step[members])
            names = " ".join(map(part.pool.text, distinct(np.append(work.operator[chosen], work.name[chosen])))).lower()
            is_adam = "sqrt" in names
            can_fuse = part.events.have(Trait.CAN_FUSE, steps[:1])[0] if name >= 0 else is_adam
            if not can_fuse or "fused" in names or "adamfunctor" in names:
                continue
            factor = _MOMENTUM_OVER_ALL if re.search("mul(?!ti_)", names) else 1
            if is_adam:
                last = part.map_texts(work.operator[chosen], lambda operator: "addcdiv" in operator, bool)
                share = work.time[chosen[last]].sum() / work.time[chosen].sum()
                factor = share * _ADAM_OVER_ADDCDIV if last.any() else _ADAM_OVER_ALL
                factor = min(factor * (1 if part.uses_accelerator else _CPU_ARITHMETIC), 1)
            steps = steps[steps >= 0]
            updating = host.point(host.thread[steps], host.index.update_starts(steps)), host.spans(steps)[1]
            in_step = graph.intervals.within(updating)
            in_step &= np.isin(graph.intervals.cause, (Cause.PYTHON, Cause.DISPATCH, Cause.LAUNCH))
            around = np.where(in_step, _PYTHON_LEFT_OF_FOREACH if "foreach" in names else _PYTHON_LEFT, 1)
            subject = part.pool.text(max(name, 0))
            yield from with_faster_work(graph, chosen, factor, Updates(step_name=subject), subject, around)

    def describe(self, found: Finding[Updates], context: Context) -> Text:
        seen = found.evidence
        name = seen.step_name.partition("#")[2].partition(".")[0] or "AdamW"
        noun = "kernel" if context.gpus else "operator"
        return Text(
            f"{name if seen.step_name else 'The optimizer'} is not fused",
            f"{seen.took(noun)}, and calling them took the CPU another {duration(seen.around_ns)}.",
            "Pass fused=True, which updates each parameter in one pass.",
            assumes="each tensor is read and written once, with few calls",
            code=f"optimizer = torch.optim.{name}(model.parameters(), ..., fused=True)",
        )
