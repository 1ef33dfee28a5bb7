"""Merging ranks, and how far their alignment can be trusted."""

import gzip
import json
import random
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kprof_trace as kp
from tests.perfetto_tools import shot
from tests.support import Seen, kernel, kprof, launch, need, public, reasons, rows, span, step, write

BASE = 1_719_853_884_000_000_000
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"


def irregular_ends(count, gap=5000, seed=0):
    generator, time = random.Random(seed), 10**7
    return [time := time + generator.randint(gap // 2, 2 * gap) for _ in range(count)]


def rank_file(folder, rank, ends, offset=0, name=ALL_REDUCE, waits=None, args=None, extra=(), **members):
    """A rank whose collectives end at these times, on a clock that is `offset` µs ahead."""
    events = list(extra)
    for index, end in enumerate(ends):
        if end is not None:
            length = waits[index] if waits else 100 + 400 * rank
            events += [launch(end + offset - length - 9, index), kernel(name, end + offset - length, length, index)]
            events[-1]["args"] |= args(index) if args else {}
    members = {"distributedInfo": {"rank": rank}, "baseTimeNanoseconds": BASE} | members
    return write(folder / f"trace{rank}.json", events, **members)


def alignment(paths, **options):
    return rows(kp.merge(paths, **options).table("ranks"))


@settings(max_examples=40)
@given(st.integers(-(10**6), 10**6), st.integers(0, 999), st.sampled_from([8, 30, 300]), st.sampled_from([0, 0.2]))
def test_a_planted_offset_is_recovered_despite_missing_collectives(tmp_path, offset, seed, count, lost):
    generator, ends = random.Random(seed), irregular_ends(count, seed=seed)
    noisy = [[end + generator.randint(-3, 3) for end in ends] for _ in range(2)]
    for side in noisy:
        for index in generator.sample(range(count), int(lost * count)):
            side[index] = None
    _, found = alignment([rank_file(tmp_path, 0, noisy[0]), rank_file(tmp_path, 1, noisy[1], offset)])
    assert found["method"] == "collectives"
    assert abs(found["shift_ns"] + 1000 * offset) <= min(found["uncertainty_ns"], 10_000)


@pytest.mark.parametrize("with_sequence", [False, True])
@pytest.mark.parametrize(("gap", "ppm"), [(300_000, 50), (300_000, -20), (1000, 0)])
def test_drift_is_fitted_only_when_the_evidence_spans_enough_time(tmp_path, with_sequence, gap, ppm):
    ends = irregular_ends(200, gap)
    args = (
        (lambda index: {"Collective name": "allreduce", "Process Group Name": "0", "Seq": index})
        if with_sequence
        else None
    )
    drifted = [round(end * (1 + (ppm or 50) * 1e-6)) for end in ends]
    merged = kp.merge([rank_file(tmp_path, 0, ends, args=args), rank_file(tmp_path, 1, drifted, 250_000, args=args)])
    found, moved = rows(merged.table("ranks"))[1], merged.table("kernels")["end_ns"]
    assert found["drift_ppm"] == pytest.approx(-ppm, abs=0.1)
    assert abs(moved[:200] - moved[200:]).max() <= found["uncertainty_ns"] < 20_000


def test_sequence_numbers_settle_what_regular_times_cannot(tmp_path):
    ends = [10**6 + 5000 * index for index in range(20)]

    def files(args):
        return [rank_file(tmp_path, 0, ends, args=args), rank_file(tmp_path, 1, [None, *ends[1:]], 12_345, args=args)]

    assert alignment(files(None))[1]["method"] == "none"
    assert alignment(files(lambda index: {"Seq": index}))[1]["shift_ns"] == -12_345_000


def test_step_numbers_settle_it_too(tmp_path):
    ends = [10**6 + 5000 * index for index in range(20)]
    steps = [[step(n, end + offset - 4000, 5000) for n, end in enumerate(ends)] for offset in (0, 700)]
    files = [
        rank_file(tmp_path, 0, ends, extra=steps[0]),
        rank_file(tmp_path, 1, [None, *ends[1:]], 700, extra=steps[1]),
    ]
    assert alignment(files)[1]["shift_ns"] == -700_000


ENDS = irregular_ends(20)


@pytest.mark.parametrize(
    ("theirs", "options", "why"),
    [
        (ENDS[:2], {}, "3 are needed"),
        (ENDS, {"name": "ncclDevKernel_Broadcast_RING_LL"}, "3 are needed"),
        (ENDS, {"args": lambda _: {"Collective name": "reduce"}}, "3 are needed"),
        (irregular_ends(20, seed=1), {}, "no one offset"),
        (ENDS[:10] + [end + 40_000 for end in ENDS[10:]], {}, "no one offset"),
        (ENDS[:10] + [end + 40_000 for end in ENDS[10:]], {"args": lambda index: {"Seq": index}}, "disagree"),
    ],
    ids=["thin", "broadcasts", "reduces", "unrelated", "a jump", "a jump with numbers"],
)
def test_poor_evidence_leaves_a_rank_unshifted_and_says_why(tmp_path, theirs, options, why):
    merged = kp.merge([rank_file(tmp_path, 0, ENDS, **options), rank_file(tmp_path, 1, theirs, 777, **options)])
    found = rows(merged.table("ranks"))[1]
    assert (found["method"], found["shift_ns"], found["uncertainty_ns"]) == ("none", 0, None)
    assert [why in note.detail for note in merged.notes if note.reason == "rank_not_aligned"] == [True]


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.sampled_from([4, 8, 20, 100]), st.sampled_from([300, 5000, 100_000]))
def test_unrelated_runs_are_never_aligned_with_confidence(tmp_path, seed, count, gap):
    files = [rank_file(tmp_path, rank, irregular_ends(count, gap, seed + rank), waits=[50] * count) for rank in (0, 1)]
    assert alignment(files)[1]["method"] == "none"


def test_a_rank_is_aligned_through_a_neighbour(tmp_path):
    def group(name):
        return lambda index: {"Collective name": "allreduce", "Process Group Name": name(index)}

    first, second = ENDS[:10] + [None] * 10, [None] * 10 + ENDS[10:]
    files = [
        rank_file(tmp_path, 0, first, args=group(lambda _: "a")),
        rank_file(tmp_path, 1, second, -900, args=group(lambda _: "b")),
        rank_file(tmp_path, 2, ENDS, 5000, args=group(lambda index: "ab"[index // 10])),
    ]
    assert [(r["shift_ns"], r["uncertainty_ns"]) for r in alignment(files)] == [
        (0, 0),
        (900_000, 20_000),
        (-5_000_000, 10_000),
    ]


def test_arrows_join_each_collective_with_its_waiting_time(tmp_path):
    waits = [[900, 100, 100], [100, 500, 100], [300, 300, 100]]
    files = [rank_file(tmp_path, rank, ENDS[:3], 1000 * rank, waits=waits[rank]) for rank in range(3)]
    merged = kp.merge(files).save(tmp_path / "all.pftrace")
    seen = Seen(merged)
    first = [s for s in seen.named(ALL_REDUCE) if s.args["collective"] == 0]
    assert [(s.row[1], s.args["wait_ns"], s.args["transfer_ns"], s.args["last rank"]) for s in first] == [
        ("Rank 0", 800_000, 100_000, 1),
        ("Rank 2", 200_000, 100_000, 1),
        ("Rank 1", 0, 100_000, 1),
    ]
    across = [(a.args["collective"], a.row[1], b.row[1]) for a, b in seen.arrows if a.name == b.name]
    assert len(across) == 6 and [arrow for arrow in across if arrow[0] == 0] == [
        (0, "Rank 0", "Rank 2"),
        (0, "Rank 2", "Rank 1"),
    ]
    # Every file uses the same pids and correlation ids.
    assert all(a.row[1] == b.row[1] for a, b in seen.arrows if a.name != b.name) and len(seen.arrows) == 15
    again = kp.merge([merged])
    assert len(Seen(again.save(tmp_path / "again.pftrace")).arrows) == 15
    assert [(r["method"], r["shift_ns"]) for r in rows(again.table("ranks"))] == [
        ("reference", 0),
        *[("collectives", 0)] * 2,
    ]


def test_the_command_prints_and_stores_each_ranks_alignment(tmp_path):
    for rank in range(3):
        rank_file(tmp_path, rank, ENDS, 1000 * rank)
    output = tmp_path / "out" / "all.pftrace"
    output.parent.mkdir()
    result = json.loads(
        kprof("merge", tmp_path, "-o", output, "--json", "--offset", "2=-1.5ms", "--ranks", "1:3").stdout
    )
    assert [(r["rank"], r["method"], r["shift_ns"]) for r in result["ranks"]] == [
        (1, "collectives", -(10**6)),
        (2, "manual", -1_500_000),
    ]
    assert rows(kp.load(output).table("ranks")) == result["ranks"]
    assert "    1  none   " in kprof("merge", tmp_path, "-o", output, "--align", "none").stdout
    assert "there is no rank 7" in kprof("merge", tmp_path, "-o", output, "--offset", "7=1us", status=2).stderr
    assert "is also an input" in kprof("merge", tmp_path, "-o", tmp_path / "trace0.json", status=2).stderr


def test_ranks_come_from_metadata_then_names_then_order(tmp_path):
    def file(name, **members):
        return write(tmp_path / name, [span(name, 1, 1)], **members)

    stated = {"distributedInfo": {"rank": 4, "world_size": 7}}
    merged = kp.merge(
        [file("rank9.json", **stated), file("job_rank-2.json"), file("plain.json"), file("twin.json", **stated)]
    )
    found = [(row["rank"], row["name"]) for row in rows(merged.table("events"))]
    assert found == [(2, "job_rank-2.json"), (3, "plain.json"), (4, "rank9.json"), (4, "twin.json")]
    details = {note.reason: note.detail for note in merged.notes}
    assert (details["rank_missing"], details["rank_doubled"]) == ("0, 1, 5, 6", "rank 4 in rank9.json, twin.json")


def test_unrelated_clocks_start_together(tmp_path):
    merged = kp.merge(
        [rank_file(tmp_path, 0, ENDS), kp.Trace.from_events([kp.DeviceEvent("N"), kp.KernelEvent("N", "k", 5, 9)])]
    )
    events = merged.table("events")
    assert events["start_ns"][events["rank"] == 1].min() == events["start_ns"][0]
    assert reasons(merged) == {"unrelated_clocks": 1, "runs_mixed": 2}


@pytest.mark.parametrize("layout", ["ranks", "devices"])
def test_twelve_ranks_are_in_numeric_order_in_the_ui(tmp_path, layout):
    need("chromium")
    path = kp.merge([rank_file(tmp_path, rank, ENDS) for rank in range(12)][::-1], layout=layout).save(
        tmp_path / "all.pftrace"
    )
    with shot.serve_ui(path) as origin, shot.open_page(origin, (1200, 900)) as page:
        page.goto(f"{origin}/#!/?url={origin}/trace")
        page.wait_for_function("() => window.app?.trace && !app.isLoadingTrace", timeout=120_000)
        shown = page.evaluate("() => app.trace.workspace.flatTracksOrdered.map(track => track.name ?? track.title)")
    devices = [f"Device of Rank {rank:02} · GPU 0" for rank in range(12)] * (layout == "devices")
    assert [name for name in shown if "Rank " in name] == devices + [f"Rank {rank:02}" for rank in range(12)]


def test_every_executor_gives_the_same_bytes(tmp_path):
    distributed = pytest.importorskip("distributed")
    files = [rank_file(tmp_path, rank, ENDS, 321 * rank) for rank in range(5)]
    expected = kp.merge(files).save(tmp_path / "threads.pftrace").read_bytes()
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        merged = kp.merge(files, executor=pool)
        assert merged.save(tmp_path / "pool.pftrace", executor=pool).read_bytes() == expected
    assert merged.save(tmp_path / "after.pftrace").read_bytes() == expected
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        merged = kp.merge(files, executor=client)
        assert merged.save(tmp_path / "dask.pftrace", executor=client).read_bytes() == expected
        kprof("merge", *files, "-o", tmp_path / "command.pftrace", "--scheduler", cluster.scheduler_address)
        assert kp.explain(files, executor=client).to_dict() == kp.explain(files).to_dict()
        assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) >= 20
        assert (
            "gone.json: cannot be read"
            in kprof(
                "merge",
                tmp_path / "gone.json",
                "-o",
                tmp_path / "x.pftrace",
                "--scheduler",
                cluster.scheduler_address,
                status=2,
            ).stderr
        )
    assert (tmp_path / "command.pftrace").read_bytes() == expected


@pytest.mark.parametrize("seed", range(4))
def test_offsets_planted_in_a_real_job_are_recovered(tmp_path, seed):
    generator, planted = random.Random(seed), []
    for path in sorted(public("real/param/dlrm_8rank").iterdir()):
        document = json.loads(gzip.decompress(path.read_bytes()))
        planted.append(generator.randint(-(10**6), 10**6))
        events = document["traceEvents"]
        if seed and generator.random() < 0.5:
            events.remove(generator.choice([e for e in events if e["name"].startswith("ncclKernel")]))
        for event in events:
            event["ts"] += planted[-1]
        write(tmp_path / path.stem, json.dumps(document))
    for found, offset in zip(alignment(tmp_path), planted, strict=True):
        assert abs(found["shift_ns"] - 1000 * (planted[0] - offset)) <= min(10_000, found["uncertainty_ns"])


def test_a_thinned_real_job_is_not_paired_in_order():
    assert abs(alignment(public("real/hta/sampled"))[1]["shift_ns"]) < 10**6


def exchanging_ranks(folder, splits, all_reduces, offset=0):
    """Rank 1 leaves each of twelve all-to-alls 4 ms early. `splits` is what each rank's record says of them."""
    ends, files = irregular_ends(12 + all_reduces, 20_000), []
    for rank in (0, 1):
        stated = dict.fromkeys(("In split size", "Out split size"), splits[rank]) if splits else {}

        def args(index, stated=stated):
            return {"Seq": index, "Collective name": "all_to_allv" if index < 12 else "allreduce"} | stated

        early = [4000 * rank * (index < 12) for index in range(len(ends))]
        own, waits = [end - by for end, by in zip(ends, early, strict=True)], [5000 - by for by in early]
        files.append(rank_file(folder, rank, own, offset * rank, waits=waits, args=args))
    return files


@pytest.mark.parametrize("splits", [("[9, 9, 9000]", "[9, 9, 9]"), None])
@pytest.mark.parametrize("offset", [0, 700])
def test_a_rank_that_leaves_an_uneven_all_to_all_early_is_aligned_by_other_collectives(tmp_path, splits, offset):
    found = alignment(exchanging_ranks(tmp_path, splits, 3, offset))[1]
    assert (found["method"], found["shift_ns"]) == ("collectives", -1000 * offset)


@pytest.mark.parametrize("splits", [("[9, 9, 9000]", "[9, 9, 9]"), None])
def test_uneven_all_to_alls_alone_move_no_clock(tmp_path, splits):
    merged = kp.merge(exchanging_ranks(tmp_path, splits, 0))
    assert (list(merged.table("ranks")["shift_ns"]), "rank_not_aligned" in reasons(merged)) == ([0, 0], True)


def test_all_to_alls_of_unknown_splits_mend_a_large_offset_and_say_how_roughly(tmp_path):
    found = alignment(exchanging_ranks(tmp_path, None, 0, 800_000))[1]
    assert abs(found["shift_ns"] + 800_000_000) <= found["uncertainty_ns"] < 6_000_000


def test_even_all_to_alls_are_evidence(tmp_path):
    ends, even = irregular_ends(9), {"Collective name": "all_to_allv", "In split size": "[]", "Out split size": "[]"}
    found = alignment([rank_file(tmp_path, rank, ends, 90 * rank, args=lambda _: even) for rank in (0, 1)])[1]
    assert (found["shift_ns"], found["uncertainty_ns"]) == (-90_000, 10_000)


def test_the_commands_give_the_same_on_processes_as_the_library_on_threads(tmp_path):
    (folder := tmp_path / "ranks").mkdir()
    files = [rank_file(folder, rank, ENDS, 321 * rank) for rank in range(9)]
    kprof("merge", folder, "-o", tmp_path / "command.pftrace")
    assert (tmp_path / "command.pftrace").read_bytes() == kp.merge(folder).save(tmp_path / "own.pftrace").read_bytes()
    for flags in ([], ["--html", tmp_path / "page.html"]):
        assert json.loads(kprof("explain", folder, "--json", *flags).stdout) == kp.explain(folder).to_dict()
        assert json.loads(kprof("summary", folder, "--json", *flags).stdout) == kp.summarize(folder).to_dict()
    files[5].write_text("no trace")
    assert f"{files[5].name}: is not a trace" in kprof("merge", *files, "-o", tmp_path / "bad.pftrace", status=2).stderr
