"""The same work takes longer in later steps than in earlier ones."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.explain.candidates import Candidate, Evidence, short, with_faster_work
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text
from kprof_trace.analysis.index import WorkKind
from kprof_trace.knowledge import hardware
from kprof_trace.knowledge.categories import Category
from kprof_trace.model.columns import count_earlier_equals, group_ids
from kprof_trace.model.fields import Field
from kprof_trace.util.text import duration

_MIN_STEPS = 4
_MIN_COMPARED = 0.5  # of a step's work; with less, the steps do different work
# A CPU that is shared with other programs changes its speed by itself.
_MIN_RATIO_ON_GPU, _MIN_RATIO_ON_CPU = 1.15, 2.5


@dataclass
class Slowdown(Evidence):
    before_ns: int = 0  # what that work took at first
    since: str = ""  # a step's number
    has_shapes: bool = False
    on_amd: bool = False


class SlowdownRule(Rule[Slowdown]):
    id = "slowdown"
    kind = "compute"
    supersedes = ("low-utilization",)

    def detect(self, graph: PartGraph) -> Iterator[Candidate[Slowdown]]:
        """Like work has the same name, shapes and grid, and the same place among those in its step."""
        part, work = graph.host.part, graph.work
        is_whole = np.array([*(not step.cut_short for step in part.steps), False])
        # Attention rightly takes longer as a cache fills, which its shapes may not show.
        chosen = np.flatnonzero(
            is_whole[work.step] & (work.kind == WorkKind.COMPUTE) & (work.category != Category.ATTENTION)
        )
        work = work.take(chosen)
        steps, step = np.unique(work.step, return_inverse=True)
        if len(steps) < _MIN_STEPS:
            return
        shapes = work.field(part, Field.INPUT_SHAPES)
        alike = work.name, shapes, part.field(Field.GRID, work.row).text_ids()
        key, firsts = group_ids(*alike, count_earlier_equals(*alike, step))
        is_early = step < max(len(steps) // 4, 2)
        runs = np.bincount(key[is_early], minlength=len(firsts))[key]
        usual = np.bincount(key, work.time * is_early)[key] / np.maximum(runs, 1)
        ratio = np.bincount(step, work.time * (runs > 0)) / np.maximum(np.bincount(step, usual), 1)
        is_slow = ratio > (_MIN_RATIO_ON_GPU if part.uses_accelerator else _MIN_RATIO_ON_CPU)
        is_slow &= np.bincount(step, work.time * (runs > 0)) > _MIN_COMPARED * np.bincount(step, work.time)
        since = len(steps) - int(np.append(is_slow[::-1], False).argmin())  # it stays slow from there on
        if len(steps) - since >= max(len(steps) // 4, 2):
            slow = (step >= since) & (runs > 0)
            number = str(part.steps[steps[since]].number)
            seen = Slowdown(before_ns=int(usual[slow].sum()), since=number, has_shapes=bool(shapes.any()))
            device = graph.host.index.rank.device(graph.host.index.device_names[work.device[0]])
            seen.on_amd = hardware.is_amd(device)
            yield from with_faster_work(graph, chosen[slow], usual[slow] / work.time[slow], seen)

    def describe(self, found: Finding[Slowdown], context: Context) -> Text:
        seen = found.evidence
        advice = "Look for other programs on its cores, for throttling, and for denormal numbers."
        code = "torch.set_flush_denormal(True)"
        if context.gpus:
            advice = "The GPU may be throttled by heat or power, or shared with another process. Check its clocks."
            code = "nvidia-smi --query-gpu=clocks.sm,temperature.gpu,clocks_throttle_reasons.active --format=csv"
            code = "rocm-smi --showclocks --showtemp --showpower" if seen.on_amd else code
        return Text(
            f"The same {'kernels' if context.gpus else 'operators'} get slower from step {seen.since} on",
            f"They took {duration(seen.time_ns)}, which is {seen.time_ns / max(seen.before_ns, 1):.2g} times what they "
            f"took at first. Most of that is in {short(seen.example)}.",
            advice,
            assumes="they stay as fast as they were",
            caveat=None if seen.has_shapes else "The trace has no shapes, so their inputs may have grown instead.",
            code=code,
        )
