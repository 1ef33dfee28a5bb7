"""Explanations of simulated jobs, whose changed versions can be run too, and of public traces."""

import csv
import json
import random
from concurrent.futures import ProcessPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kprof_trace as kp
from tests.analysis.simulator import Run
from tests.support import PUBLIC, Seen, kernel, kprof, launch, public, span, step, write

H100 = {"deviceProperties": [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}]}


def explain(folder, run, what_if=None, **members):
    return kp.explain(kp.merge(run.save(folder, **members), align="none"), what_if).to_dict()


def random_job(seed):
    """Data-parallel training, in which any of the host, the device, the network and one rank may be the limit."""
    chance = random.Random(seed)
    layers, gemm, network = chance.randint(2, 12), chance.choice([8, 60, 900]), chance.choice([30, 500, 4000])
    loading, reads_loss, copies = chance.choice([10, 2000]), chance.random() < 0.5, chance.random() < 0.5
    skew = [chance.choice([1, 1, 1.5]) for _ in range(4)]

    def backward(rank):
        for layer in range(layers):
            rank.launch("gemm_backward", 2 * gemm * skew[rank.number])
            if layer % 4 == 1:
                rank.wait_stream(20, 7)
                yield from rank.all_reduce(network)
        rank.wait_stream(7, 20)
        rank.launch("scale", 5)

    def program(rank):
        for _ in range(4):
            rank.python("prepare", loading * skew[-1 - rank.number])
            if copies:
                rank.copy("Memcpy HtoD (Pageable -> Device)", 300, 10**6)
            for _ in range(layers):
                rank.launch("gemm", gemm * skew[rank.number])
            yield from rank.backward(backward(rank))
            rank.launch("adam", 40)
            if reads_loss:
                rank.item()
            rank.step()
        rank.synchronize()

    return program, chance.choice([1, 2, 4])


CHANGES = [
    {"gemm": 0.5},
    {"gemm": 3},
    {"prepare": 0},
    {"prepare": 4},
    {"nccl": 0.2},
    {"nccl": 5, "backward": 0.5},
    {"Memcpy": 0.1},
]


@pytest.mark.parametrize("records", [True, False])
@pytest.mark.parametrize("seed", range(25))
def test_predictions_are_within_3_percent_of_the_simulator(tmp_path, seed, records):
    program, ranks = random_job(seed)
    before = Run(program, ranks, records=records)
    trace = kp.merge(before.save(tmp_path), align="none")
    for what_if in CHANGES:
        if "Memcpy" in what_if and not len(trace.table("copies")["name"]):
            continue
        found, after = kp.explain(trace, what_if).to_dict(), Run(program, ranks, what_if)
        assert sum(row["total_ns"] for row in found["path"]) == found["span_ns"] == round(before.span_ns)
        assert found["what_if"]["after_ns"] == pytest.approx(after.span_ns, rel=0.03), what_if
        assert found["what_if"]["step_after_ns"] == pytest.approx(after.step_ns, rel=0.03), what_if
        assert found["kinds"][0]["kind"] != "unknown" and (not records or found["inferred_ns"] == 0)


def training(*extras, gemm=500, layers=10, ranks=1):
    def program(rank):
        for number in range(9):
            for extra in extras:
                extra(rank, number)
            for _ in range(layers):
                rank.launch("gemm", gemm)
            if ranks > 1:
                yield from rank.all_reduce(20, stream=7)
            rank.step()
        rank.synchronize()

    return Run(program, ranks)


def test_a_job_with_no_fault_is_told_that_nothing_waits(tmp_path):
    for ranks in (1, 2):
        found = explain(tmp_path, training(lambda rank, _: rank.python("load batch", 2000 if _ else 10), ranks=ranks))
        assert (found["bound"], found["findings"], found["what_if"]) == ("compute", [], None)
        assert "None of kprof's checks found" in found["verdict"]


def test_a_faster_kernel_gains_nothing_where_the_host_is_the_limit(tmp_path, free_profiler):
    found = explain(tmp_path, training(gemm=3, layers=50), {"gemm": 0.1})
    assert found["what_if"]["after_ns"] > 0.999 * found["span_ns"]
    assert [row["kind"] for row in found["findings"]] == ["launch"]


def test_the_limit_moves_to_another_rank(tmp_path):
    run = training(lambda rank, _: rank.launch(f"only{rank.number}", (3000, 4000)[rank.number]), ranks=2)
    found = explain(tmp_path, run, {"only1": 0})
    assert found["what_if"]["step_before_ns"] - found["what_if"]["step_after_ns"] == pytest.approx(1e6, rel=0.01)
    assert {row["rank"] for row in found["path"] if row["kind"] == "compute"} == {1}


