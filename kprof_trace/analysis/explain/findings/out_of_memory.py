"""An allocation failed, in a trace that does not say how the job ended, or in a job that went on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kprof_trace.analysis.explain import out_of_memory
from kprof_trace.analysis.explain.candidates import Candidate, Evidence
from kprof_trace.analysis.explain.locations import SourceLocation
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text, Topic
from kprof_trace.analysis.summary import memory
from kprof_trace.analysis.summary.memory import DeviceMemory
from kprof_trace.knowledge.allocators import is_out_of_memory
from kprof_trace.util.text import counted


@dataclass
class Failed(Evidence):
    device: DeviceMemory = field(kw_only=True)


class OutOfMemoryRule(Rule[Failed]):
    id, kind = "out-of-memory", "memory"
    topic = Topic.EVENT

    def detect_in_job(self, context: Context, observations: Sequence[None]) -> Iterator[Candidate[Failed]]:
        """A death of this cause is `died`'s to tell."""
        moments = (survey.last_moment for survey in context.surveys.values())
        if any(moment and moment.death and is_out_of_memory(moment.death.message) for moment in moments):
            return
        if device := memory.fullest([one for one in context.memory if one.failures]):
            location = SourceLocation(line=device.failures[-1].line)
            yield Candidate(Failed(len(device.failures), location=location, device=device), ranks=[device.row.rank])

    def topic_of(self, found: Finding[Failed]) -> Topic:
        return Topic.EVENT if found.evidence.device.failures[-1].is_last else Topic.WARNING

    def describe(self, found: Finding[Failed], context: Context) -> Text:
        device, last = found.evidence.device, found.evidence.device.failures[-1]
        sentences, advice = out_of_memory.of_failure(device, last)
        who = f"Rank {last.rank}" if context.rank_count > 1 else "The job"
        if last.is_last:
            step = "" if last.step is None else f" in step {last.step}"
            return Text(f"{who} ran out of memory{step}", " ".join(sentences), advice)
        title = f"{who} went on after {counted(len(device.failures), 'failed allocation')}"
        return Text(title, sentences[0], "A search for the largest batch does that, and so does cuDNN for a workspace.")
