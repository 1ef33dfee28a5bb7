"""What is not the job's steady work is left out and named, and savings hold in the long run."""

import random

import pytest

import kprof_trace as kp
from kprof_trace.analysis.explain.graph import profiler_cost
from tests.analysis.invented import Job, ids, on_path
from tests.support import Seen, kernel, kprof, script

pytestmark = pytest.mark.usefixtures("free_profiler")
A100 = {"deviceProperties": [{"id": 0, "name": "NVIDIA A100-SXM4-80GB"}]}


def excluded(found):
    assert sum(row["total_ns"] for row in found["path"]) == found["span_ns"]
    assert sum(row["share"] for row in found["kinds"]) == pytest.approx(1)
    return {row["name"]: row["total_ns"] / 1000 for row in found["path"] if row["kind"] == "excluded"}


def synchronous(job, at, time=2000):
    job.call("cudaDeviceSynchronize", at + 10, job.run("gemm", at, at + 12, time) + 4)


@pytest.mark.parametrize("recorded", [False, True])
def test_work_that_was_queued_earlier_is_lead_in(tmp_path, recorded):
    job = Job()
    job.run("fill", 0, 10, 4, stream=9)
    job.events += [kernel("earlier", 5, 29_995, 1)] * recorded
    for number, at in enumerate(job.steps([100] * 5)):
        job.run("gemm", at + 20, 30_000 + 2000 * number, 2000)
    found, (device,) = job.explain(tmp_path), kp.summarize(job.save(tmp_path)).to_dict()["devices"]
    assert excluded(found) == {"lead-in: work queued before the trace began": 30_000}
    assert (found["bound"], found["step_ns"], found["gpus"][0]["busy_share"]) == ("compute", 2_000_000, 1)
    assert (device["idle_ns"], device["lead_in_ns"]) == (0, 0 if recorded else 29_986_000)
    assert found["idle"][0]["idle_ns"] == 0


def test_a_first_sync_that_waits_for_nothing_recorded_is_lead_in(tmp_path):
    job = Job()
    job.call("cudaStreamSynchronize", 0, 30_000)
    synchronous(job, 30_005)
    found = job.explain(tmp_path)
    assert (list(excluded(found).values()), found["bound"], ids(found)) == ([30_000], "compute", [])


def test_a_later_sync_that_returns_late_is_no_lead_in(tmp_path):
    job = Job()
    synchronous(job, 0), synchronous(job, 3000)
    job.call("cudaDeviceSynchronize", 6010, job.run("gemm", 6000, 6012, 2000) + 30_000)
    synchronous(job, 40_000)
    assert excluded(job.explain(tmp_path)) == {}


def test_a_late_start_in_the_middle_of_a_trace_is_no_lead_in(tmp_path):
    job = Job()
    job.add("aten::sort", 0, 50_000), job.run("gemm", 50_000, 52_000, 1000)
    assert excluded(job.explain(tmp_path)) == {}


def test_a_slow_first_step_is_warm_up_and_a_later_one_is_not(tmp_path):
    def with_a_pause_in(slow):
        job = Job()
        lengths = [2020 + 90_000 * (number == slow) for number in range(8)]
        for at, length in zip(job.steps(lengths), lengths, strict=True):
            synchronous(job, at + length - 2020)
        return job.explain(tmp_path)

    first, later = with_a_pause_in(0), with_a_pause_in(5)
    assert (first["bound"], ids(first), first["step_ns"]) == ("compute", ["warm-up"], 2_020_000)
    assert list(excluded(first).values()) == [92_020] and first["findings"][0]["saving_ns"] is None
    slow, pause = later["findings"]
    assert slow["title"] == "Step 5 took 45.6 times as long as the usual one"
    assert (pause["id"], pause["saving_ns_per_step"]) == ("host-work", None)
    assert pause["saving_ns"] == pytest.approx(90_000_000, rel=0.001)
    assert "Saves: 90 ms, once" in str(kp.explain(tmp_path / "job.json"))
    assert ids(kp.explain(kp.load(tmp_path / "job.json").select(steps="5:8")).to_dict()) == ["host-work"]


