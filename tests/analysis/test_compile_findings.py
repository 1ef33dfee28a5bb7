"""Findings about torch.compile and CUDA graphs, on invented traces. Each has a near miss."""

import pytest

from kprof_trace.analysis.explain.compiled import advice_for_guard
from tests.analysis.invented import Job, ids

LOOKUP = "TorchDynamo Cache Lookup"


def only(found, wanted):
    (one,) = [one for one in found["findings"] if one["id"] == wanted]
    return one


def replay(job, at, runtime="cuda"):
    """Replay a graph of 2 ms, and wait for it. That takes 2,020 µs."""
    end = job.run("gemm", at, at + 12, 2000, call=f"{runtime}GraphLaunch", call_time=10)
    job.call(f"{runtime}DeviceSynchronize", at + 11, end + 4)


def guarded(folder, check, python=0):
    job = Job()
    for at in job.steps([check + python + 2030] * 6):
        job.add(LOOKUP, at + python + 1, check)
        job.add("Torch-Compiled Region: 3/0", at + python + check + 2, 13)
        replay(job, at + python + check + 3)
    return job.explain(folder)


@pytest.mark.parametrize("check", [300, 1500])
def test_slow_guards_supersede_their_symptoms(tmp_path, check):
    found = guarded(tmp_path, check)
    assert ids(found) == ["guards"]
    assert found["findings"][0]["saving_ns_per_step"] == pytest.approx(1000 * check, rel=0.02)
    assert "skip_guard_eval_unsafe" in found["findings"][0]["code"]


def test_quick_guards_are_no_finding_and_slow_ones_hide_no_other_work(tmp_path):
    assert ids(guarded(tmp_path, 40)) == []
    found = guarded(tmp_path, 1500, python=1000)
    assert "guards" in ids(found) and only(found, "host-work")["title"].startswith("Python")


def capturing(folder, steps, runtime="cuda", marks_steps=True):
    job, at = Job(), 0
    lengths = [2030 + 5000 * (number in steps) for number in range(12)]
    if marks_steps:
        list(job.steps(lengths))
    for length in lengths:
        if length > 2030:
            job.call(f"{runtime}StreamBeginCapture", at + 1, at + 20)
            job.call(f"{runtime}LaunchKernel", at + 400, at + 405)
            job.call(f"{runtime}StreamEndCapture", at + 800, at + 900)
            job.call(f"{runtime}GraphInstantiate", at + 900, at + 5000)
        at += length
        replay(job, at - 2025, runtime)
    return job.explain(folder)


@pytest.mark.parametrize("marks_steps", [True, False])
@pytest.mark.parametrize(("runtime", "steps"), [("cuda", range(12)), ("hip", range(1, 12, 3))])
def test_graphs_that_are_captured_again_and_again(tmp_path, runtime, steps, marks_steps):
    found = capturing(tmp_path, steps, runtime, marks_steps)
    assert ids(found)[0] == "graph-recapture" and "host-work" not in ids(found)
    assert found["findings"][0]["saving_ns"] == pytest.approx(5e6 * len(steps), rel=0.05)
    assert found["findings"][0]["title"].startswith(runtime.upper())


@pytest.mark.parametrize("marks_steps", [True, False])
@pytest.mark.parametrize("steps", [[0], [1], [0, 1, 2]])
def test_a_capture_at_the_start_is_warm_up(tmp_path, steps, marks_steps):
    assert "graph-recapture" not in ids(capturing(tmp_path, steps, marks_steps=marks_steps))


@pytest.mark.parametrize("steps", [[1], [2, 3], [9]])
def test_a_capture_that_does_not_recur_is_left_out(tmp_path, steps):
    found = capturing(tmp_path, steps)
    assert ids(found) in (["warm-up"], ["warm-up", "slow-step"]) and found["verdict"].startswith("GPU-bound")
    assert found["unprofiled_step_ns"] == pytest.approx(2030e3, rel=0.02)


