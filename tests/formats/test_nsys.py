import gzip
import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kprof_trace as kp
from kprof_trace.model.kinds import Trait
from kprof_trace.model.tracks import Role
from tests.formats.third_party import EPOCH, SECRET, database, global_id, nsys_tables
from tests.support import Seen, kernel, kprof, launch, reasons, rows, span, write

KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"


def load(folder, tables, *statements):
    return kp.load(write(folder / "run.sqlite", database(tables, *statements)))


def test_each_sort_of_record_reaches_perfetto(tmp_path):
    trace = load(tmp_path, nsys_tables())
    seen = Seen(trace.save(tmp_path / "a.pftrace"))
    gemm = seen.one("gemm<(int)4>(T1)")
    assert (gemm.ts, gemm.dur, gemm.row) == (
        EPOCH + 20_000,
        40_000,
        ("", "GPU 0 · NVIDIA H100 80GB HBM3", "stream 7"),
    )
    assert (gemm.args["grid"], seen.one("Memcpy HtoD (Pageable -> Device)").args["bytes"]) == ("[8,2,1]", 4096)
    assert [(one.parent, one.row[-1]) for one in seen.named("cudaLaunchKernel")] == [
        ("aten::mm", "thread 7 (python)"),
        (None, "thread 7 (python)"),
    ]
    assert (seen.one("load").args, seen.one("ready").args) == ({"domain": "data", "payload": 2.5}, {"payload": 3})
    assert (seen.one("aten::mm").parent, seen.one("read").category) == ("forward, layer 1", "os_runtime")
    assert seen.one("Stream Wait Event").args["wait_on_stream"] == 7
    assert ("cudaLaunchKernel", gemm.name) in seen.arrow_names
    assert reasons(trace) == {"repeated_record": 1, "not_imported": 2, "launched_earlier": 1}
    assert [row["name"] for row in rows(trace.table("operators"))] == ["aten::mm"]
    assert kp.summarize(trace, by="range").to_dict()["groups"][1]["name"] == "forward, layer 1"
    assert SECRET not in trace.save(tmp_path / "a.json").read_text()


def test_processes_are_ranks_with_their_ids_kept_apart(tmp_path):
    tables = nsys_tables((9, 8))
    tables["NVTX_EVENTS"].append({"start": 5, "end": 9, "globalTid": global_id(3, 3), "eventType": 59, "text": "spawn"})
    trace = load(tmp_path, tables)
    seen = Seen(trace.save(tmp_path / "a.pftrace"))
    assert all(source.row[1] == target.row[1] for source, target in seen.arrows if source.category == "cuda_runtime")
    assert [one.row[1:3] for one in seen.named("Stream Sync")] == [
        (f"Rank {n} · node1", f"GPU {n} · NVIDIA H100 80GB HBM3") for n in (0, 1)
    ]
    assert seen.one("spawn").row[1:] == ("Rank 0 · node1", "process 3", "thread 3")
    assert [(late["rank"], late["wait_ns"]) for late in kp.summarize(trace).to_dict()["stragglers"]] == [(1, 20_000)]
    # The wait on the event and the collective lead to the late rank's kernel.
    found = kp.explain(trace, {"gemm": 0.5}).to_dict()
    assert found["span_ns"] - found["what_if"]["after_ns"] == 30_000
    later = nsys_tables((5, 6)) | {"TARGET_INFO_SESSION_START_TIME": [{"utcEpochNs": EPOCH + 700}]}
    two_machines = kp.merge([write(tmp_path / "node2.sqlite", database(later)), tmp_path / "a.pftrace"])
    assert two_machines.table("ranks")["rank"].tolist() == [0, 1, 2, 3]


def test_a_graph_without_its_kernels_is_busy_time_and_no_kernel(tmp_path):
    tables = nsys_tables()
    graph = {"start": 200_000, "end": 300_000, "correlationId": 6, "graphId": 2}
    tables["CUPTI_ACTIVITY_KIND_GRAPH_TRACE"] = [tables[KERNELS][0] | graph]
    tables["StringIds"].append({"id": 50, "value": "cudaGraphLaunch_v10000"})
    tables["CUPTI_ACTIVITY_KIND_RUNTIME"].append(
        {"start": 190_000, "end": 195_000, "globalTid": global_id(7, 7), "correlationId": 6, "nameId": 50}
    )
    report = kp.summarize(load(tmp_path, tables).save(tmp_path / "a.pftrace"), by="operator")
    found = report.to_dict()
    assert (found["totals"]["total_ns"], found["devices"][0]["busy_ns"]) == (130_800, 230_800)
    assert sum(row["total_ns"] for row in found["groups"]) == 130_800 and "1 graph replay took 100 µs" in str(report)
    assert [(row["calls"], row["kernels"], row["total_ns"]) for row in found["graphs"]] == [(1, 0, 100_000)]
    assert "graph_without_kernels" in [note["reason"] for note in found["notes"]]