@pytest.mark.parametrize("record", ["Lazy Function Loading", None])
def test_first_launches_are_warm_up_in_a_trace_with_no_steps(tmp_path, record):
    job, at = Job(), 0
    for name in ("a", "b", "c"):
        job.run(name, at, at + 8010, 10, call_time=8005)
        if record:
            job.add(record, at + 2, 8000, "overhead", pid=-1, tid=0)
        at += 8030
    synchronous(job, at)
    found = job.explain(tmp_path)
    assert (found["bound"], ids(found)) == ("compute", ["warm-up"])
    assert on_path(found, "excluded") == pytest.approx(2 * 8030 + 8005, rel=0.002)


def compiling(tmp_path, steps):
    job = Job()
    lengths = [2020 + 50_000 * (number in steps) for number in range(12)]
    for at, length in zip(job.steps(lengths), lengths, strict=True):
        if length > 2020:
            job.add("dynamo", at, 50_000, "user_annotation")
        synchronous(job, at + length - 2020)
    return job.explain(tmp_path)


def test_compilation_is_warm_up_only_if_it_ends(tmp_path):
    assert ids(compiling(tmp_path, [0, 2])) == ["warm-up", "slow-step"]
    (found, *_) = compiling(tmp_path, range(12))["findings"]
    assert found["id"] == "recompile" and found["saving_ns_per_step"] == pytest.approx(50_000_000, rel=0.1)


def test_the_profilers_stalls_are_credited_to_no_fix(tmp_path):
    job = Job()
    lengths = [2020 + 3000 * (number in (2, 5)) for number in range(8)]
    for at, length in zip(job.steps(lengths), lengths, strict=True):
        if length > 2020:
            job.add("aten::mul", at, 3000), job.add("Activity Buffer Request", at, 3000, "overhead", pid=-1, tid=0)
        synchronous(job, at + length - 2020)
    report = kp.explain(job.save(tmp_path))
    found = report.to_dict()
    assert (excluded(found), ids(found)) == ({"the profiler's own stalls": 6000}, ["profiler-overhead"])
    assert "Left out: 6 ms of the profiler's own stalls." in str(report)
    kprof("explain", "job.json", "-o", "drawn.pftrace", cwd=tmp_path)
    assert sum(one.dur for one in Seen(tmp_path / "drawn.pftrace").named("left out")) == 6_000_000


def serving(tmp_path, name, gaps, work="execute_model", category="user_annotation"):
    job, at = Job(), 0
    for gap in gaps:
        synchronous(job, at), job.add(work, at, 2018, "user_annotation")
        if name:
            job.add(name, at + 2020, gap, category)
        at += 2020 + gap
    synchronous(job, at)
    return job.explain(tmp_path)


@pytest.mark.parametrize("name", ["await next request", "queue_wait", "Idle", None])
def test_a_server_that_waits_for_requests_has_nothing_to_save(tmp_path, name):
    chance = random.Random(1)
    found = serving(tmp_path, name, [12_000 + round(chance.expovariate(1 / 60_000)) for _ in range(12)])
    assert (found["bound"], ids(found)) == ("compute", ["idle-server"])


IRREGULAR = [12_000, 90_000, 30_000, 50_000] * 3


@pytest.mark.parametrize(
    ("name", "gaps", "options"),
    [
        *((name, IRREGULAR, {}) for name in ("tokenize", "evict_idle_sessions", "get_request_features")),
        (None, [40_000] * 12, {}),
        (None, IRREGULAR, {"work": "forward"}),
        ("job.py(3): tokenize", IRREGULAR, {"category": "python_function"}),
    ],
)
def test_the_jobs_own_pauses_are_no_wait_for_requests(tmp_path, name, gaps, options):
    assert ids(serving(tmp_path, name, gaps, **options)) == ["host-work"]


def test_frames_show_a_wait_for_requests(tmp_path):
    assert ids(serving(tmp_path, "selectors.py(451): select", IRREGULAR, "forward", "python_function")) == [
        "idle-server"
    ]


