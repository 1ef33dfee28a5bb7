"""Runaway kernels, and ranges on devices."""

import pytest

import kprof_trace as kp
from tests.support import Seen, converted, kernel, launch, public, reasons, span, step, write

STEADY = [kernel("steady", 200 + 4000 * n, 3000) for n in range(20)]


def test_a_runaway_is_flagged_and_sets_no_figure(tmp_path):
    events = [step(0, 1, 90_000), kernel("stuck", 100, 900_000), kernel("steady", 80_200, 500_000), *STEADY]
    events += [kernel("last", 84_000 + 100 * n, 50) for n in range(8)]
    seen, notes = converted(tmp_path, events)
    assert (seen.one("stuck").dur, seen.one("stuck").args) == (900_000_000, {"kprof_implausible": True})
    assert notes == {"implausible_duration": 2}
    summary = kp.summarize(tmp_path / "out.pftrace").to_dict()
    keys = ("name", "calls", "total_ns", "share", "implausible", "implausible_ns")
    assert [tuple(map(row.get, keys)) for row in summary["kernels"]] == [
        ("steady", 21, 60_000_000, 600 / 604, True, 500_000_000),
        ("last", 8, 400_000, 4 / 604, False, 0),
        ("stuck", 1, 0, None, True, 900_000_000),
    ]
    assert (summary["devices"][0]["busy_ns"], summary["steps"][0]["time_ns"]) == (60_400_000, 90_000_000)
    changes = kp.compare(write(tmp_path / "clean.json", [events[0], *STEADY]), tmp_path / "out.pftrace").to_dict()
    assert (changes["kernels"][0]["name"], changes["kernels"][0]["change_ns"]) == ("last", 400_000)


@pytest.mark.parametrize(
    "events",
    [
        [kernel("on another stream", 100, 900_000, stream=9), *STEADY],
        [kernel("overlaps two", 100, 900_000), *STEADY[:2]],
        [kernel("overlaps at its end", -100_000, 180_000), *STEADY],
        [launch(1, 5, name="hipGraphLaunch")]
        + [event | {"args": {"correlation": 5}} for event in (kernel("a branch", 100, 900_000), *STEADY)],
    ],
    ids=lambda events: events[len(events) > 21]["name"],
)
def test_work_that_may_rightly_overlap_is_believed(tmp_path, events):
    assert "implausible_duration" not in reasons(kp.load(write(tmp_path / "in.json", events)))


def test_a_long_kernel_of_the_event_api_is_believed():
    events = [kp.DeviceEvent("N"), kp.KernelEvent("N", "long", 0, 60 * 10**9)]
    events += [kp.KernelEvent("N", "beside it", time, time + 1) for time in range(1, 20)]
    assert kp.summarize(kp.Trace.from_events(events)).to_dict()["totals"]["total_ns"] == 60 * 10**9 + 19


@pytest.mark.parametrize(("missed", "ours"), [(600, [(20_000, 790_000)]), (3, [(20_000, 193_000)]), (2, [])])
def test_our_range_is_added_only_where_kinetos_misses_a_twentieth_of_the_work(tmp_path, missed, ours):
    events = [step(2, 1, 1000), launch(10, 1), kernel("forward", 20, 50, 1), launch(200, 2, tid=55)]
    events += [kernel("backward", 210, missed, 2), kernel("ProfilerStep#2", 20, 50, cat="gpu_user_annotation")]
    on_device = [s for s in converted(tmp_path, events)[0].named("ProfilerStep#2") if s.row[1] == "GPU 0"]
    assert [(s.ts, s.dur) for s in on_device if "kprof_derived" not in s.args] == [(20_000, 50_000)]
    assert [(s.ts, s.dur) for s in on_device if "kprof_derived" in s.args] == ours


def test_kinetos_ranges_on_several_streams_count_together(tmp_path):
    events = [span("f", 1, 50, "user_annotation"), launch(10, 1), launch(20, 2)]
    for stream, start in ((1, 100), (2, 300)):
        events += [
            kernel("k", start, 50, stream, stream),
            kernel("f", start, 50, None, stream, cat="gpu_user_annotation"),
        ]
    assert not [s for s in converted(tmp_path, events)[0].slices if "kprof_derived" in s.args]


def test_a_real_range_that_kineto_nearly_covers_is_not_drawn_again(tmp_path):
    path = (
        kp.load(public("real/tracelens/b200_eager.json.gz"))
        .select(categories="gpu_user_annotation")
        .save(tmp_path / "a")
    )
    assert ["kprof_derived" in s.args for s in Seen(path).slices if s.name.startswith("execute_context")] == [False]