@pytest.mark.parametrize(("numbers", "steps"), [((4, 5, 6), [4, 5, 6]), ((0, 1, 0), [])])
def test_numbered_ranges_are_steps_unless_a_number_comes_again(tmp_path, numbers, steps):
    host = {"globalTid": global_id(7, 7), "eventType": 59}
    ranges = [
        {"start": 10 * place, "end": 10 * place + 9, **host, "text": f"iteration {n}"}
        for place, n in enumerate(numbers)
    ]
    assert load(tmp_path, {"NVTX_EVENTS": ranges}).table("steps")["step"].tolist() == steps


def test_a_range_that_never_ended_comes_back_from_the_systems_clock(tmp_path):
    tables, boot = nsys_tables(), 29_830 * 10**9
    tables["TARGET_INFO_SESSION_START_TIME"][0]["systemClockNs"] = boot
    tables["ANALYSIS_DETAILS"] = [{"duration": 10**6, "startTime": boot, "stopTime": boot + 10**6}]
    tables["NVTX_EVENTS"].append(
        {"start": boot + 50, "end": boot + 900_000, "globalTid": global_id(7, 7), "eventType": 59, "text": "open"}
    )
    left = Seen(load(tmp_path, tables).save(tmp_path / "a.pftrace")).named("open")[0]
    assert (left.ts, left.dur, left.args) == (EPOCH + 50, 150_950, {"kprof_repaired": "unclosed_slice"})


@given(st.data())
def test_whatever_tables_and_columns_are_missing_each_kernel_is_kept_or_counted(tmp_path_factory, data):
    tables = nsys_tables((7, 8))
    for name in data.draw(st.sets(st.sampled_from(sorted(tables.keys() - {KERNELS})), max_size=3)):
        del tables[name]
    name = data.draw(st.sampled_from(sorted(tables)))
    gone = data.draw(st.sampled_from(sorted(tables[name][0])))
    tables[name] = [{key: value for key, value in row.items() if key != gone} | {"later": 1} for row in tables[name]]
    trace = load(tmp_path_factory.mktemp("nsys"), tables)
    kept = (trace.table("events")["category"] == "kernel").sum()
    assert kept == 4 or ((name, gone), reasons(trace)["untimed_event"]) == ((KERNELS, "start"), 4)
    assert kp.explain(trace).to_dict()["span_ns"] > 0


