"""The flight recorder, on real processes that run, hang and are killed."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kprof_trace as kp
from kprof_trace._native import CHUNK_BYTES
from kprof_trace.capture.buffer.layout import Answer
from kprof_trace.capture.flight import outside, whereabouts
from kprof_trace.capture.journal import excerpts, snapshot
from tests.support import Seen, kprof, needs_a_quiet_moment, python, reasons, rows, script, span, write
from tests.support import step as profiler_step

LOOP = """
import ctypes, os, signal, sys, threading, time, torch, kprof_trace as kp
x = torch.ones(8, 8)
def train(steps, pause=0):
    for step in range(steps):
        with kp.annotate("forward", index=step):
            (x @ x).relu()
        kp.counter("loss", step / 2), time.sleep(pause), kp.step()
"""


@contextlib.contextmanager
def running(folder, source, *launcher):
    """Start a job, and wait for its first line."""
    command = [sys.executable, *launcher, script(folder, LOOP + source)]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, start_new_session=True) as job:
        try:
            assert job.stdout.readline()
            yield job
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def step_numbers(path):
    return list(kp.load(path).table("steps")["step"])


def test_a_clean_exit_writes_the_last_steps_and_leaves_no_buffer(tmp_path):
    with kp.record(tmp_path / "a.pftrace", keep_last=3, shapes=True) as recording, kp.annotate("epoch"):
        (buffer,) = tmp_path.iterdir()
        assert buffer.stat().st_mode & 0o777 == 0o600
        for step in range(20):
            with kp.annotate("forward", index=step):
                torch.ones(4, 4).mm(torch.ones(4, 4)), kp.mark("here")
            kp.counter("loss", step / 2), kp.step()
    assert os.listdir(tmp_path) == ["a.pftrace"] and not recording.trace.notes
    seen = Seen(tmp_path / "a.pftrace")
    assert [one.args["index"] for one in seen.named("forward")] == step_numbers(tmp_path / "a.pftrace") == [17, 18, 19]
    assert [(one.parent, one.args["flops"]) for one in seen.named("aten::mm")] == [("forward", 128)] * 3
    assert [value for _, value in seen.counters["loss",]] == [8.5, 9, 9.5] and len(seen.named("here")) == 3
    assert abs(seen.slices[0].ts - time.time_ns()) < 60e9


def test_a_time_is_kept():
    with kp.record(keep_last="0.2s") as recording:
        torch.ones(2).sin(), time.sleep(0.3), torch.ones(2).cos()
    assert {"aten::sin", "aten::cos"} & set(recording.trace.table("operators")["name"]) == {"aten::cos"}


def test_a_full_buffer_gives_its_last_whole_steps_and_says_so(monkeypatch):
    monkeypatch.setenv("KPROF_BUFFER_MB", "2")
    x = torch.ones(2)
    with kp.record(keep_last=100) as recording:
        for _ in range(60):
            [x.neg() for _ in range(1000)], kp.step()
    steps, operators = (rows(recording.trace.table(name)) for name in ("steps", "operators"))
    assert reasons(recording.trace) == {"buffer_too_small": 1} and 15 < len(steps) < 30 and steps[-1]["step"] == 59
    assert len(operators) == 1000 * len(steps)


@needs_a_quiet_moment
def test_the_slowest_steps_are_saved_with_their_neighbours(tmp_path):
    stalls = {10 * number: 0.2 if number > 2 else 0.04 for number in range(1, 13)}
    with kp.record(tmp_path / "a.pftrace", save_slow=3.0) as recording:
        for step in range(121):
            with kp.annotate("load"):
                time.sleep(stalls.get(step, 0.005))
            kp.step()
    assert sorted(os.listdir(tmp_path)) == sorted(["a.pftrace", *(f"a.slow{n}.pftrace" for n in range(30, 121, 10))])
    assert step_numbers(tmp_path / "a.slow50.pftrace") == [49, 50, 51]
    assert [one.dur > 0.2e9 for one in Seen(tmp_path / "a.slow50.pftrace").named("load")] == [False, True, False]
    assert reasons(recording.trace)["slow_step_unsaved"] >= 2


@pytest.mark.parametrize("death", ["os.kill(os.getpid(), signal.SIGKILL)", "ctypes.string_at(1)"])
def test_the_last_moments_outlive_the_process(tmp_path, death):
    source = f"""
