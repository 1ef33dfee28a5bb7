"""The interface of a finding: a `Rule` detects candidates, and describes those that `engine` decides to report."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Generic, NamedTuple

import numpy as np

from kprof_trace.analysis.explain import gpus
from kprof_trace.analysis.explain.candidates import Candidate, E
from kprof_trace.analysis.explain.graph import critical_path
from kprof_trace.analysis.explain.graph.assembly import JobGraph
from kprof_trace.analysis.explain.graph.machine import Readings
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.summary import pipelines
from kprof_trace.knowledge.kernel_names import ShortNames
from kprof_trace.model.machine import Gauge
from kprof_trace.model.notes import Note, missed_work
from kprof_trace.model.reasons import Reason

MIN_SHARE = 0.05  # of the run, that a fix must save to be reported
_FREE_CORE = 0.3  # with less of one, moving work to another thread gains nothing
SPECULATIVE_MIN_SHARE = 0.1  # the same, where the simulated fix is a guess at what the code could become


class Topic(Enum):
    """Findings are reported in this order."""

    EVENT = auto()  # something that happened to the job, such as a hang. Its title is the verdict
    MACHINE = auto()  # the machine holds the job back, which makes every other figure larger. Its title is the verdict
    BLIND_SPOT = auto()  # something that the trace lacks, and without which the job cannot be judged
    SPEED = auto()  # advice, with the saving of its fix where that is known
    WARNING = auto()  # something to know about the trace. It promises no saving


class Text(NamedTuple):
    title: str
    evidence: str
    advice: str
    assumes: str | None = None  # what the simulation takes the fix to do, worded to follow "Saves 5 ms, if"
    caveat: str | None = None
    code: str | None = None  # the line to write


class Context:
    """The whole job's graph, and what rules need to know about the trace that it came from."""

    def __init__(self, job: JobGraph, notes: Sequence[Note]) -> None:
        self.job, self.notes = job, notes
        self.rank_count = len({rank.number for rank in job.ranks})
        self.losses = [note.reason for note in notes if note.severity == "loss"]
        self.producers = {subgraph.producer for subgraph in job.subgraphs}
        # Only then does advice about torch, or about the options of `record()`, apply.
        self.is_torch = not any(producer.traces_any_language for producer in self.producers)
        self.runs_python = any(subgraph.runs_python for subgraph in job.subgraphs)
        self.uses_accelerator = any(subgraph.uses_accelerator for subgraph in job.subgraphs)
        self.short_names = ShortNames(name for subgraph in job.subgraphs for name in subgraph.kernels)
        self.lacks_gpu = any(subgraph.survey.lacks_gpu for subgraph in job.subgraphs)
        # By each rank's index among the job's.
        self.surveys = {int(rank): own.survey for rank, own in zip(job.rank_of_subgraph, job.subgraphs, strict=True)}
        self.memory = [device for subgraph in job.subgraphs for device in subgraph.memory]
        self.has_only_memory = not any(own.kernels for own in job.subgraphs) and any(
            note.reason == Reason.ONLY_MEMORY.code for note in notes
        )
        self.pipelines = pipelines.find([subgraph.messages for subgraph in job.subgraphs])
        self.stages = pipelines.stages(self.pipelines)

        path = critical_path.find(job)
        self.gpus = gpus.find(job, path)
        self.path = gpus.guard(job, path, self.gpus)  # as recorded
        self.recorded_ns = self.path.own_ns  # its length, without excluded time
        self.is_guarded = self.path is not path
        self.baseline_path = critical_path.find(job, cost_factor=1)
        self.length_ns = self.baseline_path.own_ns  # of the run with no profiler, and without excluded time

    def share_of_run(self, share: float) -> float:
        return max(share * self.length_ns, 1)

    def _cpus(self, ranks: Collection[int]) -> Iterator[tuple[str, Readings, tuple[int, int]]]:
        """For each of these ranks, yield its host, the readings of its CPU, and its time after any warm-up."""
        for index, survey in self.surveys.items():
            rank = self.job.ranks[index]
            if (rank.number or 0) in ranks:
                yield rank.host, survey.machine.cpu, (max(survey.warm_up_end, self.job.start), self.job.end)

    def cores(self, ranks: Collection[int]) -> tuple[float, float] | None:
        """Return the cores that one of these ranks uses, and those that are free for it, if they were read."""
        found, hosts = [], Counter(rank.host for rank in self.job.ranks)
        for host, cpu, span in self._cpus(ranks):
            if (free := cpu.free_cores(*span)) is not None:
                found.append((cpu.own_cores(*span), free / hosts[host]))
        return min(found, key=lambda one: one[1], default=None)

    def do_workers_sleep(self, ranks: Collection[int]) -> bool:
        """Return whether these ranks' child processes use so little CPU that they must be waiting, as for a disk."""
        found = []
        for _, cpu, span in self._cpus(ranks):
            children, own = cpu.mean(Gauge.CHILDREN, *span), cpu.mean(Gauge.USED, *span)
            # Workers that compute would use more than the process that waits for them, even on a full machine.
            found.append(children is not None and children < min(own or 0, _FREE_CORE))
        return bool(found) and all(found)

    def lacks_free_core(self, ranks: Collection[int]) -> bool:
        return (cores := self.cores(ranks)) is not None and cores[1] < _FREE_CORE

    def time_named(self, *names: str) -> int:
        """Return the time on the recorded path that has one of these names."""
        return int(self.path.duration[np.array([name in names for _, name in self.job.labels])[self.path.label]].sum())

    @property
    def frames_caveat(self) -> str | None:
        """The caveat for a finding about the host's overhead, which recording Python frames inflates."""
        if any(subgraph.has_frames for subgraph in self.job.subgraphs):
            return "Recording Python stacks slows the CPU. Their cost is taken out, but check this without them."
        return None


