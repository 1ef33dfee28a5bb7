"""`annotate`, `mark`, `counter` and `step`, with no framework."""

import asyncio
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import kprof_trace as kp
from tests.support import Seen, need, reasons, rows, run, script

AWKWARD_NAMES = [
    'say "hi"',
    "C:\\new\\table",
    "two\nlines",
    "</script>'; drop table slice; --",
    "日本語 🚀",
    "x" * 70_000,
]


def record(path=None, **options):
    return kp.record(path, sources=[], **options)


def test_ranges_marks_counters_and_steps(tmp_path):
    before = time.time_ns()
    with record(tmp_path / "run.pftrace") as recording:
        for index in range(2):
            with kp.annotate("outer", index=index), kp.annotate("inner"):
                kp.mark("checkpoint", saved=True)
            kp.counter("loss", np.float32(0.5) / (index + 1))
            kp.step()
        with kp.annotate("after the last step"):
            pass
    seen = Seen(recording.path)
    assert [(s.parent, s.args) for s in seen.named("outer")] == [(None, {"index": 0}), (None, {"index": 1})]
    assert [(s.parent, s.dur, s.args) for s in seen.named("checkpoint")] == [("inner", 0, {"saved": True})] * 2
    assert [value for _, value in seen.counters["loss",]] == [0.5, 0.25]
    assert [s.name for s in seen.slices if s.row[-1] == "steps"] == ["ProfilerStep#0", "ProfilerStep#1"]
    steps = {row["name"]: row["step"] for row in rows(recording.trace.table("ranges"))}
    assert (steps["outer"], steps["after the last step"]) == (1, None)
    assert before <= seen.slices[0].ts <= seen.slices[-1].ts <= time.time_ns()


def test_any_text_is_a_name_and_any_value_an_argument(tmp_path):
    class Unprintable:
        def __str__(self):
            raise RuntimeError

    array = np.zeros((2, 3))
    alive = weakref.ref(array)
    with record(tmp_path / "run.pftrace") as recording:
        for name in [*AWKWARD_NAMES, "half \ud800", 7]:
            with kp.annotate(name):
                pass
        kp.mark("values", array=array, odd=Unprintable(), nan=float("nan"), big=2**80, shape=(1, np.int8(2)), raw=b"[")
        del array
        assert alive() is None
        kp.counter("loss", float("inf"))
    assert {s.name for s in Seen(recording.path).slices} >= {*AWKWARD_NAMES, "half \\ud800", "7"}
    (values,) = (row["args"] for row in rows(recording.trace.table("events")) if row["name"] == "values")
    assert values == {
        "array": "ndarray(float64, [2, 3])",
        "odd": "<Unprintable>",
        "nan": "nan",
        "big": 2**80,
        "shape": [1, 2],
        "raw": "b'['",
    }
    assert reasons(recording.trace) == {"counter_not_numeric": 1}


def test_threads_share_one_range_object_and_get_their_own_rows(tmp_path):
    shared, together = kp.annotate("work"), threading.Barrier(4)

    def work():
        with shared:
            together.wait()
            for _ in range(500):
                with shared:
                    pass

    with record(tmp_path / "run.pftrace"):
        threads = [threading.Thread(target=work, name=f"loader {n}") for n in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    found = Seen(tmp_path / "run.pftrace").named("work")
    assert len(found) == 2004
    assert sorted(s.row[-1][-10:] for s in found if s.parent is None) == [f"(loader {n})" for n in range(4)]


def test_a_decorator_made_before_the_recording_works_in_it():
    @kp.annotate("fib", kind="recursive")
    def fib(n):
        """Docstring."""
        return n if n < 2 else fib(n - 1) + fib(n - 2)

    assert (fib(3), fib.__name__, fib.__doc__) == (2, "fib", "Docstring.")
    with record() as recording:
        fib(3)
    assert list(recording.trace.table("ranges")["name"]) == ["fib"] * 5


def test_interleaved_tasks_are_timed_while_they_run(tmp_path):
    @kp.annotate("request")
    async def request(wait, done):
        await wait.wait()
        done.set()

    @kp.annotate("stream")
    async def stream():
        yield 1
        yield 2

    async def serve():
        first, second, third = (asyncio.Event() for _ in range(3))
        calls = request(first, second), request(second, third)
        kp.mark("created")
        tasks = [asyncio.create_task(call) for call in calls]
        await asyncio.sleep(0)
        kp.mark("both waiting")
        first.set()
        await asyncio.gather(*tasks)
        return [item async for item in stream()]

    with record(tmp_path / "run.pftrace"):
        assert asyncio.run(serve()) == [1, 2]
    seen = Seen(tmp_path / "run.pftrace")
    one, two = seen.named("request")
    assert seen.one("created").ts < one.ts < two.ts < seen.one("both waiting").ts < one.ts + one.dur < two.ts + two.dur
    assert seen.one("stream").ts > two.ts + two.dur


def test_a_range_left_open_is_closed_and_marked():
    outside, left_open = kp.annotate("began before"), kp.annotate("left open")
    outside.__enter__()
    with record() as recording:
        outside.__exit__(None, None, None)
        left_open.__enter__()
    left_open.__exit__(None, None, None)
    found = [(row["name"], row["args"]) for row in rows(recording.trace.table("ranges"))]
    assert found == [("left open", {"kprof_repaired": "range_left_open"})]


def test_a_disabled_recording_does_nothing(tmp_path, capsys):
    with kp.record(tmp_path / "no" / "run.pftrace", enabled=False) as recording, kp.annotate("idle"):
        recording.step()
        kp.counter("unread", pytest.fail)
    assert (recording.trace, list(tmp_path.iterdir()), capsys.readouterr().err) == (None, [], "")


def test_a_system_clock_that_is_set_is_noted_and_stretches_no_range(tmp_path):
    need("faketime")
    source = """
        import os, kprof_trace as kp
        with kp.record("run.pftrace"), kp.annotate("across"):
            os.environ["FAKETIME"] = "+3600s"
    """
    settings = {"FAKETIME_NO_CACHE": "1", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    run("faketime", "-f", "+0s", sys.executable, script(tmp_path, source), cwd=tmp_path, env=settings)
    (note,) = kp.load(tmp_path / "run.pftrace").notes
    assert (note.reason, note.detail) == ("clock_stepped", "by 3,600 s")
    assert Seen(tmp_path / "run.pftrace").one("across").dur < 60 * 10**9
