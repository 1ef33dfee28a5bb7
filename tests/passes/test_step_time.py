"""A step's time is what it adds to the job."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kprof_trace as kp
from tests.support import kernel, launch, public, reasons, span, step, write


def simulate(path, steps, extra=()):
    """A step is the µs of host work before its launch, the µs of its kernel, and whether the host then waits.

    Returns the trace, and when the job would have ended had it stopped after each step.
    """
    events, host, device, ends = list(extra), 1000, 0, []
    for number, (lead_in, length, synchronises) in enumerate(steps):
        start, host = host, host + lead_in + 5
        device = max(device, host) + length
        events += [launch(host - 5, number + 1), kernel("k", device - length, length, number + 1)]
        host = device if synchronises else host
        events.append(step(number, start, host - start))
        ends.append(device)
    return kp.load(write(path, events)), ends


def times(trace):
    return [time // 1000 for time in trace.table("steps")["time_ns"].tolist()]


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(1, 300), st.booleans()), min_size=2, max_size=9))
def test_each_step_takes_what_stopping_before_it_would_save(tmp_path, steps):
    trace, ends = simulate(tmp_path / "in.json", steps)
    assert times(trace)[1:] == [end - before for before, end in pairwise(ends)]
    assert steps[0][1] <= times(trace)[0] <= ends[0] - 1000


def test_the_gpu_sets_the_time_of_a_host_that_runs_ahead_and_waits_now_and_then(tmp_path):
    trace, _ = simulate(tmp_path / "in.json", [(10, 100, False)] * 3 + [(10, 100, True)])
    summary = kp.summarize(trace)
    assert [(row["duration_ns"], row["time_ns"]) for row in summary.to_dict()["steps"]] == [
        *[(15_000, 100_000)] * 3,
        (370_000, 100_000),
    ]
    assert "A typical step takes 100 µs, over 4 steps. The GPU sets that" in str(summary)


def test_compare_sees_a_slower_gpu_behind_an_unchanged_host(tmp_path):
    before, after = (simulate(tmp_path / "in.json", [(10, length, False)] * 6)[0] for length in (100, 130))
    gate = kp.compare(before, after, fail_above=5).to_dict()["gate"]
    assert (gate["metric"], gate["before_ns"], gate["after_ns"], gate["passed"]) == ("step", 100_000, 130_000, False)


def test_background_work_and_runaways_hold_up_no_step(tmp_path):
    copy = [launch(1001, 90, 1), kernel("checkpoint", 1003, 450, 90, stream=9, cat="gpu_memcpy")]
    others = [kernel("polling", 500, 5000, stream=11), kernel("runaway", 1400, 9e8, stream=13)]
    assert times(simulate(tmp_path / "in.json", [(10, 85, True)] * 6, copy + others[1:])[0]) == [100] * 6
    assert times(simulate(tmp_path / "in.json", [(10, 85, True)] * 6, others[:1])[0]) == [100] * 6


def on_side_stream(number, start, length, stream=9):
    return [launch(1001 + 100 * number, 90 + number, 1), kernel("side", start, length, 90 + number, stream=stream)]


@pytest.mark.parametrize(("number", "length"), [(5, 3000), (2, 150), (0, 350)])
def test_a_copy_that_nothing_waits_for_costs_nothing_wherever_it_is(tmp_path, number, length):
    extra = on_side_stream(number, 1005 + 100 * number, length)
    assert times(simulate(tmp_path / "in.json", [(10, 85, True)] * 6, extra)[0]) == [100] * 6


@pytest.mark.parametrize(("length", "total"), [(150, 800), (600, 2400)])
def test_an_occasional_stream_sets_the_pace_only_if_it_falls_behind(tmp_path, length, total):
    extra = [event for n in range(4) for event in on_side_stream(2 * n, 1005 + n * max(length, 200), length)]
    assert sum(times(simulate(tmp_path / "in.json", [(10, 85, True)] * 8, extra)[0])) == total


def test_a_new_stream_in_each_step_sets_the_pace(tmp_path):
    extra = [event for n in range(6) for event in on_side_stream(n, 1000 + 300 * n, 300, stream=20 + n)]
    assert times(simulate(tmp_path / "in.json", [(10, 85, True)] * 6, extra)[0]) == [300] * 6


def test_without_launches_a_host_that_runs_ahead_is_noted(tmp_path):
    events = [event for n in range(6) for event in (step(n, 1 + 100 * n, 100), kernel("k", 10 + 1000 * n, 1000))]
    trace = kp.load(write(tmp_path / "in.json", events))
    assert (times(trace), reasons(trace)) == ([100] * 6, {"step_time_unknown": 6})


def test_on_a_cpu_it_is_the_hosts_time(tmp_path):
    assert times(kp.load(write(tmp_path / "in.json", [step(0, 1, 70), span("aten::mm", 2, 9), step(1, 80, 30)]))) == [
        70,
        30,
    ]


def test_a_real_job_whose_host_runs_ahead():
    trace = kp.load(public("real/hta/ns_epoch_ddp.json.gz"))
    assert [time // 10**6 for time in trace.table("steps")["duration_ns"]][:3] == [35, 72, 95]
    assert all(94_000 < time < 98_000 for time in times(trace))
    assert abs(kp.compare(trace.select(steps=101), trace.select(steps=104)).to_dict()["gate"]["change_percent"]) < 3
