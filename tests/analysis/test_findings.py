"""What the engine does for every finding, and the agreement of `summary` and `explain` on stragglers."""

import re

import numpy as np
import pytest

import kprof_trace as kp
from kprof_trace.analysis.explain import findings
from kprof_trace.analysis.explain.candidates import Candidate, Evidence, with_faster_tasks
from kprof_trace.analysis.explain.graph.assembly import JobGraph
from kprof_trace.analysis.explain.rule import Rule, Text, Topic
from tests.analysis.simulator import Run
from tests.analysis.test_explain import explain, random_job, stall, training
from tests.support import ROOT, kernel, launch, span, write


@pytest.fixture
def register(monkeypatch):
    return lambda *rules: monkeypatch.setattr(findings, "RULES", [*findings.RULES, *rules])


def test_the_manual_lists_every_finding_and_no_other():
    page = (ROOT / "docs" / "findings.md").read_text()
    listed = re.findall(r"^## ([\w-]+)$.*?Kind:\*\* `(\w+)`\.(?: \*\*Standard fix:\*\* `([\w-]+)`)?", page, re.M | re.S)
    assert sorted(listed) == sorted((rule.id, rule.kind, rule.fix or "") for rule in findings.RULES)


def test_ids_are_unique_and_only_those_are_superseded():
    ids = [rule.id for rule in findings.RULES]
    assert len(set(ids)) == len(ids)
    assert {name for rule in findings.RULES for name in rule.supersedes} <= {*ids, *Topic}


class Stated(Rule[Evidence]):
    """A finding of the whole job, with no change to simulate."""

    def __init__(self, name, topic, supersedes=()):
        self.id = self.kind = name
        self.topic, self.supersedes = topic, supersedes

    def detect_in_job(self, context, observations):
        yield Candidate(Evidence())

    def describe(self, found, context):
        return Text(f"It is {self.id}", "It was seen.", "Look.")


def test_events_come_first_then_savings_known_and_unknown_then_warnings(tmp_path, register):
    register(Stated("vague", Topic.SPEED), Stated("cold", Topic.WARNING), Stated("dead", Topic.EVENT))
    report = kp.explain(training(stall).save(tmp_path))
    found = report.to_dict()
    savings = [(one["id"], one["saving_ns"] is None) for one in found["findings"]]
    assert savings == [("dead", True), ("input", False), ("vague", True), ("cold", True)]
    assert found["verdict"] == "It is dead."
    assert ["cannot show" in line for line in str(report).splitlines() if "Saves:" in line] == [False, True]
    assert len(report.table("findings")["saving_ns"]) == 4


@pytest.mark.parametrize("superseded", ["input", Topic.SPEED])
def test_a_finding_supersedes_by_id_or_by_topic(tmp_path, register, superseded):
    register(Stated("dead", Topic.EVENT, (superseded,)), Stated("cold", Topic.WARNING))
    assert [one["id"] for one in explain(tmp_path, training(stall))["findings"]] == ["dead", "cold"]


class Faster(Rule[Evidence]):
    """Each kernel whose name matches is a subject, and takes no time once fixed."""

    def __init__(self, pattern, supersedes=()):
        self.id = self.kind = pattern
        self.supersedes = supersedes

    def detect(self, graph):
        for task, row in enumerate(graph.tasks.row):
            if re.fullmatch(self.id, name := graph.host.part.name(row)):
                yield from with_faster_tasks(graph, np.array([task]), 0, Evidence(), name)

    def describe(self, found, context):
        return Text(found.subject, "It is slow.", "Remove it.")


def test_a_symptom_is_kept_only_if_it_still_saves_enough_after_its_causes_fix(tmp_path, register):
    register(Faster("a", supersedes=("a|b",)), Faster("a|b"))
    events = [launch(0, 1), launch(5, 2), kernel("a", 10, 5000, 1), kernel("b", 5010, 4000, 2)]
    found = kp.explain(write(tmp_path / "a.json", events)).to_dict()["findings"]
    assert [(one["id"], one["title"]) for one in found] == [("a", "a"), ("a|b", "b")]


def test_of_many_candidates_only_those_on_the_critical_path_are_simulated(tmp_path, register, monkeypatch):
    """A hundred longer kernels run beside the one that matters."""
    register(Faster(r"k\d+"))
    simulate, simulated = JobGraph.simulate, []
    monkeypatch.setattr(
        JobGraph, "simulate", lambda job, change: simulated.extend(change.edge) or simulate(job, change)
    )
    events = [launch(0, 1), launch(5, 2), kernel("gemm", 10, 40_000, 1), kernel("k0", 40_010, 10_000, 2)]
    for n in range(1, 101):
        events += [launch(5 + 5 * n, 2 + n), kernel(f"k{n}", 10 + 5 * n, 20_000, 2 + n, stream=7 + n)]
    (found,) = kp.explain(write(tmp_path / "a.json", events)).to_dict()["findings"]
    assert (found["title"], found["saving_ns"], len(set(simulated))) == ("k0", 10_000_000, 1)


def test_every_long_range_of_a_part_is_reported(tmp_path):
    events = [span(f"phase {n}", 10_000 * n, 10_000, "user_annotation") for n in range(7)]
    found = kp.explain(write(tmp_path / "a.json", events)).to_dict()["findings"]
    assert sorted(one["range"] for one in found) == [f"phase {n}" for n in range(7)]


@pytest.mark.parametrize("seed", range(6))
def test_no_change_saves_more_than_its_upper_bound(tmp_path, monkeypatch, seed):
    bound, pairs = JobGraph.max_saving, []

    def checked(job, change):
        pairs.append((job.baseline.span_ns - job.simulate(change).span_ns, bound(job, change)))
        return pairs[-1][1]

    monkeypatch.setattr(JobGraph, "max_saving", checked)
    explain(tmp_path, Run(*random_job(seed)))
    assert pairs and all(saving <= most for saving, most in pairs)


def named_by_both(trace):
    explained = [one["ranks"] for one in kp.explain(trace).to_dict()["findings"] if one["id"] == "straggler"]
    return explained, [row["rank"] for row in kp.summarize(trace).to_dict()["stragglers"]]


@pytest.mark.parametrize("late", range(4))
def test_summary_and_explain_name_the_same_straggler(tmp_path, late):
    run = training(lambda rank, _: rank.launch("attention", 4000 if rank.number == late else 1000), ranks=4)
    assert named_by_both(kp.merge(run.save(tmp_path), align="none")) == ([[late]], [late])


def test_a_rank_that_passes_on_a_delay_is_not_the_straggler(tmp_path):
    """Rank 2 is slow. Rank 1 waits for it in one group, and is then later still for rank 0 in another."""
    kernels = {
        0: [("gemm", 0, 1000, None), ("AllReduce", 1000, 4200, [0, 1])],
        1: [("gemm", 0, 1000, None), ("AllGather", 1000, 4100, [1, 2]), ("AllReduce", 5100, 100, [0, 1])],
        2: [("gemm", 0, 5000, None), ("AllGather", 5000, 100, [1, 2])],
    }
    for rank, own in kernels.items():
        events = []
        for n, (name, start, length, group) in enumerate(own, 1):
            facts = {"Process Group Name": name, "Process Group Ranks": str(group)} if group else {}
            name = f"ncclKernel_{name}" if group else name
            events += [launch(5 * n, n), kernel(name, 20 + start, length, n, **facts)]
        write(tmp_path / f"{rank}.json", events, distributedInfo={"rank": rank, "world_size": 3})
    assert named_by_both(kp.merge(tmp_path, align="none")) == ([[2]], [2, 1])
