"""CUDA or HIP graphs are captured and instantiated again and again, where they should only be replayed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.explain import compiled
from kprof_trace.analysis.explain.candidates import Candidate, Evidence
from kprof_trace.analysis.explain.graph import captures
from kprof_trace.analysis.explain.graph.causes import Cause
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text
from kprof_trace.knowledge import runtimes
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.passes.enrich import compilations
from kprof_trace.util.text import counted, duration

_MIN_ROUNDS = 3


@dataclass
class Captures(Evidence):
    instantiate_ns: int = 0
    replays: int = 0
    goes_on: bool = False  # captures and replays take turns, into the second half of the replays
    is_compiled: bool = False  # torch.compile captures them
    updates: bool = False  # the program updates an instantiated graph from a new capture


class GraphRecaptureRule(Rule[Captures]):
    id = "graph-recapture"
    kind = "compile"
    supersedes = ("host-work", "sync", "launch-bound", "allocator")

    def detect(self, graph: PartGraph) -> Iterator[Candidate[Captures]]:
        """The example is the first call of a capture, whose name tells the runtime."""
        host, part, events = graph.host, graph.host.part, graph.host.part.events
        calls = part.in_time_order(host.of_kinds(Kind.RUNTIME))
        begins = part.named(calls, runtimes.BEGINS_CAPTURE.match)
        instantiations = part.named(calls, runtimes.INSTANTIATES_GRAPH.match)
        builds = begins if len(begins) >= len(instantiations) else instantiations  # a graph can be built node by node
        if not len(builds):
            return
        replays = part.having(Trait.STARTS_GRAPH, calls)
        rounds = np.unique(np.searchsorted(events.start[replays], events.start[builds]))
        seen = Captures(
            instantiate_ns=int(events.duration[instantiations].sum()),
            replays=len(replays),
            goes_on=bool(len(rounds) >= _MIN_ROUNDS and 2 * rounds[-1] >= len(replays)),
            is_compiled=bool((part.holding(compilations.regions(part), builds) >= 0).any()),
            updates=len(part.named(calls, runtimes.UPDATES_GRAPH.match)) > 0,
        )
        chosen = graph.intervals.within(captures.find(host, graph.tasks))
        for candidate in compiled.without_overhead(graph, chosen & (graph.intervals.cause != Cause.COMPILE), seen):
            candidate.evidence.count, candidate.evidence.example = len(builds), part.name(builds[0])
            yield candidate

    def threshold(self, candidate: Candidate[Captures], context: Context) -> float:
        """With steps, captures that do not recur are excluded already, as warm-up."""
        recurs = len(context.job.step_numbers) > 1 or candidate.evidence.goes_on
        return super().threshold(candidate, context) if recurs else math.inf

    def describe(self, found: Finding[Captures], context: Context) -> Text:
        seen = found.evidence
        evidence = f"{seen.took('capture')}, for {counted(seen.replays, 'replay')}."
        if seen.instantiate_ns:
            evidence += f" Instantiating them took {duration(seen.instantiate_ns)}."
        advice = "Capture once for each shape, keep the graph, and copy new inputs into the buffers that it was given."
        code: str | None = "static_input.copy_(batch); graph.replay()"
        if seen.is_compiled:
            advice = (
                "torch.compile captures again for each new shape, and when a parameter or a buffer moves. Pad inputs "
                "to a few sizes, and update such tensors in place. TORCH_LOGS=cudagraphs gives the reason."
            )
            code = "buffer.copy_(value)  # not buffer = value"
        elif not context.is_torch:
            prefix = "hip" if runtimes.is_hip_call(seen.example) else "cuda"
            code = f"{prefix}GraphLaunch(instance, stream);  // with the instance that was kept"
            if not seen.updates:
                advice += f" If only its kernels' arguments change, use {prefix}GraphExecUpdate."
        title = f"{runtimes.graph_title(seen.example)}s are captured again and again"
        return Text(title, evidence, advice, assumes="each graph is captured once, and then only replayed", code=code)
