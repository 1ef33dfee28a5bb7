"""Several processes take turns on one GPU: ranks of the job, or others that NVML lists."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kprof_trace.analysis.explain.candidates import Candidate, Evidence
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text, Topic
from kprof_trace.model.machine import Gauge
from kprof_trace.model.number_sets import format_runs
from kprof_trace.util.text import counted, listing, percent

_NOTICEABLE = 0.15


@dataclass
class Shared(Evidence):
    share: float = 0
    others: int = 0  # processes that are not in the trace
    utilization: float | None = None  # by all of them


class SharedGpuRule(Rule[Shared]):
    id = "shared-gpu"
    kind = "trace"
    topic = Topic.WARNING

    def detect_in_job(self, context: Context, observations: Sequence[None]) -> Iterator[Candidate[Shared]]:
        for gpu in context.gpus:
            if len(gpu.ranks) > 1:
                yield Candidate(Shared(time_ns=gpu.busy_ns, share=gpu.busy_share), subject=gpu.name, ranks=gpu.ranks)
        yield from _with_others(context)

    def describe(self, found: Finding[Shared], context: Context) -> Text:
        if found.evidence.others:
            return _of_others(found, context)
        return Text(
            f"{len(found.ranks)} processes share {found.subject}",
            f"Ranks {listing(format_runs(found.ranks))} take turns on it, and together keep it "
            f"{percent(found.evidence.share)} busy. Each waits for the others, and its kernels may look longer.",
            "If that is not intended, give each its own GPU, with torch.cuda.set_device(local_rank).",
        )


def _with_others(context: Context) -> Iterator[Candidate[Shared]]:
    """Yield the one GPU that most other processes use, for at least half of the time."""
    job, found = context.job, []
    for index, survey in context.surveys.items():
        for name, readings in survey.machine.gpus.items():
            own = next((gpu for gpu in context.gpus if gpu.name == name and index in gpu.users), None)
            span = max(survey.warm_up_end, job.start), job.end
            others = round((readings.mean(Gauge.OTHER_PROCESSES, *span) or 0) - (len(own.ranks) - 1 if own else 0))
            busy = readings.mean(Gauge.GPU_BUSY, *span)
            if others > 0:
                seen = Shared(share=own.busy_share if own else 0, others=others, utilization=busy and busy / 100)
                found.append(Candidate(seen, subject=name, ranks=[job.ranks[index].number or 0]))
    yield from sorted(found, key=lambda one: -one.evidence.others)[:1]


def _of_others(found: Finding[Shared], context: Context) -> Text:
    seen, of_rank = found.evidence, f" of rank {found.ranks[0]}" * (context.rank_count > 1)
    evidence = "If they run kernels, each waits for the others, and this job's kernels look longer."
    if seen.utilization and seen.share and seen.utilization > seen.share + _NOTICEABLE:
        evidence = f"It is {percent(seen.utilization)} busy, and only {percent(seen.share)} with this job's work."
    has_peers = any((rank.world_size or 1) > 1 for rank in context.job.ranks)
    return Text(
        f"{found.subject}{of_rank} is shared with {counted(seen.others, 'other process')}",
        evidence,
        "List them with nvidia-smi.",
        caveat="They may be this job's other ranks, if those touched it before set_device()." if has_peers else None,
    )