@pytest.mark.parametrize("slow", [[9], [9, 10]])
def test_one_stall_is_told_from_the_same_cost_in_every_step(tmp_path, slow):
    job = Job()
    lengths = [9020 + 200_000 * (number in slow) for number in range(20)]
    for at, length in zip(job.steps(lengths), lengths, strict=True):
        job.add("load batch", at, length - 6020, "user_annotation"), synchronous(job, at + length - 6020, 6000)
    report = kp.explain(job.save(tmp_path))
    _, loading, sync = report.to_dict()["findings"]
    assert (loading["saving_ns_per_step"], loading["saving_ns"]) == (3_000_000, 60_000_000 + 200_000_000 * len(slow))
    assert sync["saving_ns_per_step"] == pytest.approx(3_000_000, rel=0.05)
    text = " ".join(str(report).split())
    assert f"3 ms of each 9.02 ms step without a stall (33.3%), and {200 * len(slow)} ms once" in text
    assert "the usual one takes 9.02 ms, and is GPU-bound" in text


def test_a_prefill_is_no_warm_up(tmp_path):
    job = Job()
    lengths = [60_020, *[2020] * 8]
    for at, length in zip(job.steps(lengths), lengths, strict=True):
        synchronous(job, at, length - 20)
    assert excluded(job.explain(tmp_path)) == {}


def test_no_fix_of_the_gpu_takes_a_step_below_what_the_cpu_needs(tmp_path):
    """The CPU needs 8 ms of a 10 ms step, and the GPU starts three steps behind."""
    job = Job()
    job.events.append(kernel("earlier", 0, 30_000, 1))
    for number, at in enumerate(job.steps([8000] * 5)):
        job.run("ncclDevKernel_AllReduce", at, 30_000 + 10_000 * number, 9000)
        job.run("gemm", at + 10, 39_000 + 10_000 * number, 1000)
        for time in range(at + 20, at + 7900, 100):
            job.add("aten::view", time, 50)
    found = job.explain(tmp_path, {"nccl": 0})
    assert (found["findings"][0]["id"], found["findings"][0]["saving_ns_per_step"]) == ("communication", 2_000_000)
    assert found["findings"][0]["saving_ns"] == 10_000_000 and found["what_if"]["step_after_ns"] == 8_000_000


@pytest.mark.parametrize(
    ("operator", "waits_in", "members"),
    [
        ("aten::linear", "aten::item", {}),
        ("aten::linear", "aten::copy_", A100),
        ("aten::_mps_linear", "aten::copy_", {}),
    ],
)
def test_nothing_is_blamed_on_the_cpu_when_the_gpu_is_not_in_the_trace(tmp_path, operator, waits_in, members):
    job = Job()
    for at in job.steps([20_000] * 4):
        job.add(operator, at, 30), job.add(waits_in, at + 40, 15_000)
    found = job.explain(tmp_path, **members)
    assert (found["bound"], ids(found)) == ("unknown", ["missing-gpu-records"]) and on_path(found, "host") < 400
    assert found["verdict"].startswith("No verdict")


def test_a_cpu_job_on_a_machine_with_a_gpu_has_a_verdict(tmp_path):
    job = Job()
    for at in job.steps([20_000] * 4):
        job.add("aten::mm", at, 19_900), job.add("aten::item", at + 19_950, 5)
    found = job.explain(tmp_path, **A100)
    assert (found["bound"], ids(found)) == ("compute", []) and found["verdict"].startswith("Compute-bound")


