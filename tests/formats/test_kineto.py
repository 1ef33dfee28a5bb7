"""What Kineto's events mean."""

import json

import pytest

import kprof_trace as kp
from tests.perfetto_tools.exactness import faults
from tests.support import PUBLIC, Seen, converted, kernel, launch, public, reasons, rows, span, step, write

REAL = sorted(str(path.relative_to(PUBLIC)) for path in PUBLIC.glob("real/**/*.gz"))


def flow(phase, number, ts, tid=41, cat="fwdbwd"):
    return {"ph": phase, "id": number, "pid": 41, "tid": tid, "ts": ts, "cat": cat, "name": cat, "bp": "e"}


def backward(ts, dur, tid=42):
    return span("autograd::engine::evaluate_function: MmBackward0", ts, dur, tid=tid)


@pytest.mark.parametrize("name", REAL or ["real"])
def test_public_traces_convert_exactly_and_stably(tmp_path, name):
    first = kp.load(public(name)).save(tmp_path / "first.pftrace")
    assert faults(public(name), first) == []
    assert kp.load(first).save(tmp_path / "second.pftrace").read_bytes() == first.read_bytes()
    as_json = kp.load(first).save(tmp_path / "out.json.gz")
    assert kp.load(as_json).save(tmp_path / "third.pftrace").read_bytes() == first.read_bytes()


@pytest.mark.parametrize(
    ("text", "nanoseconds"),
    [
        ("2.007", 2007),
        ("1712195495501000.001", 1712195495501000001),
        ("1.5e3", 1_500_000),
        ("25E-4", 2),
        ("0.0035", 4),
        ("1.00050001", 1001),
        ("7.000000000000000000000", 7000),
    ],
)
def test_times_are_exact_and_round_half_to_even(tmp_path, text, nanoseconds):
    trace = kp.load(write(tmp_path / "in.json", f'[{{"ph":"X","name":"a","ts":{text},"dur":{text}}}]'))
    assert [(row["start_ns"], row["duration_ns"]) for row in rows(trace.table("events"))] == [(nanoseconds,) * 2]
    assert trace.notes == []


def test_launch_arrows_come_from_correlation_ids_even_when_they_repeat(tmp_path):
    events = [launch(10, 1, name="first"), kernel("a", 20, 1, 1), kernel("b", 22, 1, 1), kernel("orphan", 24, 1, 9)]
    events += [launch(30, 1, name="second"), kernel("c", 40, 1, 1), flow("f", 77, 10, cat="ac2g")]
    seen, notes = converted(tmp_path, events)
    assert seen.arrow_names == [("first", "a"), ("first", "b"), ("second", "c")]
    assert notes == {"launch_flows": 1}


def test_forward_arrows_reach_the_backward_thread(tmp_path):
    events = [backward(100, 20), span("MmBackward0", 101, 10, tid=42), flow("f", 1, 101, 42)]
    seen, _ = converted(tmp_path, [*events, span("aten::linear", 9, 20), span("aten::mm", 10, 5), flow("s", 1, 10)])
    assert seen.arrow_names == [("aten::mm", "MmBackward0")]


def test_a_range_covers_on_the_device_what_it_and_autograd_launched(tmp_path):
    events = [
        span("backward", 100, 100, "user_annotation"),
        span("idle", 300, 10, "user_annotation"),
        *(launch(110, 1), kernel("own", 500, 10, 1)),
        *(backward(120, 50), launch(130, 2, tid=42), kernel("grad", 520, 30, 2, stream=9)),
        *(launch(140, 3, tid=43), kernel("loader", 400, 300, 3, stream=11)),
        *(launch(210, 4), kernel("later", 560, 10, 4)),
    ]
    seen, _ = converted(tmp_path, events)
    (drawn,) = (found for found in seen.slices if found.category == "gpu_user_annotation")
    assert (drawn.name, drawn.ts, drawn.dur, drawn.row[1:]) == ("backward", 500_000, 50_000, ("GPU 0", "ranges"))
    assert "kprof_derived" in drawn.args


def test_a_range_that_kineto_drew_is_not_drawn_twice(tmp_path):
    events = [span("f", 10, 10, "user_annotation"), launch(12, 1), kernel("k", 50, 5, 1)]
    seen, _ = converted(tmp_path, [*events, kernel("f", 49.999, 5.002, cat="gpu_user_annotation")])
    assert [found.row[-1] for found in seen.named("f")] == ["thread 41", "stream 7 · ranges"]


def test_old_categories_and_textual_ids(tmp_path):
    events = [
        span("aten::mm", 10, 20, "Operator", tid="41"),
        span("cudaLaunchKernel", 12, 2, "Runtime", tid=41, correlation=5),
        span("gemm", 30, 5, "Kernel", pid=0, tid="stream 7", correlation=5),
    ]
    seen, _ = converted(tmp_path, json.dumps(events))
    assert [(s.category, s.row[1:], s.parent) for s in seen.slices] == [
        ("cpu_op", ("thread 41",), None),
        ("cuda_runtime", ("thread 41",), "aten::mm"),
        ("kernel", ("GPU 0", "stream 7"), None),
    ]


