"""CUDA: the real bindings against a stand-in driver."""

import sys
import textwrap

import pytest

import kprof_trace as kp
from tests.support import ROOT, Seen, converted, kernel, launch, need, needs_a_quiet_moment, python, reasons, rows, run

PRELUDE = """
import ctypes, json, time, kprof_trace as kp
fake = ctypes.CDLL("libcuda.so.1")
"""
EPILOGUE = """
names = ["inits", "contexts made", "contexts pushed", "streams", "events", "spoiled captures", "waits for the job"]
assert {name: fake.fake_count(name.encode()) for name in names} == dict.fromkeys(names, 0)
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    need("g++")
    folder = tmp_path_factory.mktemp("driver")
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    run("g++", *flags, ROOT / "tests" / "capture" / "fake_libcuda.cpp", "-o", folder / "libcuda.so.1")
    return folder


def job(folder, driver, source, *wrapper):
    (folder / "job.py").write_text(PRELUDE + textwrap.dedent(source) + EPILOGUE)
    return run(*wrapper, sys.executable, "job.py", cwd=folder, env={"LD_LIBRARY_PATH": str(driver)})


def test_only_the_gpu_in_use_is_registered(tmp_path, driver):
    job(tmp_path, driver, 'with kp.record("run.pftrace"): pass')
    shown = Seen(tmp_path / "run.pftrace").one("device registration")
    assert shown.row[1:] == ("GPU 1 · Stand-in GPU",)
    assert (shown.args["uuid"], shown.args["multiprocessors"]) == ("GPU-10101010-1010-1010-1010-101010101010", 132)
    assert shown.args["peak_bytes_per_s"] == 3352.32e9


def test_a_range_lands_where_its_stream_ran_it(tmp_path, driver):
    source = """
        with kp.record("run.pftrace"):
            fake.fake_backlog(0x70, 30_000_000)
            for index in range(3):
                with kp.annotate("late", stream=0x70, index=index):
                    time.sleep(0.005)
    """
    job(tmp_path, driver, source)
    found = Seen(tmp_path / "run.pftrace").named("late")
    on_host, on_device = (
        [s for s in found if s.category == kind] for kind in ("user_annotation", "gpu_user_annotation")
    )
    assert [(s.row[-1], s.args) for s in on_device] == [("CUDA stream 0x70 · ranges", {"index": n}) for n in range(3)]
    for host, device in zip(on_host, on_device, strict=True):
        # The events are recorded inside the host's range, and run 30 ms later.
        assert (
            host.ts - 20_000
            <= device.ts - 30_000_000
            < device.ts + device.dur - 30_000_000
            <= host.ts + host.dur + 20_000
        )
        assert device.dur >= 4_990_000


def test_an_hour_of_drift_and_float32_costs_no_precision(tmp_path, driver):
    # Both clocks jump forwards together, a second at a time, as if the job ran for an hour.
    need("faketime")
    source = """
        import os
        with kp.record("run.pftrace"):
            for second in range(3600):
                os.environ["FAKETIME"] = f"+{second}"
                with kp.annotate("tick", stream=0x70):
                    pass
        assert fake.fake_count(b"events made") < 1900
    """
    job(tmp_path, driver, source, "env", "FAKETIME_NO_CACHE=1", "faketime", "-f", "+0")
    trace = kp.load(tmp_path / "run.pftrace")
    ticks = rows(trace.table("ranges"))
    on_host, on_device = ([t for t in ticks if (t["device"] is None) == wanted] for wanted in (True, False))
    assert on_host[-1]["start_ns"] - on_host[0]["start_ns"] > 3599 * 10**9
    outside = [
        max(h["start_ns"] - d["start_ns"], d["end_ns"] - h["end_ns"]) for h, d in zip(on_host, on_device, strict=True)
    ]
    assert sorted(outside)[-36] < 5000  # uncorrected, drift alone would reach 180 ms
    assert trace.table("devices")["drift_ppm"][0] == pytest.approx(-50, abs=0.1)


def test_the_job_never_waits_for_an_anchor_behind_its_own_work(tmp_path, driver):
    source = """
        import types
        with kp.record("run.pftrace"):
            fake.fake_fill_shared_queue(400_000_000)
            with kp.annotate("queued", stream=types.SimpleNamespace(native_handle=0x70)):  # as torch.Stream has
                pass
    """
    job(tmp_path, driver, source)
    host, device = sorted(Seen(tmp_path / "run.pftrace").named("queued"), key=lambda s: s.ts)
    assert device.row[-1] == "CUDA stream 0x70 · ranges" and device.ts > host.ts + host.dur


@needs_a_quiet_moment
def test_the_flight_recorder_times_steps_on_the_device_and_never_waits(tmp_path, driver):
    source = """
        with kp.record("run.pftrace", keep_last=30, save_slow=3):
            backlog = 0
            for step in range(14):  # the host runs ahead, and stalls in step 8 while the device still has work
                backlog += 10**6 * {8: 20 - 30, 10: 150}.get(step, 20)
                time.sleep(0.03 * (step == 8))
                fake.fake_backlog(0, backlog)
                kp.step()
    """
    job(tmp_path, driver, source)
    trace = kp.load(tmp_path / "run.pftrace")
    times = trace.table("steps")["time_ns"] / 1e6
    assert 149 < times[10] < 165 and 19 < sorted(times)[7] < 25 and reasons(trace) == {"device_work_not_kept": 1}
    assert [path.name for path in tmp_path.glob("run.slow*")] == ["run.slow10.pftrace"]
    assert Seen(tmp_path / "run.pftrace").one("step 10").row[1:] == ("GPU 1", "steps")


def test_a_capture_is_left_alone(tmp_path, driver):
    source = """
        with kp.record("run.pftrace"):
            fake.fake_capture(0x70)
            with kp.annotate("captured", stream=0x70), kp.annotate("beside it", stream=0x80):
                pass
            fake.fake_capture(-1)
    """
    job(tmp_path, driver, source)
    seen = Seen(tmp_path / "run.pftrace")
    assert (len(seen.named("captured")), len(seen.named("beside it"))) == (1, 2)
    assert reasons(kp.load(tmp_path / "run.pftrace")) == {"stream_range_untimed": 1}


@pytest.mark.parametrize("hide_bindings", [False, True])
def test_no_driver_and_no_bindings_is_no_error(tmp_path, hide_bindings):
    source = f"""
        import sys, kprof_trace as kp
        if {hide_bindings}: sys.modules["cuda.bindings"] = None
        else: import cuda.bindings.driver
        with kp.record() as plain: pass
        with kp.record() as timed, kp.annotate("work", stream=object()): pass
        print([[note.reason for note in r.trace.notes] for r in (plain, timed)], timed.trace.table("ranges")["name"])
    """
    assert python(tmp_path, source).stdout == "[[], ['stream_range_untimed']] ['work']\n"


def test_each_graph_launch_becomes_a_numbered_replay(tmp_path):
    events = [launch(1, 9), kernel("alone", 5, 1, 9)]
    for number, start in enumerate((10, 50)):
        events.append(launch(start, number, name="cudaGraphLaunch"))
        events += [
            kernel("node", start + 10 + 5 * n, 4, number, 7 + n, **{"graph id": 3, "graph node id": n}) for n in (0, 1)
        ]
    seen, _ = converted(tmp_path, events)
    assert [(s.ts, s.dur, s.args["graph replay"], s.args["entries"]) for s in seen.named("CUDA graph 3")] == [
        (20_000, 9000, 0, 2),
        (60_000, 9000, 1, 2),
    ]
    assert [(s.args["graph replay"], s.args["graph node id"]) for s in seen.named("node")] == [
        (0, 0),
        (0, 1),
        (1, 0),
        (1, 1),
    ]
    assert "graph replay" not in seen.one("alone").args
