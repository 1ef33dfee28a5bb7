"""The same work takes longer in later steps than in earlier ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.explain.candidates import Candidate, Evidence, short, with_faster_work
from kprof_trace.analysis.explain.graph.machine import Machine
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text
from kprof_trace.analysis.index import WorkKind
from kprof_trace.knowledge import hardware
from kprof_trace.knowledge.categories import Category
from kprof_trace.model.columns import count_earlier_equals, group_ids
from kprof_trace.model.fields import Field
from kprof_trace.model.machine import Gauge
from kprof_trace.util.text import duration

_MIN_STEPS = 4
_MIN_COMPARED = 0.5  # of a step's work; with less, the steps do different work
# A CPU that is shared with other programs changes its speed by itself.
_MIN_RATIO_ON_GPU, _MIN_RATIO_ON_CPU = 1.15, 2.5
_THROTTLED_SHARE, _FALLEN_CLOCK = 0.25, 0.95
_REMEDIES = {
    Gauge.HEAT: "Check its fans, its airflow and the room's temperature.",
    Gauge.POWER_BRAKE: "The power supply is holding it back. Have the machine checked.",
    Gauge.HARDWARE_SLOWDOWN: "It is too hot, or draws too much power. Have the machine checked.",
    Gauge.POWER_CAP: "Check its power limit with nvidia-smi -q -d POWER. Dense products can reach even the usual one.",
    Gauge.CLOCK_SETTING: "Check its clock settings with nvidia-smi -q -d CLOCK,PERFORMANCE.",
}


@dataclass
class Slowdown(Evidence):
    before_ns: int = 0  # what that work took at first
    since: str = ""  # a step's number
    has_shapes: bool = False
    on_gpu: bool = False
    on_amd: bool = False
    cause: str = ""  # that the machine's readings show
    remedy: str = ""


class SlowdownRule(Rule[Slowdown]):
    id = "slowdown"
    kind = "compute"
    supersedes = ("low-utilization",)
    needs_gpu_records = False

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
            seen.on_gpu = part.uses_accelerator and not graph.host.survey.lacks_gpu
            seen.on_amd = hardware.is_amd(device)
            early = int(work.start.min()), int(work.end[is_early].max())
            late = int(work.start[slow].min()), int(work.end.max())
            seen.cause, seen.remedy = _cause(graph.host.survey.machine, device.name, early, late)
            yield from with_faster_work(graph, chosen[slow], usual[slow] / work.time[slow], seen)

    def detect_in_job(self, context: Context, observations: Sequence[None]) -> Iterator[Candidate[Slowdown]]:
        """A GPU may be throttled all through a trace, or the trace may lack its kernels."""
        job = context.job
        if any(own.candidates[self.id] for own in job.subgraphs):
            return
        for index, survey in context.surveys.items():
            for name, gpu in survey.machine.gpus.items():
                reason, share = gpu.throttle(job.start, job.end)
                if share >= _THROTTLED_SHARE and Gauge.SM_CLOCK in gpu.values:
                    clock = gpu.values[Gauge.SM_CLOCK]
                    low, top = np.median(clock[gpu.values[reason] > 0]), clock.max()
                    if reason not in (Gauge.POWER_CAP, Gauge.CLOCK_SETTING) or top > _MIN_RATIO_ON_GPU * low:
                        cause = f"For {share:.0%} of the time it was {reason.title}, with its clock at {low:.0f} MHz"
                        cause += f" where it otherwise reached {top:.0f}." if top > low else "."
                        seen = Slowdown(on_gpu=True, cause=cause, remedy=_REMEDIES[reason])
                        yield Candidate(seen, None, f"{name} is {reason.title}", [job.ranks[index].number or 0])
                        return

    def describe(self, found: Finding[Slowdown], context: Context) -> Text:
        seen = found.evidence
        if not seen.since:
            return Text(
                found.subject + f", on rank {found.ranks[0]}" * (context.rank_count > 1), seen.cause, seen.remedy
            )
        advice = "Look for other programs on its cores, for throttling, and for denormal numbers."
        code = "torch.set_flush_denormal(True)"
        if context.gpus:
            advice = "The GPU may be throttled by heat or power, or shared with another process. Check its clocks."
            code = "nvidia-smi --query-gpu=clocks.sm,temperature.gpu,clocks_throttle_reasons.active --format=csv"
            code = "rocm-smi --showclocks --showtemp --showpower" if seen.on_amd else code
        return Text(
            f"The same {'kernels' if context.gpus else 'operators'} get slower from step {seen.since} on",
            f"They took {duration(seen.time_ns)}, which is {seen.time_ns / max(seen.before_ns, 1):.2g} times what they "
            f"took at first. Most of that is in {short(seen.example)}. {seen.cause}".rstrip(),
            seen.remedy or advice,
            assumes="they stay as fast as they were",
            caveat=None
            if seen.has_shapes or seen.remedy
            else "The trace has no shapes, so their inputs may have grown instead.",
            code=None if seen.remedy else code,
        )


def _cause(machine: Machine, device: str, early: tuple[int, int], late: tuple[int, int]) -> tuple[str, str]:
    """Return what changed on the machine between two spans, and what to do about it."""
    gpu = machine.gpus.get(device)

    def levels(gauge: Gauge) -> tuple[float, float]:
        return (gpu or machine.cpu).median(gauge, *early), (gpu or machine.cpu).median(gauge, *late)

    if gpu is None:
        before, after = levels(Gauge.MAIN_WAITING)
        waits = f"Its wait for a core rose from {before:.0f}% of the time to {after:.0f}%."
        return (waits, "Look for other programs on its cores.") if after > before + 100 * _THROTTLED_SHARE else ("", "")
    if not gpu.time[0] < late[0] <= gpu.time[-1]:  # it was not read both before and after
        return "", ""
    (before, after), (reason, share) = levels(Gauge.SM_CLOCK), gpu.throttle(*late)
    if after < _FALLEN_CLOCK * before:
        fall = f"The clock of {device} fell from {before:.0f} to {after:.0f} MHz"
        if share < _THROTTLED_SHARE:
            return f"{fall}.", _REMEDIES[Gauge.CLOCK_SETTING]
        gauge = Gauge.TEMPERATURE if reason is Gauge.HEAT else Gauge.POWER
        level = f", at {levels(gauge)[1]:.0f} {gauge.unit}" if gauge in gpu.values else ""
        return f"{fall}: it was {reason.title}{level}.", _REMEDIES[reason]
    rivals = levels(Gauge.OTHER_PROCESSES)
    if rivals[1] > rivals[0] + _THROTTLED_SHARE:
        return f"Another process began to use {device}.", "Find it with nvidia-smi."
    return f"The clock of {device} did not fall." * bool(after), ""