@dataclass(eq=False, kw_only=True)
class Finding(Candidate[E]):
    """A candidate of the whole job, with what the engine has worked out about it."""

    rule: Rule[E]
    is_summed: bool  # it was detected in parts, and its evidence is the sum over `ranks`
    is_minor: bool = False  # it saves less than its threshold, and is reported because of `Rule.report_anyway`
    period: int | None = None  # in steps, if it recurs regularly and not in every step
    cause: Finding[Any] | None = None  # see `Rule.find_cause`

    @property
    def topic(self) -> Topic:
        return self.rule.topic_of(self)


class Rule(ABC, Generic[E]):
    """A subclass sets `id` and `kind`, overrides `detect` or `detect_in_job`, and defines `describe`.

    Instances have no state, since they are shared between threads and sent to other processes.
    """

    id: str  # stable, and listed in docs/findings.md
    kind: str  # a coarser class, which several findings may share
    topic = Topic.SPEED
    fix: str | None = None  # the id of the automatic fix that applies, if there is one
    min_share = MIN_SHARE
    needs_gpu_records = True  # otherwise it is reported without them too, though with no saving
    lists_steps = False  # whether the evidence names its steps, if there are only a few
    # The ids, or whole topics, of findings that are symptoms of this one. When this is reported they are not, unless
    # they still save enough after its fix. If two findings supersede each other and have the same subject, they are
    # two views of one problem, and the one that saves more is reported.
    supersedes: tuple[str | Topic, ...] = ()
    # The ids of findings that are listed before this one even if they save less, since their fixes come first.
    comes_after: tuple[str, ...] = ()

    def detect(self, graph: PartGraph) -> Iterable[Candidate[E]]:
        """Find candidates in one part. This runs on any worker, so they must pickle."""
        return ()

    def observe(self, graph: PartGraph) -> object:
        """Return what `detect_in_job` needs to know about one part. This runs on any worker, so it must pickle."""
        return None

    def detect_in_job(self, context: Context, observations: Sequence[Any]) -> Iterable[Candidate[E]]:
        """Find candidates in the whole job. `observations` has the result of `observe` for each of its subgraphs."""
        return ()

    def applies(self, context: Context) -> bool:
        """If the job's work was not recorded, the few events that were would be blamed for all of its time."""
        is_blind = missed_work(context.notes) or (context.lacks_gpu and self.needs_gpu_records)
        return self.topic is not Topic.SPEED or not is_blind

    def threshold(self, candidate: Candidate[E], context: Context) -> float:
        """Return the time that a candidate's change must save. A candidate without a change is always reported."""
        return context.share_of_run(self.min_share)

    def knows_saving(self, candidate: Candidate[E]) -> bool:
        """If not, the candidate's change is only the most that a fix could do, which decides whether to report it."""
        return True

    def most_saved(self, found: Finding[E], context: Context) -> float:
        """Return the largest share of the run that the fix can save, for a reason that the graph does not show."""
        return 1

    def fix_of(self, found: Finding[E], context: Context) -> str | None:
        return self.fix

    def topic_of(self, found: Finding[E]) -> Topic:
        return self.topic

    def can_cause(self, other: Finding[Any]) -> bool:
        """Whether a finding that `supersedes` lists may be a symptom of this rule's in the case at hand."""
        return True

    def listed_after(self, found: Finding[E], other: Finding[Any]) -> bool:
        return other.rule.id in self.comes_after

    def report_anyway(self, candidate: Candidate[E], context: Context) -> bool:
        """Whether to report a candidate that saves something, but less than the threshold."""
        return False

    def find_cause(self, found: Finding[E], others: Sequence[Finding[Any]]) -> Finding[Any] | None:
        """Pick another finding to merge into this one, which then takes its source location and its period."""
        return None

    @abstractmethod
    def describe(self, found: Finding[E], context: Context) -> Text: ...

    def details(self, evidence: E) -> dict[str, Any]:
        """Return values for top-level keys of the JSON, which `Explanation` must declare."""
        return {}