def test_process_1_is_not_taken_for_gpu_1(tmp_path):
    events = [span("cudaLaunchKernel", 10, 2, "cuda_runtime", 1, 1, correlation=1), kernel("k", 20, 1, 1, device=1)]
    seen, _ = converted(tmp_path, [*events, span("new", 30, 1, "unheard_of", 1, 7)])
    assert [found.row[1:] for found in seen.slices] == [("thread 1",), ("GPU 1", "stream 7"), ("GPU 1", "stream 7")]


def test_counters_sit_beside_what_they_measure(tmp_path):
    def allocation(ts, kind, total):
        args = {"Device Type": kind, "Device Id": kind - 1, "Total Allocated": total, "Bytes": 4}
        return {"ph": "i", "s": "t", "name": "[memory]", "pid": 41, "tid": 41, "ts": ts, "args": args}

    power = {"ph": "C", "name": "power", "pid": 0, "tid": 0, "ts": 4, "args": {"W": 1.5}}
    seen, _ = converted(
        tmp_path, [span("op", 1, 9), kernel("k", 1, 1), allocation(2, 1, 512), allocation(3, 0, 64), power]
    )
    assert seen.counters == {
        ("GPU 0", "memory allocated"): [(2000, 512)],
        ("CPU memory allocated",): [(3000, 64)],
        ("GPU 0", "power W"): [(4000, 1.5)],
    }


def test_a_step_owns_the_work_that_it_launched(tmp_path):
    events = [step(551, 10, 10), step(552, 20, 10), launch(12, 1), kernel("late", 25, 1, 1), kernel("stray", 27, 1)]
    trace = kp.load(write(tmp_path / "in.json", [*events, kernel("from before", 11, 1, 0)]))
    found = [(row["name"], row["step"]) for row in rows(trace.table("kernels"))]
    assert (found, reasons(trace)) == ([("from before", None), ("late", 551), ("stray", 552)], {"launched_earlier": 1})


def test_the_profilers_own_rows_are_counted_not_drawn(tmp_path):
    marker = {"ph": "i", "s": "g", "name": "Record Window End", "pid": "", "tid": "", "ts": 99}
    seen, notes = converted(tmp_path, [span("PyTorch Profiler (0)", 1, 9, "Trace", "Spans"), span("op", 2, 1), marker])
    assert (seen.spans, notes) == ([("op", 2000, 1000)], {"profiler_bookkeeping": 2})


@pytest.mark.parametrize(
    ("events", "members", "expected"),
    [
        ([launch(10, 1), launch(20, 2)], {}, {"launch_without_record": 2, "no_device_records": 1}),
        ([span("aten::mm", 1, 1)], {"deviceProperties": [{"id": 0}]}, {"no_device_records": 1}),
        (
            [launch(10 * n, n) for n in range(1, 31)] + [kernel("k", 10 * n + 5, 1, n) for n in range(1, 11)],
            {},
            {"launch_without_record": 20, "device_records_stop": 20},
        ),
        ([launch(1, 1), kernel("long", 5, 9e6, 1), launch(6, 2, 9e6, name="cudaDeviceSynchronize")], {}, {}),
        ([span("stuck", 1, 1e15), span("op", 2, 1)], {}, {"implausible_duration": 1}),
    ],
)
def test_faults_of_the_capture_are_noted_with_advice(tmp_path, events, members, expected):
    trace = kp.load(write(tmp_path / "in.json", events, **members))
    assert reasons(trace) == expected
    assert all(note.advice for note in trace.notes)


def test_json_output_loads_in_perfetto_with_crossing_slices_and_arrows(tmp_path):
    events = [launch(10, 1), launch(20, 2), kernel("a", 100.001, 200, 1, grid=[1]), kernel("b", 200, 200.007, 2)]
    trace = kp.load(write(tmp_path / "in.json", events, baseTimeNanoseconds=1_719_853_884_123_456_789))
    path = trace.save(tmp_path / "out.json")
    base, seen = json.loads(path.read_text())["baseTimeNanoseconds"], Seen(path)
    assert [(name, ts + base, dur) for name, ts, dur in seen.spans] == Seen(trace.save(tmp_path / "a.pftrace")).spans
    assert seen.arrow_names == [("cudaLaunchKernel", "a"), ("cudaLaunchKernel", "b")]


def test_whole_numbers_may_have_become_floats(tmp_path):
    events = [launch(1, 5), kernel("copy", 9, 1, 5.0, 7.0, 2.0, "gpu_memcpy", bytes=512.0)]
    members = {"distributedInfo": {"rank": 3.0}, "deviceProperties": [{"id": 2.0, "name": "H100"}]}
    seen, _ = converted(tmp_path, events, **members)
    assert (seen.one("copy").row, len(seen.arrows)) == (("", "GPU 2 · H100", "stream 7"), 1)
    assert kp.summarize(tmp_path / "out.pftrace").to_dict()["totals"]["bytes"] == 512
