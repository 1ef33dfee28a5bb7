"""`kprof compare`."""

import gzip
import json
import random
import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kprof_trace as kp
from tests.support import ROOT, Seen, kernel, kprof, launch, need, public, reasons, run, span, step, write


def run_file(path, kernels, steps=6, jitter=0.0, scale=1.0, seed=0, marked=True, **members):
    """`kernels` maps a name to its calls in a step and the µs of each."""
    generator, events, time = random.Random(seed), [], 1
    for number in range(steps):
        start = time
        for name, (calls, length) in kernels.items():
            for _ in range(calls):
                duration = round(length * scale * (1 + generator.gauss(0, jitter)), 3)
                events += [
                    span("aten::mm", time, 0.9),
                    launch(time + 0.1, len(events), 0.5),
                    kernel(name, time + 1, duration, len(events)),
                ]
                time = round(time + 1 + duration, 3)
        events += [step(number, start, round(time - start, 3))] * marked + [
            span("forward", start, 50, "user_annotation")
        ]
    return write(path, events, **members)


def verdicts(report, table="kernels"):
    return [(row["name"], row["verdict"]) for row in report.to_dict()[table]]


def test_rows_are_ranked_and_calls_are_told_from_time_per_call(tmp_path):
    before = run_file(
        tmp_path / "a.json", {"longer": (2, 100), "more": (2, 100), "steady": (1, 100), "gone": (1, 30)}, 4
    )
    after = run_file(tmp_path / "b.json", {"longer": (2, 250), "more": (4, 100), "steady": (1, 100), "new": (1, 50)}, 9)
    report = kp.compare(before, after)
    assert verdicts(report) == [
        ("longer", "unconfirmed"),
        ("more", "unconfirmed"),
        ("new", "added"),
        ("gone", "removed"),
        ("steady", "same"),
    ]
    longer, more = report.to_dict()["kernels"][:2]
    assert (report.to_dict()["per"], longer["before_ns"], longer["after_ns"]) == ("step", 200_000, 500_000)
    assert [(row["change_from_calls_ns"], row["change_per_call_ns"]) for row in (longer, more)] == [
        (0, 300_000),
        (200_000, 0),
    ]
    assert (verdicts(report, "operators"), verdicts(report, "annotations")[-1]) == (
        [("aten::mm", "unconfirmed")],
        ("forward", "same"),
    )
    assert max(map(len, str(report).splitlines())) <= 100


def test_a_change_is_weighed_against_its_own_rows_spread(tmp_path):
    def report(jitter):
        files = (run_file(tmp_path / f"{s}.json", {"k": (1, 100)}, 6, jitter, 1 + 0.08 * s, seed=s) for s in (0, 1))
        return kp.compare(*files, fail_above=5)

    assert [(verdicts(r), r.to_dict()["gate"]["verdict"]) for r in map(report, (0.01, 0.25))] == [
        ([("k", "unconfirmed")], "failed"),
        ([("k", "same")], "inconclusive"),
    ]


def test_repeated_runs_give_run_to_run_noise(tmp_path):
    for side, scales in {"before": (1.0, 1.2, 0.9), "after": (1.2, 1.0, 1.15), "slow": (1.9, 2.0, 2.1)}.items():
        (tmp_path / side).mkdir()
        for index, scale in enumerate(scales):
            for rank in (0, 1):
                run_file(
                    tmp_path / side / f"{index}.{rank}.json",
                    {"k": (3, 100)},
                    scale=scale,
                    distributedInfo={"rank": rank},
                )
    kprof("compare", tmp_path / "before" / "0.0.json", tmp_path / "after" / "0.0.json", "--fail-above", 5, status=1)
    found = kp.compare(tmp_path / "before", tmp_path / "after", fail_above=5).to_dict()
    assert (found["runs"], found["gate"]["noise_from"], found["gate"]["passed"]) == ([3, 3], "runs", False)
    assert 5 < found["gate"]["change_percent"] < found["gate"]["noise_percent"]
    assert "FAILED" in kprof("compare", tmp_path / "before", tmp_path / "slow", "--fail-above", 5, status=1).stdout


