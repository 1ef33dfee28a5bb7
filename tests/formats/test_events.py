"""The event API."""

import random
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kprof_trace as kp
from tests.support import ROOT, Seen, reasons, rows, run


def seen(tmp_path, events):
    return Seen(kp.Trace.from_events(events).save(tmp_path / "events.pftrace"))


def test_each_kind_of_event_gets_its_row_on_the_hosts_clock(tmp_path):
    shown = seen(
        tmp_path,
        [
            kp.KernelEvent("NPU:0", "gemm", start_ns=10, end_ns=90, bytes=4096, flops=8192, key=b"\xab", stream=2),
            kp.CopyEvent("NPU:0", "to host", start_ns=95, end_ns=99, bytes=512, to="CPU"),
            kp.RangeEvent("NPU:0", "layer 1", start_ns=5, end_ns=100, args={"depth": 1}),
            kp.DeviceEvent("NPU:0", offset_ns=5_000, properties={"name": "X1", "cores": 8}, peak_flops=1e12),
        ],
    )
    device = "NPU:0 · X1"
    assert [(*s[:3], s.row[1:]) for s in shown.slices if s.dur] == [
        ("layer 1", 5005, 95, (device, "ranges")),
        ("gemm", 5010, 80, (device, "stream 2")),
        ("to host", 5095, 4, (device, "copies")),
    ]
    assert shown.one("gemm").args == {"bytes": 4096, "flops": 8192, "key": "ab"}
    assert shown.one("to host").args == {"bytes": 512, "direction": "NPU:0 → CPU", "memory bandwidth (GB/s)": 128.0}
    registration = shown.one("device registration")
    assert registration.row[1:] == (device,)
    assert registration.args.items() >= {"cores": 8, "offset_ns": 5000, "peak_flops": 1e12}.items()


def test_a_minute_of_drift_lands_within_a_microsecond(tmp_path):
    def device_clock(host):
        return host + host * 50 // 10**6 + 1_700_000_000_000_000_000

    generator = random.Random(0)
    truth = [(10**9 * second + 123, 400_000_000) for second in range(60)]
    events = [kp.KernelEvent("NPU", "k", device_clock(start), device_clock(start + length)) for start, length in truth]
    events += [
        kp.ClockSample("NPU", device_clock(t), t + generator.randint(-500, 500))
        for t in range(0, 61 * 10**9, 5 * 10**9)
    ]
    events.append(kp.DeviceEvent("NPU", offset_ns=77))  # samples override it
    generator.shuffle(events)
    shown = seen(tmp_path, events)
    shift = kp.load(tmp_path / "events.pftrace")._timeline.shift_ns
    for found, (start, length) in zip(shown.named("k"), truth, strict=True):
        assert abs(found.ts - shift - start) < 1000 and abs(found.dur - length) < 20
    clock = shown.one("device registration").args
    assert clock["drift_ppm"] == pytest.approx(-50, abs=0.02) and 0 < clock["residual_ns"] < 1000


@given(st.integers(-(2**60), 2**60), st.integers(-200, 200), st.integers(0, 3600))
def test_two_samples_recover_any_line(offset, ppm, second):
    def device_clock(host):
        return host + host * ppm // 10**6 + offset

    events = [kp.ClockSample("D", device_clock(host), host) for host in (0, 3600 * 10**9)]
    events.append(kp.KernelEvent("D", "k", *(device_clock(10**9 * time) for time in (second, second + 1))))
    (row,) = rows(kp.Trace.from_events(events).table("kernels"))
    assert (row["start_ns"], row["duration_ns"]) == (second * 10**9, 10**9)


def test_a_graph_is_one_slice_with_an_arrow_for_each_dependency(tmp_path):
    events = [kp.DeviceEvent("A"), kp.DeviceEvent("B", -1000)]
    for start in (0, 100):
        entries = [
            kp.KernelEvent("A", "first", start + 10, start + 20),
            kp.CopyEvent("A", "move", start + 20, start + 30, to="B"),
            kp.KernelEvent("B", "second", start + 1030, start + 1050),
        ]
        events += [kp.GraphEvent(entries, [[], [0], [0, 1]], name="pipeline"), entries[0]]
    shown = seen(tmp_path, events)
    assert [(s.ts, s.dur, s.args["graph replay"]) for s in shown.named("pipeline")] == [(10, 40, 0), (110, 40, 1)]
    assert [(s.ts, s.row[1]) for s in shown.named("second")] == [(30, "B"), (130, "B")]
    assert shown.arrow_names == sorted([("first", "move"), ("first", "second"), ("move", "second")] * 2)
    assert len(shown.named("first")) == 2