with kp.record("run.pftrace", keep_last=2):
    train(9)
    if not os.fork():
        x.tan(), kp.step(), sys.exit()
    os.wait()
    with kp.annotate("save"), torch.profiler.record_function("write"):
        {death}
"""
    assert python(tmp_path, LOOP + source, status=None).returncode < 0
    said = kprof("recover", "run.pftrace", cwd=tmp_path).stdout
    assert "in step 9 for" in said and said.index("in save for") < said.index("in write for")
    seen = Seen(tmp_path / "run.pftrace")
    assert step_numbers(tmp_path / "run.pftrace") == [7, 8] and seen.one("write").parent == "save"
    assert reasons(kp.load(tmp_path / "run.pftrace")) == {"range_left_open": 2, "job_died": 1}
    assert not seen.named("aten::tan") and sorted(os.listdir(tmp_path)) == ["job.py", "run.pftrace"]
    assert "no flight recorder's buffer" in kprof("recover", "run.pftrace", cwd=tmp_path, status=2).stderr


def test_a_job_that_hangs_with_the_gil_is_read_from_outside(tmp_path):
    source = """
@torch.library.custom_op("job::stuck", mutates_args=())
def stuck(x: torch.Tensor) -> torch.Tensor:
    print(flush=True)
    ctypes.PyDLL(None).sleep(600)
with kp.record("run.pftrace", keep_last=2, shapes=True):
    train(5)
    worker = threading.Thread(target=x.exp, name="worker")
    worker.start(), worker.join()
    stuck(x)
"""
    with running(tmp_path, source) as job:
        said = kprof("dump", job.pid, "-o", "now.pftrace", cwd=tmp_path).stdout
        assert "in job::stuck([8, 8]) for" in said and "left aten::exp([8, 8])" in said
        assert Seen(tmp_path / "now.pftrace").one("job::stuck").args["kprof_repaired"] == "range_left_open"
        assert "ended no step" in kprof("dump", job.pid, "--steps", 1, "--timeout", 0.2, cwd=tmp_path, status=2).stderr
        assert f"use kprof dump {job.pid}" in kprof("recover", "run.pftrace", cwd=tmp_path, status=2).stderr
    assert "there is no process" in kprof("dump", job.pid, cwd=tmp_path, status=2).stderr


def test_a_healthy_job_records_its_next_steps_on_request(tmp_path):
    source = "print(flush=True)\ntrain(10**6, 0.002)"
    with running(tmp_path, source, "-m", "kprof_trace", "run", "--keep-last", "4") as job:
        command = [sys.executable, "-m", "kprof_trace", "dump", str(job.pid), "--steps", "1000000"]
        with subprocess.Popen(command, cwd=tmp_path) as abandoned:
            while outside.of_process(job.pid)[0].header.answer != Answer.RECORDING:
                time.sleep(0.01)
            abandoned.send_signal(signal.SIGINT)
        while outside.of_process(job.pid)[0].header.answer == Answer.RECORDING:
            time.sleep(0.01)
        for name in ("first.pftrace", "second.json"):
            kprof("dump", job.pid, "--steps", 3, "-o", name, cwd=tmp_path)
            numbers = step_numbers(tmp_path / name)
            assert numbers == [numbers[0] + n for n in range(3)]
            assert [one.args["index"] for one in Seen(tmp_path / name).named("forward")] == numbers
            assert list(kp.load(tmp_path / name).table("kernels")["name"]).count("aten::mm") == 3
        kprof("dump", job.pid, cwd=tmp_path)
        assert len(step_numbers(tmp_path / f"dump-{job.pid}.pftrace")) == 4
        job.terminate(), job.wait()
    assert len(step_numbers(tmp_path / "job.pftrace")) == 4 and not list(tmp_path.glob("*flight*"))


def test_explain_names_the_collective_and_the_rank_that_never_came(tmp_path):
    source = """