@pytest.mark.parametrize(
    ("runs", "scale", "first", "row"),
    [
        (1, 1, "No real change shows.", "same"),
        (1, 1.2, "The change may not be real.", "unconfirmed"),
        (1, 0.8, "The change may not be real.", "unconfirmed"),
        (1, 3, "The change is very likely real.", "unconfirmed"),
        (4, 1, "No real change shows.", "same"),
        (4, 1.2, "The slowdown is real.", "slower"),
        (4, 0.8, "The speed-up is real.", "faster"),
    ],
)
def test_the_first_sentence_says_whether_the_change_is_real(tmp_path, runs, scale, first, row):
    before, after = (
        [run_file(tmp_path / f"{side}{n}.json", {"k": (1, 100 + n)}, scale=own) for n in range(runs)]
        for side, own in (("a", 1), ("b", scale))
    )
    report = kp.compare(before, after)
    assert str(report).splitlines()[1].startswith(first) and verdicts(report) == [("k", row)]
    assert ("One run on each side cannot show how processes vary" in str(report)) == (runs == 1)


def test_without_steps_totals_are_judged_by_the_threshold_alone(tmp_path):
    before = run_file(tmp_path / "a.json", {"a": (1, 100), "b": (1, 100)}, 1)
    after = run_file(tmp_path / "b.json", {"a": (1, 120), "b": (1, 100)}, 1, marked=False)
    found = kp.compare(before, after, fail_above=15, metric="device").to_dict()
    assert (found["per"], *map(found["gate"].get, ("metric", "change_percent", "noise_percent", "passed"))) == (
        "total",
        "device",
        10,
        None,
        False,
    )
    assert {note["reason"] for note in found["notes"]} == {"noise_unknown", "steps_on_one_side"}
    kprof("compare", before, after, "--fail-above", 15, "--filter", "^a$", status=1)
    assert "needs steps in both" in kprof("compare", before, after, "--metric", "step", status=2).stderr
    assert "matches no kernel" in kprof("compare", before, after, "--filter", "typo", status=2).stderr
    empty = write(tmp_path / "c.json", [span("idle", 1, 1, "user_annotation")])
    assert "after side has no kernels" in kprof("compare", before, empty, "--fail-above", 5, status=2).stderr


@given(st.integers(0, 999), st.integers(1, 5), st.booleans())
def test_a_trace_against_itself_is_the_same_and_does_not_fail(tmp_path, seed, steps, marked):
    path = run_file(tmp_path / "a.json", {"a": (3, 100), "b": (1, 9)}, steps, 0.2, seed=seed, marked=marked)
    report = kp.compare(path, kp.load(path), fail_above=0, strict=False)
    assert ({verdict for _, verdict in verdicts(report)}, report.to_dict()["gate"]["passed"]) == ({"same"}, True)


def test_two_ranks_and_two_devices_of_one_trace(tmp_path):
    files = [run_file(tmp_path / f"rank{rank}.json", {"k": (1, 100 + 50 * rank)}) for rank in (0, 1)]
    merged = kp.merge(files).save(tmp_path / "all.pftrace")
    pair = write(tmp_path / "pair.json", [step(0, 1, 999), kernel("k", 1, 100), kernel("k", 1, 150, device=1)])
    for arguments in ([merged, "--ranks", "0,1"], [pair, "--devices", "0,1"]):
        found = json.loads(kprof("compare", *arguments, "--json", "--fail-above", 10, status=1).stdout)
        assert [(row["before_ns"], row["after_ns"]) for row in found["kernels"]] == [(100_000, 150_000)]