def test_an_unregistered_device_is_noted_and_negative_times_shift_once():
    trace = kp.Trace.from_events(
        [kp.KernelEvent("A", "a", 5, 6), kp.KernelEvent("B", "b", 0, 1), kp.DeviceEvent("B", -10)]
    )
    assert [(row["name"], row["start_ns"]) for row in rows(trace.table("kernels"))] == [("b", 0), ("a", 15)]
    assert [(note.reason, note.detail) for note in trace.notes] == [
        ("unregistered_device", "A"),
        ("times_shifted", "moved by 10 ns"),
    ]


GEMM = kp.KernelEvent("NPU", "gemm", 1, 2)


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([kp.KernelEvent("NPU", "gemm", 9, 1)], r"KernelEvent 'gemm' on 'NPU': end_ns \(1\) is before start_ns \(9\)"),
        ([kp.RangeEvent("NPU", "r", 0.5, 1)], "RangeEvent 'r' on 'NPU': start_ns must be an integer"),
        ([kp.CopyEvent("NPU", "c", 0, 1, bytes=-1)], "CopyEvent 'c' on 'NPU': bytes"),
        ([kp.KernelEvent("NPU", "k", 0, 2**63)], "end_ns is too large"),
        ([kp.GraphEvent([GEMM, GEMM], [[], [2]], name="g")], r"GraphEvent 'g': deps\[1\] names 2"),
        ([kp.GraphEvent([GEMM], [[], []])], "deps has 2 lists for 1 entries"),
        ([kp.GraphEvent([kp.KernelEvent("NPU", "k", 2, 1)])], r"entries\[0\] is wrong: .*end_ns"),
        ([kp.ClockSample("NPU", 0, 10), kp.ClockSample("NPU", 5, 3)], "ClockSample on 'NPU': host_ns .* contradicts"),
        ([kp.ClockSample("NPU", 0, 10), kp.ClockSample("NPU", 0, 11)], "contradicts"),
        ([kp.DeviceEvent("NPU", peak_flops=float("nan"))], "DeviceEvent on 'NPU': peak_flops"),
        ([{"name": "gemm"}], "is not one of the six event classes"),
    ],
)
def test_a_wrong_event_is_named_with_its_field(events, message):
    with pytest.raises(kp.TraceError, match=message):
        kp.Trace.from_events(events)
    with kp.record(sources=[]) as recording, pytest.raises(kp.TraceError, match=message):
        for event in events:
            recording.add(event)


def test_added_events_meet_the_hosts_ranges_in_unix_time():
    with kp.record(sources=[]) as recording:
        with kp.annotate("host"):
            time.sleep(0.001)
            now = time.perf_counter_ns()
            time.sleep(0.001)
        recording.add(kp.KernelEvent("NPU", "k", now - 500, now - 400))
        recording.add(kp.DeviceEvent("NPU", offset_ns=500))
    (host,), (found,) = (rows(recording.trace.table(name)) for name in ("ranges", "kernels"))
    assert host["start_ns"] + 900_000 < found["start_ns"] < host["end_ns"] - 900_000
    assert reasons(recording.trace) == {}


def test_the_custom_accelerator_example(tmp_path):
    run(sys.executable, ROOT / "examples" / "custom_accelerator.py", cwd=tmp_path)
    shown = Seen(tmp_path / "npu.pftrace")
    assert shown.arrow_names == [("load weights", "gemm")] * 3
    assert [row["step"] for row in rows(kp.load(tmp_path / "npu.pftrace").table("kernels"))] == [0, 1, 2]


def test_an_unknown_source_is_refused():
    with pytest.raises(kp.TraceError, match="no source 'jax'; the sources are: torch, tinygrad, cuda"):
        kp.record(sources=["jax"])