import torch.distributed as dist
rank = int(os.fork() > 0) or 2 * int(os.fork() > 0)
with kp.record("run.pftrace", keep_last=3):
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=3)
    for step in range(9):
        if step == 7 and rank == 1:
            with kp.annotate("checkpoint"):
                time.sleep(1.5), print(flush=True), time.sleep(600)
        dist.all_reduce(x), kp.step()
"""
    with running(tmp_path, source):
        pass
    time.sleep(0.1)
    kprof("recover", "run.pftrace", cwd=tmp_path)
    files = sorted(tmp_path.glob("run.rank?.pftrace"))
    found = json.loads(kprof("explain", *files, "--json").stdout)
    assert found["verdict"] == "The job hangs in allreduce: rank 1 never arrived."
    assert found["hang"]["waiting"] == [0, 2] and "Rank 1 is in checkpoint." in found["findings"][0]["evidence"]
    assert "Dump rank 1 too." in kprof("explain", files[0], files[2]).stdout
    assert found["findings"][1]["title"].startswith("The job was killed in step 7")
    assert kp.explain(files[1]).to_dict()["verdict"] == "The job hung in step 7."


def left_open(name, start, tid=41, **more):
    return span(name, start, 9e6 - start, "user_annotation", tid=tid, kprof_repaired="range_left_open", **more)


WAITS, BUSY = left_open("gloo:all_reduce", 3000, 42), [span("aten::mm", 8.99e6 + n, 0.5, tid=43) for n in range(50)]


@pytest.mark.parametrize(
    ("first", "second", "ends_at", "said"),
    [
        ([span("gloo:all_reduce", 3000, 8.9e6, "user_annotation", tid=42)], [], 9e6, "rank 1 never arrived"),
        (
            [span("gloo:all_reduce", 3000, 8e6, "user_annotation", tid=42)],
            [span("gloo:all_reduce", 8e6, 3000, "user_annotation")],
            9e6,
            None,
        ),
        ([WAITS], [], 2e6, "rank 1 ends 7 s sooner"),
        ([WAITS], [left_open("gloo:broadcast", 4000, 42)], 9e6, "different collectives: allreduce, broadcast"),
        ([WAITS], [span("aten::mm", 8.99e6, 5)], 9e6, "waits in allreduce for rank 1, still at work"),
        ([left_open("gloo:recv", 1500, 42)], [], 9e6, None),
        (
            [left_open("gloo:all_reduce", 8.9e6, 42, **{"began earlier by (ns)": 8 * 10**9})],
            [left_open("save", 3000), *BUSY],
            9e6,
            "for up to 8.1 s. Rank 1 is in save.",
        ),
    ],
)
def test_what_is_a_hang_on_the_host(tmp_path, first, second, ends_at, said):
    for rank, (last, end) in enumerate([(first, 9e6), (second, ends_at)]):
        earlier = [
            profiler_step(0, 1000, 1000),
            span("c10d::allreduce_", 1100, 10),
            span("gloo:all_reduce", 1200, 100, "user_annotation", tid=44),
        ]
        snapshot = {"ph": "i", "name": "kprof dump", "pid": 41, "tid": 41, "ts": end, "args": {"job runs on": False}}
        write(tmp_path / f"{rank}.json", [*earlier, *last, snapshot], distributedInfo={"rank": rank, "world_size": 2})
    found = kp.explain(tmp_path).to_dict()
    assert said in found["verdict"] + found["findings"][0]["evidence"] if said else not found["hang"]["collective"]
    assert "gloo:recv" not in {row["name"] for row in found["path"]}


@pytest.mark.parametrize(("end", "hangs"), [(9e6, True), (4e3, False)])
def test_collectives_that_go_to_a_device_are_counted(tmp_path, end, hangs):
    def issued(number, name="allreduce"):
        facts = {"Collective name": name, "Process Group Name": "7", "Seq": number}
        return span("record_param_comms", 100 * number, 10, **facts)

    snapshot = {"ph": "i", "name": "kprof dump", "pid": 41, "tid": 41, "ts": end, "args": {"job runs on": False}}
    for rank, last in enumerate([[issued(12, "_allgather_base"), issued(13)], [issued(40, "send")]]):
        events = [issued(10), issued(11), *last, snapshot]
        write(tmp_path / f"{rank}.json", events, distributedInfo={"rank": rank, "world_size": 2})
    verdict = kp.explain(tmp_path).to_dict()["verdict"]
    assert (verdict == "The job hangs in allgather number 12 of group 7: rank 1 never arrived.") == hangs


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keep_last": 0}, "not a number of steps"),
        ({"keep_last": 2.5}, "not a number of steps"),
        ({"keep_last": True}, "not a number of steps"),
        ({"save_slow": 1}, "not a factor above 1"),
        ({"save_slow": 3}, "needs a path"),
        ({"keep_last": 3, "stacks": True}, "combined with stacks"),
        ({"keep_last": 3, "flush_every": 1}, "combined with steps or flush_every"),
    ],
)
def test_wrong_options_are_refused(options, cause):
    with pytest.raises(kp.TraceError, match=cause):
        kp.record(**options).start()


@pytest.fixture(scope="module")
def buffer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("buffer")
    with kp.record(folder / "a.pftrace", keep_last=50, shapes=True, sampling=False):
        for step in range(10):
            with kp.annotate("forward", index=step):
                torch.ones(2, requires_grad=True).sin().sum().backward(), kp.mark("here")
            kp.counter("loss", step), kp.step()
        with next(folder.iterdir()).open("rb") as file:
            return file.read(3 * CHUNK_BYTES)


def read(content):
    taken = snapshot.take(lambda size, offset: bytes(content[offset : offset + size]), None)
    assert list(whereabouts.lines(taken, is_running=False))
    return kp.Trace(excerpts.timeline_of(taken, ending="now"))


@settings(max_examples=40)
@given(st.integers(0, 32 * 400))
def test_a_torn_record_costs_only_itself(buffer, place):
    def operators(trace):
        return {(row["name"], row["start_ns"], row["end_ns"]) for row in rows(trace.table("operators"))}

    damaged = bytearray(buffer)
    chunk = next(at for at in (CHUNK_BYTES, 2 * CHUNK_BYTES) if b"aten::sin" in buffer[at : at + CHUNK_BYTES])
    damaged[chunk + 64 + place] ^= 0x10
    whole, rest = operators(read(buffer)), read(damaged)
    assert reasons(rest)["torn_record"] == 1 and operators(rest) < whole and len(operators(rest)) == len(whole) - 1


PLACES = st.one_of(
    st.integers(0, 150),
    st.integers(1 << 16, (1 << 16) + 300),
    st.integers(1 << 17, (1 << 17) + 300),
    *(st.integers(at - 4000, at + 2000) for at in (CHUNK_BYTES, 2 * CHUNK_BYTES)),
    st.integers(3 * CHUNK_BYTES - 4000, 3 * CHUNK_BYTES - 9),
)


@settings(max_examples=int(os.environ.get("KPROF_FUZZ_BUFFERS", 150)))
@given(st.lists(st.tuples(PLACES, st.binary(min_size=1, max_size=8)), min_size=1, max_size=12), st.none() | PLACES)
def test_any_damage_gives_a_trace_or_a_clear_error(buffer, tmp_path_factory, edits, cut):
    damaged, path = bytearray(buffer), tmp_path_factory.getbasetemp() / "damaged.pftrace"
    for place, content in edits:
        damaged[place : place + len(content)] = content
    try:
        trace = read(damaged[:cut])
    except kp.TraceError as error:
        assert "buffer" in str(error) or "damaged header" in str(error)
    else:
        assert len(kp.load(trace.save(path)).table("events")["name"]) == len(trace.table("events")["name"])
