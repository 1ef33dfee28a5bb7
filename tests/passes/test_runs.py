"""Files are sorted into runs, and `explain` takes each run by itself."""

import json

import pytest

import kprof_trace as kp
from tests.support import kernel, kprof, reasons, span, write

TODAY = 1_760_000_000 * 10**9


def profile(path, second=None, pid=41, rank=None, size=2, step=None, first_id=1, work="gemm", length=900, **members):
    """Write 1 ms of a process. With no `second`, its clock starts with the trace."""
    events = [span("cudaLaunchKernel", 10, 4, "cuda_runtime", pid, pid, correlation=first_id)]
    events += [kernel(work, 20, length, first_id)]
    events += [] if step is None else [span(f"ProfilerStep#{step}", 0, 1000, "user_annotation", pid, pid)]
    members |= {} if second is None else {"baseTimeNanoseconds": TODAY + second * 10**9}
    members |= {} if rank is None else {"distributedInfo": {"rank": rank, "world_size": size}}
    return write(path, events, **members)


NCCL = {"work": "ncclKernel_AllReduce"}
FOLDERS = {
    "ranks": ([{"rank": 0}, {"rank": 1, "second": 5000}], ["a b"]),
    "a rank again": ([{"rank": 0}, {"rank": 0}, {"rank": 1}, {"rank": 1}], ["a c", "b d"]),
    "by time, not by name": (
        [{"rank": rank, "second": at, "pid": at + rank} for rank, at in ((0, 90), (1, 10), (1, 90), (0, 10))],
        ["b d", "a c"],
    ),
    "a missing rank": ([{"rank": 0, "second": 0}, *({"rank": n, "second": 9} for n in (0, 1))], ["a", "b c"]),
    "another world size": ([{"rank": 0}, {"rank": 1, "size": 4}], ["a", "b"]),
    "repeats that start at zero": ([{"pid": 1}, {"pid": 2}], ["a", "b"]),
    "repeats in turn": ([{"pid": 1, "second": 7}, {"pid": 2, "second": 0}], ["b", "a"]),
    "processes side by side": ([{"pid": 1, "second": 0}, {"pid": 2, "second": 0}], ["a b"]),
    "windows with steps": ([{"rank": n % 2, "second": n // 2, "step": n // 2} for n in range(4)], ["a b c d"]),
    "windows without": ([{"second": 0}, {"second": 3, "first_id": 50}], ["a b"]),
    "a container's steps": ([{"second": 0, "step": 3}, {"second": 60, "step": 3, "first_id": 2}], ["a", "b"]),
    "a container's launches": ([{"second": 0}, {"second": 60}], ["a", "b"]),
    "collectives, on unrelated clocks": ([NCCL, NCCL | {"second": 0}], ["a b"]),
    "collectives, on skewed clocks": ([NCCL | {"second": 0}, NCCL | {"second": 3}], ["a b"]),
    "collectives, an hour apart": ([NCCL | {"second": 0}, NCCL | {"second": 3600}], ["a", "b"]),
    "collectives, in turn on a host": ([NCCL | {"second": n, "host_name": "node"} for n in (0, 3)], ["a", "b"]),
    "replicas": ([{"rank": n % 2, "second": 0, "pid": n + 1} for n in range(4)], ["a b c d"]),
}


@pytest.mark.parametrize("case", FOLDERS)
def test_which_files_are_one_run(tmp_path, case):
    files, runs = FOLDERS[case]
    for name, options in zip("abcd", files, strict=False):
        profile(tmp_path / f"{name}.json", **options)
    titles = [f"{run[0]}.json" + (f" and {run.count(' ')} more" if " " in run else "") for run in runs]
    found = kp.explain(tmp_path).to_dict()
    assert [run["title"] for run in found.get("runs", ())] == (titles if len(runs) > 1 else [])
    assert reasons(kp.load(tmp_path)).get("runs_mixed") == (len(runs) if len(runs) > 1 else None)


def test_each_run_is_explained_as_it_is_alone(tmp_path):
    paths = [profile(tmp_path / f"{n}.json", second=10 - n, pid=n + 1, length=100 * (n + 1)) for n in range(5)]
    options = {"what_if": {"gemm": 0.5}, "window": "5us:"}
    report, alone = kp.explain(tmp_path, **options), [kp.explain(path, **options).to_dict() for path in paths]
    runs = [{"title": path.name, **own} for path, own in zip(paths, alone, strict=True)]
    assert report.to_dict() == alone[0] | {"runs": runs[::-1], "runs_left_out": []}
    assert report.table("path")["total_ns"].sum() == alone[0]["span_ns"]
    assert all(path.name in text for path in paths for text in (str(report), report._repr_html_()))
    assert [str(one).count("\n--details gives") for one in (report, kp.explain(paths[:3]))] == [1, 3]
    assert str(kp.explain(paths[:3], details=True)).count("\nNotes\n") == 3
    assert "runs" not in kp.explain(kp.merge(paths)).to_dict()


def test_the_command_says_which_run_it_writes_and_which_it_leaves_out(tmp_path):
    paths = [profile(tmp_path / f"{n}.json", work=work) for n, work in enumerate(("gemm", "gemm2", "conv"))]
    outputs = "-o", tmp_path / "out.pftrace", "--html", tmp_path / "out.html"
    done = kprof("explain", *paths, "--what-if", "gemm=0.5", "--json", *outputs)
    assert "only the last is written: 1.json" in done.stderr and "gemm2" in outputs[3].read_text()
    assert kp.load(outputs[1]).table("kernels")["name"].tolist() == ["gemm2"]
    assert [(run["title"], "matches no" in run["reason"]) for run in json.loads(done.stdout)["runs_left_out"]] == [
        ("2.json", True)
    ]
    assert "none of the 3 runs can be explained" in kprof("explain", *paths, "--steps", "7", status=2).stderr
    assert "runs_mixed (3)" in kprof("summary", *paths).stdout


def test_compare_takes_ranks_from_file_names_too(tmp_path):
    paths = [profile(tmp_path / f"run{run}.rank{rank}.json", step=1) for run in range(3) for rank in range(2)]
    assert "3 runs against 3" in " ".join(str(kp.compare(paths, paths)).split())