def test_a_straggler_is_named_with_its_cause(tmp_path):
    def slow(rank, number):
        rank.python("load batch", 9000 if rank.number == 2 else 100)
        rank.item()

    first = explain(tmp_path, training(slow, ranks=4))["findings"][0]
    assert (first["kind"], first["ranks"], first["range"]) == ("straggler", [2], "load batch")


def stall(rank, number):
    rank.python("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 40_000 if number % 3 == 1 else 10)


def hidden_sync(rank, _):
    rank.item()
    for _ in range(100):
        rank.operator("aten::view", lambda: None)


def elementwise(rank, _):
    for _ in range(12):
        rank.launch("pointwise", 200, operator="aten::mul")


def pageable(rank, _):
    rank.copy("Memcpy HtoD (Pageable -> Device)", 100, 10**6)
    rank.python("metrics", 450)


def collects(rank, _):
    rank.events.append(span("garbage collection", rank.now, 9000, "python_gc"))
    rank.now += 9000


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (stall, "input", "every 3 steps"),
        (hidden_sync, "sync", ".item()"),
        (pageable, "copy", "pageable"),
        (elementwise, "launch", "fused"),
        (collects, "gc", "garbage"),
        (lambda rank, _: rank.call("cudaMalloc", rank.now + 9000), "memory", "allocator"),
        (lambda rank, _: rank.python("log metrics", 9000), "host", "log metrics"),
        (lambda rank, _: rank.launch("ampere_sgemm_128x64_nn", 5000), "compute", "Float32"),
        (lambda rank, _: rank.launch("ncclKernel_AllGather", 5000), "communication", "not hidden"),
    ],
)
def test_each_fault_is_the_first_finding(tmp_path, fault, kind, words):
    first = explain(tmp_path, training(fault), **H100)["findings"][0]
    assert first["kind"] == kind and words in first["title"] and first["evidence"] and first["advice"]


def test_a_findings_saving_is_what_its_fix_gains(tmp_path, free_profiler):
    def without_sync(rank, _):
        for _ in range(101):
            rank.operator("aten::view", lambda: None)

    for fault, fixed in ((stall, lambda *_: None), (hidden_sync, without_sync)):
        found = explain(tmp_path, training(fault))
        assert found["span_ns"] - found["findings"][0]["saving_ns"] == pytest.approx(training(fixed).span_ns, rel=0.01)


def test_a_kernel_far_from_the_peak(tmp_path):
    shapes = {"Input Dims": [[4096, 4096]] * 2, "Input type": ["c10::BFloat16"] * 2}
    path = write(
        tmp_path / "a.json", [span("aten::mm", 0, 9, **shapes), launch(1, 1), kernel("gemm", 10, 1389, 1)], **H100
    )
    (found,) = kp.explain(path).to_dict()["findings"]
    assert "at 10% of the peak" in found["evidence"] and found["saving_ns"] == pytest.approx(1389_000 * 5 / 6, rel=1e-3)


def test_idle_time_says_what_the_host_was_doing(tmp_path):
    events = [launch(0, 1), kernel("a", 10, 90, 1), span("cudaStreamSynchronize", 20, 82, "cuda_runtime")]
    events += [launch(126, 2), kernel("b", 135, 5, 2), span("load batch", 200, 500, "user_annotation")]
    events += [
        span("train.py(7): main", 0, 800, "python_function"),
        launch(700, 3),
        kernel("c", 710, 5, 3),
        kernel("d", 790, 5),
    ]
    found = kp.explain(write(tmp_path / "a.json", events)).to_dict()
    shares = {key[:-3]: value / 1000 for key, value in found["idle"][0].items() if key.endswith("_ns") and value}
    assert shares == {
        "idle": 680,
        "host": 594,
        "queued": 11,
        "unknown": 75,
        "sync": 30,
        "python": 60,
        "input": 500,
        "dispatch": 4,
    }
    longest = found["gaps"][0]
    assert [longest[key] for key in ("cause", "range", "line", "ended_by")] == [
        "input",
        "load batch",
        "train.py(7): main",
        "c",
    ]


def test_losses_weaken_findings_and_forbid_a_clean_bill(tmp_path):
    for fault in ((), (stall,)):
        run = training(*fault)
        run.ranks[0].events.append(launch(1, 10**6))
        found = explain(tmp_path, run)
        assert "None of" not in found["verdict"]
    assert "launch_without_record" in found["findings"][0]["caveat"]


