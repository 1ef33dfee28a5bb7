"""A server spends much of the trace waiting for requests, which is left out."""

from collections.abc import Iterator, Sequence

from kprof_trace.analysis.explain.candidates import Candidate, Evidence
from kprof_trace.analysis.explain.graph import causes
from kprof_trace.analysis.explain.rule import MIN_SHARE, Context, Finding, Rule, Text, Topic
from kprof_trace.util.text import duration, percent


class IdleServerRule(Rule[Evidence]):
    id = "idle-server"
    kind = "trace"
    topic = Topic.WARNING

    def detect_in_job(self, context: Context, observations: Sequence[None]) -> Iterator[Candidate[Evidence]]:
        time = context.time_named(causes.NO_REQUESTS)
        if time and time >= MIN_SHARE * (time + context.length_ns):
            yield Candidate(Evidence(time_ns=time))

    def describe(self, found: Finding[Evidence], context: Context) -> Text:
        time = found.evidence.time_ns
        return Text(
            f"The job waits for requests for {percent(time / context.job.measured.span_ns)} of the trace",
            f"For {duration(time)} it had no work queued, and launched none. That time is left out.",
            "There is nothing to save there. To see what limits its throughput, record it under full load.",
            caveat="A wait is known by its name, or else by its irregular length in a server. If the job was really "
            "working then, put a range around that work.",
        )
