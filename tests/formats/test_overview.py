"""The rows that show before anything is expanded, read back through Perfetto."""

import random
from collections import Counter, defaultdict

from hypothesis import given
from hypothesis import strategies as st

import kprof_trace as kp
from kprof_trace.model import activity
from kprof_trace.model.activity import Activity, ActivityIntervals
from tests.perfetto_tools import shot
from tests.support import Seen, kernel, launch, need, public, span, step, write


def merged(folder, *ranks):
    paths = [write(folder / f"{n}.json", events, distributedInfo={"rank": n}) for n, events in enumerate(ranks)]
    return kp.merge(paths, align="none")


def row_of(seen, rank):
    return [one for one in seen.overview if one.row[-1] == f"Rank {rank}"]


def test_each_rank_has_one_row_that_is_in_no_figure(tmp_path):
    early = [
        kernel("gemm", 10, 20),
        kernel("ncclDevKernel_AllReduce", 25, 45, stream=8),
        kernel("Memcpy DtoH", 80, 5, cat="gpu_memcpy"),
    ]
    trace = merged(tmp_path, early, [kernel("gemm", 10, 48), kernel("ncclDevKernel_AllReduce", 60, 10, stream=8)])
    path = trace.save(tmp_path / "a.pftrace")
    seen = Seen(path)
    assert [[(one.name, one.ts // 1000, one.dur // 1000) for one in row_of(seen, rank)] for rank in (0, 1)] == [
        [
            ("compute", 10, 20),
            ("waiting for ranks", 30, 30),
            ("communication", 60, 10),
            ("Idle", 70, 10),
            ("copy", 80, 5),
        ],
        [("compute", 10, 48), ("Idle", 58, 2), ("communication", 60, 10)],
    ]
    again = kp.load(path)
    assert list(again.table("events")["name"]) == list(trace.table("events")["name"]) and again.notes == trace.notes
    assert again.save(tmp_path / "b.pftrace").read_bytes() == path.read_bytes()


def test_a_lone_rank_has_a_row_for_its_steps_its_cpu_and_each_device(tmp_path):
    events = [
        step(4, 10, 200),
        span("aten::mm", 10, 10),
        launch(12, 1),
        kernel("gemm", 20, 30, 1),
        span("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 40, 60, "user_annotation"),
        launch(110, 2),
        kernel("gemm", 120, 80, 2),
        span("cudaDeviceSynchronize", 130, 75, "cuda_runtime"),
    ]
    rows = defaultdict(list)
    for one in Seen(kp.load(write(tmp_path / "a.json", events)).save(tmp_path / "a.pftrace")).overview:
        rows[one.row[-1]].append((one.name, one.ts // 1000, one.dur // 1000))
    assert rows["All steps"] == [("step 4", 10, 200)]
    assert rows["GPU 0"] == [
        ("compute", 20, 30),
        ("Idle: loading input", 50, 50),
        ("Idle", 100, 20),
        ("compute", 120, 80),
    ]
    assert {("running operators", 10, 10), ("loading input", 40, 60), ("waiting for the GPU", 130, 75)} < {
        *rows["CPU threads"]
    }


def test_many_short_kernels_are_gathered_with_exact_totals_and_a_long_gap_stays_in_its_place(tmp_path):
    chance = random.Random(1)
    events = [kernel("k", 10 + 10 * at + 9000 * (at >= 3000), chance.randint(1, 9)) for at in range(6000)]
    row = row_of(Seen(merged(tmp_path, events, events[:1]).save(tmp_path / "a.pftrace")), 0)
    assert len(row) < 1000 and all(one.parent is None for one in row)
    assert sum(one.dur for one in row if one.name == "compute") == 1000 * sum(event["dur"] for event in events)
    assert sum(one.args.get("gathered from", 1) for one in row) == 2 * 6000 - 1
    longest = max(row, key=lambda one: one.dur)
    assert (longest.name, longest.ts + longest.dur, longest.args) == ("Idle", 1000 * events[3000]["ts"], {})


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 9), st.sampled_from(list(Activity)[:-1])), max_size=12))
def test_the_first_activity_at_each_moment_counts(spans):
    starts, ends = [start for start, _, _ in spans], [start + length for start, length, _ in spans]
    found = activity.flattened(ActivityIntervals.of(starts, ends, [doing for _, _, doing in spans]))
    ticks = {
        tick: doing
        for start, length, doing in sorted(spans, key=lambda one: -one[2])
        for tick in range(start, start + length)
    }
    expected = {
        tick: ticks.get(tick, Activity.IDLE) for tick in range(min(ticks, default=0), max(ticks, default=-1) + 1)
    }
    stretches = zip(found.start, found.end, found.activity, strict=True)
    assert {tick: doing for start, end, doing in stretches for tick in range(start, end)} == expected


def test_eight_real_ranks_agree_with_the_summary_and_fit_on_one_screen(tmp_path):
    need("chromium")
    path = kp.load(public("real/param/dlrm_8rank")).save(tmp_path / "a.pftrace")
    seen = Seen(path)
    for device in kp.summarize(path).to_dict()["devices"]:
        times = Counter()
        for one in row_of(seen, device["rank"]):
            times[one.name.partition(":")[0]] += one.dur
        computing = times["forward"], times["backward"], times["compute"]
        assert min(computing[:2]) > 0 and (sum(computing), times["Idle"]) == (device["compute_ns"], device["idle_ns"])
        assert times["communication"] + times["waiting for ranks"] == device["comm_ns"] - device["overlap_ns"]
    with shot.serve_ui(path) as ui, shot.open_page(ui, (1280, 600)) as page:
        page.goto(f"{ui}/#!/?url={ui}/trace")
        titles = page.locator(".pf-track__title")
        titles.filter(has_text="Rank 7").wait_for(timeout=60_000)
        tops = [titles.filter(has_text=f"Rank {rank}").bounding_box()["y"] for rank in range(8)]
    assert tops == sorted(tops) and tops[-1] < 500


def test_with_no_operators_the_cpus_row_has_the_outermost_ranges(tmp_path):
    events = [span(name, *times, "user_annotation") for name, times in (("compile", (10, 50)), ("lower", (20, 5)))]
    seen = Seen(kp.load(write(tmp_path / "a.json", events)).save(tmp_path / "a.pftrace"))
    assert [(one.name, one.ts, one.dur) for one in seen.overview] == [("in compile", 10_000, 50_000)]
