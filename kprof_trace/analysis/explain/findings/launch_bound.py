"""The device runs its kernels faster than the host can launch them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.explain.candidates import Candidate, Evidence, without_intervals
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.locations import busiest_location
from kprof_trace.analysis.explain.rule import SPECULATIVE_MIN_SHARE, Context, Finding, Rule, Text
from kprof_trace.knowledge import operators, runtimes
from kprof_trace.model.kinds import Trait
from kprof_trace.util.text import counted, duration

_MIN_LAUNCHES = 16
_COMPUTES_NS = 100_000  # an operator that takes longer and launches nothing works on the CPU, which a graph cannot hold


@dataclass
class Launches(Evidence):
    kernel_ns: int = 0  # the median, times their number
    uses_graphs: bool = False
    has_cuda_graphs: bool = False  # HIP has them too, under the same name in torch


class LaunchBoundRule(Rule[Launches]):
    id = "launch-bound"
    kind = "launch"
    fix = "cuda-graphs"
    min_share = SPECULATIVE_MIN_SHARE

    def detect(self, graph: PartGraph) -> Iterator[Candidate[Launches]]:
        """The fix is a CUDA graph, whose replay needs none of the host's time between one launch and the next."""
        host, tasks, part = graph.host, graph.tasks, graph.host.part
        eager = np.flatnonzero(tasks.is_launched & ~tasks.in_graph & ~tasks.is_excluded)
        if not part.uses_accelerator or len(eager) < _MIN_LAUNCHES:
            return
        in_replay = graph.intervals.within(host.spans(part.having(Trait.STARTS_GRAPH, host.rows)))
        launching = host.index.finder.callers.around(host.called, tasks.call[eager])
        on_cpu = np.setdiff1d(host.called[part.events.duration[host.called] > _COMPUTES_NS], launching)
        on_cpu = part.named(on_cpu, operators.is_aten)
        chosen = graph.intervals.is_overhead & ~in_replay & ~graph.intervals.within(host.spans(on_cpu))
        uses_graphs = 2 * tasks.in_graph.sum() > len(tasks)
        if uses_graphs:  # the Python around its replays stays, however much more is captured
            chosen &= graph.intervals.within(host.spans(np.append(launching[launching >= 0], tasks.call[eager])))
        for candidate in without_intervals(graph, chosen, Launches(uses_graphs=bool(uses_graphs))):
            seen = candidate.evidence
            seen.count, seen.location = len(eager), busiest_location(host, tasks.call[eager])
            seen.kernel_ns = int(np.median(tasks.duration[eager]) * len(eager))
            seen.has_cuda_graphs = bool(part.map_names(tasks.call[eager], runtimes.is_cuda_or_hip_call, bool).any())
            yield candidate

    def fix_of(self, found: Finding[Launches], context: Context) -> str | None:
        return self.fix if found.evidence.has_cuda_graphs and not found.evidence.uses_graphs else None

    def describe(self, found: Finding[Launches], context: Context) -> Text:
        seen, code = found.evidence, None
        advice = "Capture the work in a CUDA graph, or raise the batch size."
        if seen.uses_graphs:
            advice = "Most kernels are in CUDA graphs already. Capture these too, or raise the batch size."
        elif not seen.has_cuda_graphs:
            advice = "Use the device's graph mode, which launches many kernels at once, or raise the batch size."
        elif context.is_torch:
            code = 'model = torch.compile(model, mode="reduce-overhead")'
        return Text(
            "The GPU waits for the CPU to launch its kernels",
            f"The CPU needs {duration(seen.time_ns / seen.count)} for each of {counted(seen.count, 'launch')}, "
            f"and the median kernel runs for {duration(seen.kernel_ns / seen.count)}.",
            advice,
            assumes="launching takes the CPU no time",
            caveat=context.frames_caveat,
            code=code,
        )