def broken(folder, work, nested=True, last_is_eager=False):
    """Three graphs, with 100 µs of overhead before each one's work."""
    job, each = Job(), work + 100
    for at in job.steps([3 * each + 10] * 6):
        for number in range(3):
            start = at + number * each
            job.add(LOOKUP, start + 1, 10)
            if number < 2 or not last_is_eager:
                length = (3 - number if nested else 1) * each - 12
                job.add(f"Torch-Compiled Region: {number}/0", start + 12, length)
            job.add("aten::mm", start + 100, work - 1)
    return job.explain(folder)


def test_graph_breaks_are_counted_from_nested_regions(tmp_path):
    found = only(broken(tmp_path, 400), "graph-break")
    assert "2 graph breaks" in found["evidence"] and "fullgraph=True" in found["code"]
    assert found["saving_ns_per_step"] == pytest.approx(200_000, rel=0.1)


def test_cheap_breaks_and_separate_functions_are_no_finding(tmp_path):
    assert ids(broken(tmp_path, 20_000)) == []
    assert "graph-break" not in ids(broken(tmp_path, 400, nested=False))


@pytest.mark.parametrize("nested", [True, False])
def test_guards_that_lead_to_no_compiled_code_show_eager_work(tmp_path, nested):
    found = only(broken(tmp_path, 20_000, nested, last_is_eager=True), "graph-break")
    assert "runs eagerly" in found["title"] and found["saving_ns"] is None
    assert found["evidence_ns"] == pytest.approx(6 * 20e6, rel=0.02)


def recompiling(folder, first_version):
    job = Job()
    for number, at in enumerate(job.steps([42_000] * 5)):
        for function, start, time in ((0, at, 10_000), (1, at + 11_000, 30_000)):
            job.add("dynamo", start, time, "user_annotation")
            job.add(f"Torch-Compiled Region: {function}/{first_version + number}", start + time + 1, 900)
            job.add("aten::mm", start + time + 2, 890)
    return only(job.explain(folder), "recompile")


def test_recompiles_gain_in_the_long_run_only_if_the_limit_was_raised(tmp_path):
    ending, lasting = recompiling(tmp_path, 1), recompiling(tmp_path, 300)
    assert "costliest function is compiled function 1" in ending["evidence"] and "eagerly" in ending["evidence"]
    assert (ending["saving_ns"], ending["saving_ns_per_step"]) == (pytest.approx(200e6, rel=0.01), None)
    assert lasting["saving_ns_per_step"] == pytest.approx(40e6, rel=0.01) and "eagerly" not in lasting["evidence"]


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ("G['Config'].name == 'size 3'", "Config.name is a string"),
        ("self._modules['head'].count == -12", "self.head.count = torch.tensor(self.head.count)"),
        ("rate == 1e-05", "rate is a Python number"),
        ("tensor 'batch['ids']' size mismatch at index 1. expected 3, actual 5", "mark_dynamic(batch['ids'], 1)"),
        ("x.size()[0] == 1", "Pad the inputs"),
        ("tensor 'x' dtype mismatch. expected Float, actual Double", "the same dtype"),
        ("len(self.seen) == 1", "The length of self.seen"),
        ("___check_obj_id(hook, 140695604151248), type=<class 'function'>", "hook is checked by its id"),
        ("Cache line invalidated because L['___stack0'] got deallocated", "across a graph break"),
        ("GLOBAL_STATE changed: grad_mode", "grad mode"),
        ("{unheard of}", "Keep what the guard checks"),
    ],
)
def test_the_advice_fits_the_guard(reason, expected):
    assert expected in " ".join(filter(None, advice_for_guard(reason)))


def test_time_in_a_compiled_function_gets_no_advice_about_threads(tmp_path):
    job = Job()
    for at in job.steps([5000] * 6):
        job.add("Torch-Compiled Region: 0/0", at + 1, 4990)
        job.add("aten::mm", at + 4000, 900)
    found = only(job.explain(tmp_path), "host-work")
    assert "fullgraph=True" in found["advice"] and "thread" not in found["advice"]