def test_the_steps_of_both_runs_are_lined_up_and_keep_their_lengths(tmp_path):
    def save(name, lengths):
        events, start = [], 50
        for number, length in enumerate(lengths):
            events += [
                step(number, start, length),
                launch(start + 1, number + 1),
                kernel("k", start + 5, 20, number + 1),
            ]
            start += length
        return write(tmp_path / name, events)

    kprof("compare", save("a.json", [100, 300, 100]), save("b.json", [200, 40, 70]), "-o", tmp_path / "both.pftrace")
    seen = Seen(tmp_path / "both.pftrace")
    for side, lengths in (("Trace 1 · before", [100, 300, 100]), ("Trace 2 · after", [200, 40, 70])):
        own = [one for one in seen.slices if one.row[1] == side]
        steps = [(one.ts // 1000, one.dur // 1000) for one in own if one.category == "user_annotation"]
        assert steps == list(zip([0, 200, 500], lengths, strict=True))
        assert [one.ts // 1000 for one in own if one.name == "k"] == [5, 205, 505]
    idle = [one.dur // 1000 for one in seen.overview if (one.name, one.row[1]) == ("Idle", "Trace 2 · after")]
    assert sum(idle) == (200 - 20) + (40 - 20)  # and none of the time for which it waits to be lined up


def test_both_runs_start_together_on_one_timeline(tmp_path):
    before = run_file(tmp_path / "a.json", {"k": (1, 100)}, baseTimeNanoseconds=1_700_000_000 * 10**9)
    kprof("compare", before, run_file(tmp_path / "b.json", {"k": (1, 200)}), "-o", tmp_path / "both.pftrace")
    seen = Seen(tmp_path / "both.pftrace")
    assert sorted((s.row[1], s.ts) for s in seen.named("ProfilerStep#0") if s.category == "user_annotation") == [
        ("Trace 1 · before", 0),
        ("Trace 2 · after", 0),
    ]
    assert len(seen.arrows) == 12 and all(a.row[1] == b.row[1] for a, b in seen.arrows)
    assert "runs_start_together" in reasons(kp.load(tmp_path / "both.pftrace"))


@pytest.mark.parametrize("name", ["tracelens/qwen_h100", "hta/nccl_args"])
def test_a_slowdown_planted_in_a_real_trace_ranks_first_and_fails_the_gate(tmp_path, name):
    original = public(f"real/{name}.json.gz")
    target = [row for row in kp.summarize(original).to_dict()["kernels"] if row["kind"] == "compute"][1]["name"]
    document = json.loads(gzip.decompress(original.read_bytes()))
    for event in document["traceEvents"]:
        if event.get("name") == target:
            event["dur"] *= 2
    planted = write(tmp_path / "planted.json", json.dumps(document))
    found = json.loads(
        kprof("compare", original, planted, "--fail-above", 3, "--metric", "device", "--json", status=1).stdout
    )
    assert (found["kernels"][0]["name"], found["kernels"][0]["verdict"]) == (target, "unconfirmed")
    assert {row["verdict"] for row in found["kernels"][1:]} == {"same"}
    kprof("compare", original, original, "--fail-above", 0, "--no-strict")


def test_two_vendors_line_up_by_operator():
    found = kp.compare(*(public(f"real/tracelens/qwen_{gpu}.json.gz") for gpu in ("h100", "mi300"))).to_dict()
    shared = {row["name"]: row for row in found["operators"] if row["verdict"] not in ("added", "removed")}
    assert {"aten::mm", "aten::addmm", "aten::mul", "aten::scaled_dot_product_attention"} <= shared.keys()
    assert sum(row["before_ns"] for row in shared.values()) > 0.95 * sum(row["before_ns"] for row in found["kernels"])


def test_the_torch_against_tinygrad_example(tmp_path):
    need("clang")
    text = run(sys.executable, ROOT / "examples" / "torch_vs_tinygrad.py", cwd=tmp_path).stdout
    assert re.search(r"aten::mm .* removed", text) and re.search(r"r_\S+ .* added", text)
    assert re.search(r"\n  layer .* (unconfirmed|same)\n", text)
    assert len({s.row[1] for s in Seen(tmp_path / "both.pftrace").named("layer")}) == 2
