"""The trace includes start-up or warm-up, which is left out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.explain.candidates import Candidate, Evidence
from kprof_trace.analysis.explain.graph import causes
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.rule import MIN_SHARE, Context, Finding, Rule, Text, Topic
from kprof_trace.model.number_sets import format_runs
from kprof_trace.util.text import duration, listing


@dataclass
class WarmUp(Evidence):
    steps: tuple[int, ...] = ()
    compile_ns: int = 0  # on the rank that compiled for longest


class WarmUpRule(Rule[WarmUp]):
    id = "warm-up"
    kind = "trace"
    topic = Topic.WARNING

    def observe(self, graph: PartGraph) -> int:
        """Return the excluded time in which the part compiles."""
        own = graph.intervals
        return int(own.duration[(own.own_cause == causes.Cause.COMPILE) & (own.cause == causes.Cause.EXCLUDED)].sum())

    def detect_in_job(self, context: Context, observations: Sequence[int]) -> Iterator[Candidate[WarmUp]]:
        job, time = context.job, context.time_named(*causes.WARM_UPS)
        if time >= MIN_SHARE * (time + context.length_ns):
            steps = {
                step.number for own in job.subgraphs for step, _, _ in own.steps if step.start < own.survey.warm_up_end
            }
            compiling = np.bincount(job.rank_of_subgraph, observations).max()
            yield Candidate(WarmUp(time_ns=time, steps=tuple(sorted(steps)), compile_ns=int(compiling)))

    def describe(self, found: Finding[WarmUp], context: Context) -> Text:
        seen = found.evidence
        parts = {
            causes.FIRST_STEPS: f"start-up and step {listing(format_runs(seen.steps))}"
            if seen.steps
            else "what came before the first step",
            causes.START_UP: "imports, module loading and first launches",
            causes.COMPILATION: "compilation",
            causes.CAPTURE: "capturing graphs",
        }
        times = (f"{duration(time)} for {words}" for name, words in parts.items() if (time := context.time_named(name)))
        evidence = f"The job took {listing(times)}."
        if seen.compile_ns and context.time_named(causes.FIRST_STEPS):
            evidence += f" In all, {duration(seen.compile_ns)} of that is compilation."
        advice = (
            "A long job pays this once, so it counts in no share or saving. To leave it out, record after a warm-up."
        )
        return Text(f"{duration(seen.time_ns)} of start-up and warm-up is left out", evidence, advice)