@pytest.mark.parametrize("take_turns", [True, False])
def test_processes_that_take_turns_on_a_gpu_are_one_device(tmp_path, take_turns):
    paths = []
    for rank in range(2):
        job, delay = Job(), 2000 * take_turns
        for at in range(2000 * rank * take_turns, 40_000, 2000 + delay):
            job.call("cudaStreamSynchronize", at + 10, job.run("gemm", at, at + 12 + delay, 1980) + 2)
        paths.append(job.save(tmp_path, f"{rank}.json", distributedInfo={"rank": rank}, host_name="a", **A100))
    trace = kp.merge(paths, align="none")
    found, devices = kp.explain(trace, {"gemm": 0.5}).to_dict(), kp.summarize(trace).to_dict()["devices"]
    assert [gpu["ranks"] for gpu in found["gpus"]] == ([[0, 1]] if take_turns else [[0], [1]])
    assert (found["bound"], ids(found)) == ("compute", ["shared-gpu"] if take_turns else [])
    assert [device["shared_by"] for device in devices] == ([[0, 1]] if take_turns else [None, None])
    assert found["what_if"]["step_after_ns"] == pytest.approx(found["step_ns"] / 2, rel=0.05)
    assert all(device["busy_ns"] > 0.98 * device["span_ns"] for device in devices)


@pytest.mark.parametrize(
    ("share", "bound", "alternative"), [(0.9, "compute", None), (0.6, "compute", "host"), (0.1, "host", None)]
)
def test_the_verdict_is_that_of_the_job_with_no_profiler(tmp_path, monkeypatch, share, bound, alternative):
    """Each step has 1 ms of computing and 2 ms of Python, of which the profiler takes a share."""

    def cost(host, spans):
        length = spans[1] - spans[0]
        return profiler_cost.ProfilerCost((length * share * (length > 1_500_000)).astype(int), 0.25, False)

    monkeypatch.setattr(profiler_cost, "of_intervals", cost)
    job = Job()
    for at in job.steps([3000] * 4):
        job.add("aten::mm", at + 2000, 1000)
    found = job.explain(tmp_path)
    assert (found["bound"], found["alternative_bound"], found["profiler_cost"]) == (bound, alternative, "estimated")
    assert (found["step_ns"], found["unprofiled_step_ns"]) == (3_000_000, round(3_000_000 - 2_000_000 * share))
    assert found["findings"][0]["saving_ns_per_step"] == round(2_000_000 * (1 - share))
    assert ("may be CPU-bound" in found["verdict"]) == (alternative is not None)


def test_the_imports_of_a_real_script_are_not_its_verdict(tmp_path):
    source = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(768, 768), torch.nn.ReLU(), torch.nn.Linear(768, 768))
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        for _ in range(12):
            optimizer.zero_grad(), model(torch.ones(512, 768)).mean().backward(), optimizer.step()
    """
    kprof("run", script(tmp_path, source, "train.py"), cwd=tmp_path)
    found = kp.explain(tmp_path / "train.pftrace").to_dict()
    assert found["bound"] == "compute" and "warm-up" in ids(found) and not {"host-work", "gc"} & {*ids(found)}
    assert on_path(found, "excluded") * 1000 > found["span_ns"] - 12 * found["step_ns"]


@pytest.mark.parametrize(("building", "is_left_out"), [(300_000, True), (3_000_000, False)])
def test_what_lies_between_the_slow_calls_of_a_cold_start_is_start_up(tmp_path, building, is_left_out):
    job, at = Job(), building + 5_000_000
    job.add("aten::uniform_", 0, building)
    job.call("cudaDeviceGetStreamPriorityRange", building, at)
    for number in range(20):
        job.run(f"gemm_{number}", at + 1000 * number, at + 1000 * number + 10, 990)  # so that no steps are inferred
    found = job.explain(tmp_path)
    assert (found["bound"], "host-work" in ids(found)) == (("compute", False) if is_left_out else ("host", True))


@pytest.mark.parametrize(("stalls", "period"), [((3, 9, 15), "every 6 steps"), ((11, 17), "")])
def test_a_period_must_hold_all_through_the_run(tmp_path, stalls, period):
    job = Job()
    lengths = [1000 + 20_000 * (number in stalls) for number in range(20)]
    for at, length in zip(job.steps(lengths), lengths, strict=True):
        job.add("load batch", at, length - 990, "user_annotation")
        job.add("aten::mm", at + length - 990, 990)
    assert job.explain(tmp_path)["findings"][0]["title"].partition(", ")[2] == period