@given(
    st.lists(
        st.tuples(st.integers(0, 12), st.integers(0, 3000), st.sampled_from([0, 1, 9, 300, 2000]), st.integers(1, 4)),
        min_size=1,
        max_size=25,
    )
)
def test_whatever_the_events_the_path_is_the_span_and_no_change_changes_nothing(tmp_path_factory, made):
    makers = [
        lambda ts, dur, n: span("aten::mm", ts, dur, tid=40 + n % 2),
        lambda ts, dur, n: span("autograd::engine::evaluate_function: X", ts, dur, tid=42),
        lambda ts, dur, n: span("gloo:all_reduce", ts, dur, "user_annotation", tid=40 + n),
        lambda ts, dur, n: span("c10d::allreduce_", ts, dur),
        lambda ts, dur, n: launch(ts, n, dur, 40 + n % 3),
        lambda ts, dur, n: launch(
            ts,
            n,
            dur,
            name=("cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaStreamWaitEvent", "cudaEventSynchronize")[
                n - 1
            ],
        ),
        lambda ts, dur, n: kernel("k", ts, dur, n, n % 2),
        lambda ts, dur, n: kernel("ncclKernel_AllReduce", ts, dur, None, 3),
        lambda ts, dur, n: kernel("Memcpy DtoH (Device -> Pageable)", ts, dur, n, cat="gpu_memcpy", bytes=10**n),
        lambda ts, dur, n: step(ts, ts, dur),
        lambda ts, dur, n: launch(
            ts, 9, dur, name=("cudaEventQuery", "cudaMemcpy", "hipMemcpyAsync", "cudaFree")[n - 1]
        ),
        lambda ts, dur, n: span(
            ("Activity Buffer Request", "Lazy Function Loading")[n % 2], ts, dur, "overhead", -1, 0
        ),
        lambda ts, dur, n: span(("wait_for_request", "dynamo", "load batch")[n % 3], ts, dur, "user_annotation"),
    ]
    events = [span("first", 0, 1, "user_annotation"), *(makers[sort](ts + 1, dur, n) for sort, ts, dur, n in made)]
    report = kp.explain(write(tmp_path_factory.getbasetemp() / "any.json", events), {"": 1}, details=True)
    found = report.to_dict()
    assert sum(row["total_ns"] for row in found["path"]) == found["span_ns"] == found["what_if"]["after_ns"]
    assert all(0 < row["saving_ns"] <= found["span_ns"] for row in found["findings"] if row["saving_ns"] is not None)
    assert all(value >= 0 for row in found["idle"] for key, value in row.items() if key.endswith("_ns"))
    assert "Critical path" in str(report)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("nothing=0.5", "matches no kernel"),
        ("gemm", "not a pattern and a factor"),
        ("gemm=-1", "not a factor"),
        ("(=2", "no regular expression"),
    ],
)
def test_a_bad_what_if_exits_2(tmp_path, given, message):
    assert message in kprof("explain", *training().save(tmp_path), "--what-if", given, status=2).stderr


def test_the_answers_on_the_timeline_and_in_html(tmp_path):
    paths, out = training(stall, ranks=2).save(tmp_path), tmp_path / "out.pftrace"
    found = json.loads(kprof("explain", *paths, "-o", out, "--html", tmp_path / "a.html", "--json").stdout)
    kprof("explain", out, "-o", tmp_path / "again.pftrace")
    for path in (out, tmp_path / "again.pftrace"):
        seen = Seen(path)
        assert (
            sum(one.dur for one in seen.slices if one.row[-1] == "Critical path" and one.parent is None)
            == found["span_ns"]
        )
        assert seen.one(f"1. {found['findings'][0]['title']}").args["saving_ns"] == found["findings"][0]["saving_ns"]
        assert len(seen.named("idle: input")) == 2 * 3
        assert [
            min(depth for _, depth in samples) for row, samples in seen.counters.items() if row[-1] == "queue depth"
        ] == [0, 0]
    assert kp.summarize(out).to_dict()["totals"] == kp.summarize(paths).to_dict()["totals"]
    assert "Where each step" in (tmp_path / "a.html").read_text()


def test_any_executor_gives_the_same(tmp_path):
    paths = training(stall, ranks=2).save(tmp_path)
    with ProcessPoolExecutor(2) as pool:
        assert kp.explain(paths, {"gemm": 0.5}, executor=pool).to_dict() == kp.explain(paths, {"gemm": 0.5}).to_dict()


