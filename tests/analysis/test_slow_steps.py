"""A slow step and what it has beyond the usual one, on invented GPU jobs whose figures are arithmetic."""

import random

import pytest

import kprof_trace as kp
from tests.analysis.invented import Job, ids
from tests.support import kprof

USUAL = [("gemm", 500, 64)] * 4


def trace(plans):
    """Each step is a list of kernels, each with its time and rows, or of slices on the host with their category."""
    job = Job()
    lengths = [sum(time + 20 for _, time, _ in plan) for plan in plans]
    for at, plan in zip(job.steps(lengths), plans, strict=True):
        for name, time, rows in plan:
            if isinstance(rows, str):
                job.add(name, at, time + 20, rows)
            else:
                if name == "evaluate":
                    job.add(name, at, time + 20, "user_annotation")
                job.add("aten::mm", at + 1, 8, **({"Input Dims": [[rows, 32], [32, 32]]} if rows else {}))
                job.call("cudaDeviceSynchronize", at + 10, job.run("gemm", at + 2, at + 15, time) + 2)
            at += time + 20
    return job


def with_step(slow, usual=USUAL, count=12, at=7):
    return trace([slow if number == at else usual for number in range(count)])


@pytest.mark.parametrize(
    ("slow", "kind", "extra", "words"),
    [
        ([*USUAL, ("evaluate", 9000, 64)], "range", 9000, 'the range "evaluate", which the usual steps lack'),
        (USUAL * 5, "calls", 8000, "20 calls of gemm, against 4"),
        (
            [("gemm", 3000, 512)] * 4,
            "shapes",
            10_000,
            "larger shapes, which take 6.0 times as long: gemm has [[512, 32]",
        ),
        ([("gemm", 3000, 64)] * 4, "slower", 10_000, "on the same shapes, which take 6.0 times as long"),
        ([("Python GC", 9000, "python_gc"), *USUAL], "collection", 9000, "garbage collection"),
        ([("load batch", 9000, "user_annotation"), *USUAL], "range", 9000, '"load batch"'),
        ([("entire_frame_compile", 9000, "user_annotation"), *USUAL], "compilation", 9000, "a compilation"),
    ],
)
def test_the_difference_is_named(tmp_path, slow, kind, extra, words):
    report = with_step(slow).explain(tmp_path)
    found, (first,) = report["slow_step"], report["slow_step"]["differences"]
    assert (found["step"], found["usual_ns"], found["time_ns"]) == (
        7,
        2_080_000,
        1000 * sum(t + 20 for _, t, _ in slow),
    )
    assert first["kind"] == kind and first["extra_ns"] == pytest.approx(1000 * extra, rel=0.01)
    assert words in next(one["evidence"] for one in report["findings"] if one["id"] == "slow-step")
    assert (ids(report)[0] == "slow-step") == (kind != "compilation")  # a first compilation is warm-up


def test_two_differences_are_both_given(tmp_path):
    slow = [*[("gemm", 2000, 256)] * 4, ("Python GC", 4000, "python_gc")]
    found = with_step(slow).explain(tmp_path)["slow_step"]["differences"]
    assert [(one["kind"], round(one["extra_ns"] / 1e6)) for one in found] == [("shapes", 6), ("collection", 4)]


def test_without_shapes_larger_inputs_are_only_likely(tmp_path):
    report = with_step([("gemm", 4000, 0)] * 4, [("gemm", 500, 0)] * 4).explain(tmp_path)
    assert (
        report["slow_step"]["differences"][0]["kind"] == "longer" and "likeliest" in report["findings"][0]["evidence"]
    )


def test_a_numbered_range_is_not_new(tmp_path):
    job = trace([[(f"phase {n}", 9000 if n == 5 else 100, "user_annotation"), *USUAL] for n in range(12)])
    assert job.explain(tmp_path)["slow_step"]["differences"][0]["kind"] == "python"


@pytest.mark.parametrize("seed", range(8))
def test_steps_that_vary_or_recur_have_no_outlier(tmp_path, seed):
    chance = random.Random(seed)
    times = [500 * 1.1**n for n in range(24)] if seed % 2 else [500, 500, 500, 5000] * 6
    chance.shuffle(times)
    assert "slow_step" not in trace([[("gemm", round(time), 64)] * 4 for time in times]).explain(tmp_path)


def test_an_outlier_in_a_long_run_is_only_a_note(tmp_path):
    report = with_step(USUAL * 4, count=200, at=150).explain(tmp_path)
    assert report["verdict"].startswith("GPU-bound") and ids(report)[-1] == "slow-step"


def test_compare_sets_one_step_against_the_others(tmp_path):
    path = with_step([("gemm", 3000, 512)] * 4).save(tmp_path)
    gate = kp.compare(path, step=7).to_dict()["gate"]
    assert (gate["before_ns"], gate["after_ns"]) == (2_080_000, 12_080_000)
    said = kprof("compare", "job.json", "--step", 7, cwd=tmp_path).stdout
    assert said.startswith("job.json, other steps → step 7\nStep time is 12.1 ms in that step") and "runs" not in said
    assert "the steps are: 0 to 11" in kprof("compare", path, "--step", 12, status=2).stderr
    assert "within one trace" in kprof("compare", path, path, "--step", 1, status=2).stderr