def test_a_truncated_file_keeps_the_rows_before_the_cut(tmp_path):
    tables = nsys_tables()
    first = tables.pop(KERNELS)[0]
    whole = database(tables | {KERNELS: [first | {"start": n * 10, "end": n * 10 + 5} for n in range(1, 3000)]})
    trace = kp.load(write(tmp_path / "cut.sqlite", whole[: len(whole) * 3 // 4]))
    starts = trace.table("kernels")["start_ns"] - EPOCH
    assert (
        len(starts) > 1500
        and starts.tolist() == list(range(10, 10 * len(starts) + 1, 10))
        and "cut_short" in reasons(trace)
    )


@pytest.mark.parametrize(
    "statement",
    [
        f"create view {KERNELS} as with n(start) as (select 1 union all select start + 1 from n) select * from n",
        f"create table {KERNELS} (one default 1, start as (length(zeroblob(999999999))), end as (2))",
        f"create virtual table {KERNELS} using fts5(start, end)",
    ],
)
def test_nothing_that_the_file_defines_is_run_and_it_is_left_as_it_was(tmp_path, statement):
    tables = nsys_tables()
    del tables[KERNELS]
    path = write(tmp_path / "odd ?#% name.sqlite", content := database(tables, statement))
    assert len(kp.load(path).table("kernels")["name"]) == 0
    assert (path.read_bytes(), os.listdir(tmp_path)) == (content, [path.name])


def test_another_programs_database_is_not_called_a_trace(tmp_path):
    with pytest.raises(kp.TraceError, match=r"run\.sqlite: is an SQLite file, but has none of the tables"):
        load(tmp_path, {"trials": [{"start": 1}]})
    write(tmp_path / "real.sqlite.gz", gzip.compress(database(nsys_tables())))
    write(tmp_path / "real.nsys-rep", b"NVIDIA Tegra Profiler Report 2026")
    assert len(kp.load(tmp_path).table("kernels")["name"]) == 2


def test_a_report_is_exported_by_nsys_or_the_command_is_given(tmp_path):
    report = write(tmp_path / "my run.nsys-rep", b"NVIDIA Tegra Profiler Report 2026")
    said = kprof("summary", report.name, cwd=tmp_path, env={"PATH": str(tmp_path)}, status=2).stderr
    assert "nsys export --type sqlite --output 'my run.sqlite' 'my run.nsys-rep'" in said
    export = write(tmp_path / "export", database(nsys_tables()))
    stand_in = f"#!{sys.executable}\nimport shutil, sys\nshutil.copy({str(export)!r}, sys.argv[-2])"
    write(tmp_path / "nsys", stand_in).chmod(0o755)
    assert "3 kernel runs" in kprof("summary", report, env={"PATH": str(tmp_path)}).stdout
    write(tmp_path / "nsys", "#!/bin/sh\necho 'The report is of a later version' >&2; exit 1")
    assert (
        "could not export it: The report is" in kprof("summary", report, env={"PATH": str(tmp_path)}, status=2).stderr
    )


def test_a_kernel_is_compared_with_kinetos_though_its_name_is_spelled_otherwise(tmp_path):
    events = [
        span("aten::mm", 1, 9),
        launch(2, 1),
        kernel("void gemm<4>(float const*)", 20, 50, 1),
        kernel("void gemm<8>(float const*)", 80, 5),
    ]
    found = kp.compare(load(tmp_path, nsys_tables()), write(tmp_path / "kineto.json", events)).to_dict()
    assert [(row["before_ns"], row["after_ns"]) for row in found["kernels"] if "gemm" in row["name"]] == [
        (40_000, 50_000),
        (0, 5000),
    ]
    assert [(row["before_ns"], row["after_ns"]) for row in found["operators"] if row["name"] == "aten::mm"] == [
        (40_000, 50_000)
    ]
    assert "different_profilers" in [note["reason"] for note in found["notes"]]


def test_a_kernel_whose_time_was_lost_is_counted_and_not_drawn(tmp_path):
    tables = nsys_tables()
    tables[KERNELS][0]["start"] = 0
    trace = load(tmp_path, tables)
    assert (trace.table("kernels")["duration_ns"].tolist(), reasons(trace)["untimed_event"]) == ([90_000], 1)


def test_operators_that_one_profiler_lacks_are_not_called_removed(tmp_path):
    other = write(tmp_path / "kineto.json", [kernel("gemm", 20, 50)])
    assert kp.compare(load(tmp_path, nsys_tables()), other).to_dict()["operators"] == []


def test_a_driver_call_inside_a_runtime_call_is_not_the_launch(tmp_path):
    tables = nsys_tables()
    calls = tables["CUPTI_ACTIVITY_KIND_RUNTIME"]
    tables["StringIds"].append({"id": 50, "value": "cuLaunchKernel"})
    calls.append(calls[0] | {"start": 11_100, "end": 11_400, "eventClass": 1, "nameId": 50})
    trace = load(tmp_path, tables)
    assert ("cudaLaunchKernel", "gemm<(int)4>(T1)") in Seen(trace.save(tmp_path / "a.pftrace")).arrow_names
    assert "launch_without_record" not in reasons(trace)


@pytest.mark.parametrize("has_gpu", [True, False])
def test_ranges_alone_on_a_machine_with_a_gpu_are_noted(tmp_path, has_gpu):
    kept = ("StringIds", "NVTX_EVENTS", "TARGET_INFO_GPU")[: 2 + has_gpu]
    notes = load(tmp_path, {name: nsys_tables()[name] for name in kept}).notes
    assert [True for note in notes if note.reason == "no_device_records" and "--trace=cuda" in str(note)] == [
        True
    ] * has_gpu


def test_overhead_during_the_job_is_kept_beside_its_thread(tmp_path):
    tables = nsys_tables()
    names = ["CUDA profiling initialization", "TLS allocation", "dlopen(libcublas.so)", "Command Buffer Full"]
    tables["StringIds"] += [{"id": 50 + n, "value": name} for n, name in enumerate(names)]
    found = [
        {"start": 10 + 1000 * n, "end": 90 + 1000 * n, "globalTid": global_id(7, 7), "nameId": 50 + n} for n in range(4)
    ]
    tables["PROFILER_OVERHEAD"] = [*found[:3], found[1] | {"globalTid": global_id(3, 3)}]
    tables["CUPTI_ACTIVITY_KIND_OVERHEAD"] = found[3:]
    ((_, part),) = load(tmp_path, tables)._timeline.load()
    kept = (part.events.category == part.pool.find("overhead")).nonzero()[0]
    traits = [Trait.PROFILER_STALL, Trait.START_UP, Trait.QUEUE_FULL]
    assert {part.name(row): part.events.traits[row] for row in kept} == dict(zip(names[1:], traits, strict=True))
    assert [(part.tracks[track].role, part.tracks[track].thread) for track in part.events.track[kept]] == [
        (Role.ASYNC, 7)
    ] * 3


def test_a_gpu_has_its_uuid_only_where_the_file_says_which_gpu_a_process_used(tmp_path):
    def uuids():
        return [properties.get("uuid") for properties in load(tmp_path, tables).table("devices")["properties"]]

    tables = nsys_tables((7, 8))
    for gpu, uuid in zip(tables["TARGET_INFO_GPU"], ("12ab-34", "0000-00"), strict=True):
        gpu |= {"uuid": uuid, "busLocation": "0000:25:00.0"}
    assert uuids() == [None, None]
    tables["TARGET_INFO_CUDA_DEVICE"] = [{"pid": 7, "cudaId": 0, "gpuId": 1}, {"pid": 8, "cudaId": 1, "gpuId": 0}]
    assert uuids() == ["node1/0000:25:00.0", "GPU-12ab-34"]