@pytest.mark.parametrize(
    "path", [*sorted(PUBLIC.glob("real/*/*.json.gz")), *PUBLIC.glob("real/*/*/")], ids=lambda path: path.name
)
def test_public_traces(path):
    found = kp.explain(path, {"": 1}).to_dict()
    assert sum(row["total_ns"] for row in found["path"]) == found["span_ns"] == found["what_if"]["after_ns"]
    with public("real/IDLE.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            if PUBLIC / "real" / row.pop("file") == path:
                assert {key: str(found["idle"][0][key]) for key in row} == row
    name = path.name.partition(".")[0]
    assert found["bound"] == {"b200_eager": "host", "ns_epoch_ddp": "compute", "vllm_decode_graph": "compute"}.get(
        name, found["bound"]
    )
    assert name != "v100_cuda_graphs" or any("pageable" in row["title"] for row in found["findings"])


def test_a_receive_waits_for_its_send(tmp_path):
    def stage(rank):
        events = []
        for n in range(4):
            at = 1100 * n
            if rank == 0:
                events += [launch(8 * n, 2 * n + 1), kernel("gemm", at + 40, 1000, 2 * n + 1)]
            start = at + 1041 if rank == 0 else max(at - 9, 40)
            facts = {"Collective name": ("send", "recv")[rank]}
            events += [
                launch(8 * n + 4, 2 * n + 2),
                kernel("ncclKernel_SendRecv", start, at + 1090 - start, 2 * n + 2, **facts),
            ]
        return write(tmp_path / f"{rank}.json", events, distributedInfo={"rank": rank})

    found = kp.explain(kp.merge([stage(0), stage(1)], align="none"), {"gemm": 0.5}).to_dict()
    assert (found["bound"], found["path"][0]["rank"]) == ("compute", 0)
    assert found["what_if"]["after_ns"] == found["span_ns"] - 4 * 500_000


def test_ranks_that_take_turns_to_be_slow(tmp_path):
    def uneven(rank, number):
        rank.launch("attention", 8000 if number % 4 == rank.number else 0.001)

    found, even = (
        explain(tmp_path, training(uneven, ranks=4)),
        training(lambda rank, _: rank.launch("attention", 2000), ranks=4),
    )
    (first,) = found["findings"]
    assert "take turns" in first["title"] and found["span_ns"] - first["saving_ns"] == pytest.approx(
        even.span_ns, rel=0.01
    )


def test_the_branches_of_a_graph_join(tmp_path):
    events = [launch(0, 1, name="cudaGraphLaunch"), kernel("pre", 10, 100, 1), kernel("gemm", 111, 2000, 1)]
    events += [kernel("side", 111, 1500, 1, stream=8), kernel("post", 2112, 100, 1)]
    path = write(tmp_path / "a.json", events)
    for what_if, span_us in (({"gemm": 0.25}, 1712), ({"side": 2}, 3212)):
        assert kp.explain(path, what_if).to_dict()["what_if"]["after_ns"] == pytest.approx(1000 * span_us, abs=2000)


def test_a_what_if_changes_no_finding():
    trace = kp.load(public("real/hta/nccl_args.json.gz"))
    assert kp.explain(trace, {"aten::": 2}).to_dict()["findings"] == kp.explain(trace).to_dict()["findings"]


def test_a_wait_for_a_thread_that_loads_ahead_is_input(tmp_path):
    events = [span("load batch", 9000 * n, 8900, "user_annotation", tid=50) for n in range(5)]
    events += [span("aten::mm", 9000 * n, 2000) for n in range(6)]
    (found,) = kp.explain(write(tmp_path / "a.json", events)).to_dict()["findings"]
    assert found["kind"] == "input" and "does not keep up" in found["advice"]


def test_input_is_counted_in_fetches_on_the_named_rank_and_placed_by_the_range_around_it(tmp_path):
    loader = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
    for rank, fetching in enumerate([20, 4000]):
        events = []
        for number in range(3):
            start = 1000 + (1000 + fetching) * number
            events += [step(number, start, 1000 + fetching), span("load batch", start + 10, 10, "user_annotation")]
            events += [span("evaluate", start + 100, fetching + 200, "user_annotation")]
            events += [span("load batch", start + 110, fetching + 20, "user_annotation")]
            events += [span(loader, start + 120, fetching, "user_annotation")]
            events += [span("aten::mm", start + 400 + fetching, 500)]
        write(tmp_path / f"rank{rank}.json", events, distributedInfo={"rank": rank})
    (found,) = [one for one in kp.explain(tmp_path).to_dict()["findings"] if one["kind"] == "input"]
    assert found["ranks"] == [1]
    assert found["evidence"].startswith("6 fetches took 12.1 ms") and found["range"] == "evaluate"
    assert "num_workers" in found["advice"]


def test_communication_is_placed_where_its_longest_kind_is(tmp_path):
    events = [step(0, 1000, 10_000), span("aten::mm", 1500, 100)]
    for place, name, start, length in (("gather", "all_gather", 1010, 100), ("backward", "all_reduce", 2000, 8000)):
        events += [
            span(place, start, length + 50, "user_annotation"),
            span(f"c10d::{name.replace('_', '')}_", start + 1, 10),
        ]
        events += [span(f"gloo:{name}", start + 20, length, "user_annotation", tid=42)]
    (found,) = kp.explain(write(tmp_path / "a.json", events)).to_dict()["findings"]
    assert "chiefly in gloo:all_reduce" in found["evidence"] and found["range"] == "backward"
