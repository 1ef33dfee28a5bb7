"""A program written against the reference of the first release. It must run unchanged on every later one.

It uses each function, class, argument, table, column, JSON key, command, flag and variable. Run it in an empty folder.
"""

import contextlib
import dataclasses
import io
import json
import os
import signal
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import distributed
import torch

import kprof_trace as kp

EVENT = "rank device track name category start_ns end_ns duration_ns step args"
NOTE = "reason count severity message advice position"
RANK = "rank label host world_size method shift_ns drift_ppm uncertainty_ns"
TOTAL = "kernels total_ns bytes flops implausible"
CHANGE = """name before_ns after_ns change_ns change_percent noise_ns verdict before_calls after_calls
    before_ns_per_call after_ns_per_call change_from_calls_ns change_per_call_ns implausible"""
TRACE_TABLES = {
    **dict.fromkeys(("events", "operators", "ranges", "graphs"), EVENT),
    **dict.fromkeys(("kernels", "copies"), f"{EVENT} bytes flops"),
    "arrows": "rank source source_start_ns target target_start_ns",
    "counters": "rank device name time_ns value",
    "steps": "rank step start_ns end_ns duration_ns",
    "devices": "rank name model peak_bytes_per_s peak_flops offset_ns drift_ppm error_ns properties",
    "ranks": RANK,
    "notes": NOTE,
}
SUMMARY_TABLES = {
    "totals": TOTAL,
    "devices": """rank name model span_ns busy_ns idle_ns compute_ns comm_ns overlap_ns peak_bytes_per_s peak_flops
        implausible""",
    "kernels": """name kind calls total_ns typical_ns share bytes flops bytes_per_s flops_per_s percent_of_peak
        far_from_peak estimated implausible known_bytes known_flops""",
    "graphs": f"name calls {TOTAL}",
    "steps": f"rank step duration_ns {TOTAL}",
    "stragglers": "rank collectives wait_ns wait_ns_per_step doing doing_ns cause cause_ns",
    "ops": "rank op name start_ns duration_ns inputs outputs scalars kernels",
    "notes": NOTE,
}
COMPARISON_TABLES = {
    **dict.fromkeys(("kernels", "operators", "annotations"), CHANGE),
    "steps": "side run step duration_ns",
    "gate": "metric before_ns after_ns change_percent noise_percent noise_from threshold_percent passed",
    "notes": NOTE,
}


def check_tables(holder, tables):
    for name, columns in tables.items():
        assert set(columns.split()) <= holder.table(name).keys(), name


def check_report(report, tables):
    check_tables(report, tables)
    for name, keys in tables.items():
        found = json.loads(json.dumps(report.to_dict()))[name]
        assert set(keys.split()) <= (found if isinstance(found, dict) else found[0]).keys(), name
    assert str(report) and report._repr_html_()


def write_rank(rank):
    """Three steps, in each of which rank 1 comes late to an all-reduce."""

    def span(category, name, start, length, on_gpu=False, **args):
        pid, tid = (0, 7) if on_gpu else (41, 41)
        return {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "ts": start, "dur": length} | {
            "args": args
        }

    events, late = [span("cuda_runtime", "cudaLaunchKernel", 9000, 1, correlation=99)], 300 * rank
    for number, start in enumerate((1000, 2500, 4700)):
        first, second = 2 * number + 1, 2 * number + 2
        events += [
            span("user_annotation", f"ProfilerStep#{number}", start, 900),
            span("user_annotation", "load", start, 10 + late),
            span("cpu_op", "aten::mm", start + 20 + late, 20),
            span("cuda_runtime", "cudaGraphLaunch", start + 25 + late, 5, correlation=first),
            span("kernel", "gemm", start + 40 + late, 10, True, correlation=first),
            span("cuda_runtime", "cudaLaunchKernel", start + 50 + late, 5, correlation=second),
            span("kernel", "ncclKernel_AllReduce", start + 60 + late, 500 - late, True, correlation=second),
        ]
    path = Path("ranks", f"{rank}.json")
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"schemaVersion": 1, "distributedInfo": {"rank": rank}, "traceEvents": events}))
    return path


def fetch_from(link, ui):
    url = urllib.parse.unquote(link.partition("?url=")[2])
    with urllib.request.urlopen(urllib.request.Request(url, headers={"Origin": ui})) as reply:
        return reply.read()


def use_events():
    common = {"stream": 1, "args": {"a": 1}}
    copy = kp.CopyEvent(device="A", name="load", start_ns=0, end_ns=10, bytes=8, to="B", **common)
    gemm = kp.KernelEvent("A", "gemm", 10, 90, bytes=4096, flops=8192, key="k", **common)
    events = [
        kp.DeviceEvent("A", offset_ns=5, properties={"name": "Model"}, peak_bytes_per_s=1e11, peak_flops=1e12),
        kp.ClockSample(device="B", device_ns=0, host_ns=7),
        kp.RangeEvent("A", "layer", 0, 100, **common),
        kp.GraphEvent(entries=[copy, gemm], deps=[[], [0]], name="both"),
        dataclasses.replace(gemm, device="B", bytes=None),
    ]
    trace = kp.Trace.from_events(events=events)
    check_tables(trace, TRACE_TABLES)
    kernels = trace.table(name="kernels")
    assert list(kernels["start_ns"]) == [15, 17] and kernels["bytes"][1] is None and kernels["step"][0] is None
    assert [f"{size:d}" for size in kernels["bytes"] if size is not None] == ["4096"]
    assert list(kernels["bytes"] != None) == [True, False] and kernels["bytes"].tolist() == [4096, None]  # noqa: E711
    assert list(trace.table("devices")["model"]) == ["Model", ""]
    assert trace.save(path="events.pftrace") == Path("events.pftrace")
    (note,) = trace.notes
    assert (note.reason, note.count, note.severity, note.position) == ("unregistered_device", 1, "warning", None)
    assert note.message and note.advice


def use_recording():
    @kp.annotate("decorated")
    def work():
        torch.ones(4, 4).mm(torch.ones(4, 4))

    options = {"shapes": True, "stacks": True, "memory": True, "ops": True, "threads": False, "all_ranks": False}
    with kp.record(path="run.pftrace", sources=["torch"], steps=(1, 3), flush_every=1, enabled=True, **options) as run:
        for _ in range(3):
            with kp.annotate(name="forward", stream=None, size=4):
                work()
            kp.mark(name="mark", index=1)
            kp.counter(name="loss", value=0.5)
            kp.step()
    assert run.path == Path("run.pftrace") and list(run.trace.table("steps")["step"]) == [1, 2]

    recording = kp.record(None)
    for _ in range(2):  # one may be started again
        assert recording.start() is recording and recording.trace is None
        try:
            kp.record().start()
        except kp.RecordingError as error:
            assert isinstance(error, kp.TraceError) and isinstance(error, RuntimeError)
        now = time.perf_counter_ns()
        recording.add(event=kp.KernelEvent("A", "added", now, now + 1))
        recording.step()
        recording.stop()
        assert list(recording.trace.table("kernels")["name"]) == ["added"]
    with kp.record("never.pftrace", enabled=False) as disabled:
        disabled.step()
    assert disabled.trace is None

    with torch.profiler.profile(on_trace_ready=kp.trace_handler(folder="handled")):
        work()
    assert "aten::mm" in kp.load(path="handled").table("operators")["name"]


def use_analysis(files):
    with ThreadPoolExecutor(1) as pool:
        merged = kp.merge(paths=files, align="auto", offsets_ns={1: 0}, executor=pool, layout="devices")
    assert list(kp.merge("ranks", "none", [0, 5], None).table("ranks")["shift_ns"]) == [0, 5]
    cut = merged.select(
        steps="0:2",
        window_ns=(0, None),
        ranks=[0],
        devices="GPU 0",
        categories=["kernel"],
        min_duration_ns=20_000,
        drop_args=True,
        short_names=True,
        pack_streams=True,
    )
    assert list(cut.table("events")["name"]) == ["ncclKernel_AllReduce"] * 2
    summary = kp.summarize(trace=merged, filter=".", ops=True, comm=["x"], peak_bytes_per_s=1e12, peak_flops=1e15)
    check_report(summary, SUMMARY_TABLES)
    comparison = kp.compare(before=[files[0]], after=kp.load(files[0]), filter=".", metric="device", fail_above=5)
    check_report(comparison, COMPARISON_TABLES)
    assert (comparison.to_dict()["per"], comparison.to_dict()["runs"]) == ("step", [1, 1])
    try:
        kp.load("missing.json")
    except ValueError as error:
        assert isinstance(error, kp.TraceError)


def kprof(line, status=0, **variables):
    command = [sys.executable, "-m", "kprof_trace", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == status, (line, done.stderr)
    return done.stdout


def use_commands():
    Path("job.py").write_text("import sys\ndef work(): pass\nfor _ in range(3): work()\nsys.exit(len(sys.argv))")
    flags = "--shapes --stacks --memory --ops --threads --sources torch,cuda --summary"
    kprof(f"run --output job.pftrace --steps 1:3 --step-on work --flush-every 1 {flags} job.py a b", 3)
    kprof("run -o job.pftrace --no-shapes --delay 0 --duration 60 --children -m job", 1, TMPDIR=os.getcwd())
    kprof("run --all-ranks job.py", 1, KPROF_TIMEOUT="5")
    cuts = """--steps 0:2 --window 0ms:9ms --ranks 0 --devices 0 --categories kernel --min-duration 5us --drop-args
        --short-names --pack-streams"""
    kprof(f"convert ranks/0.json --output converted.json.gz {cuts}")
    with distributed.LocalCluster(
        n_workers=1, processes=False, protocol="tcp://", host="127.0.0.1", dashboard_address=None
    ) as cluster:
        flags = f"--align auto --offset 1=0us --layout ranks --scheduler {cluster.scheduler_address} --json"
        assert set(RANK.split()) <= json.loads(kprof(f"merge ranks -o all.pftrace {flags} {cuts}"))["ranks"][0].keys()
    flags = "--ops --comm x --peak-gb-per-s 1000 --peak-tflops 100 --steps 0:2 --ranks 0 --devices 0"
    found = json.loads(kprof(f"summary ranks --filter gemm --json --html summary.html {flags}", KPROF_COMM="gemm"))
    assert [row["kind"] for row in found["kernels"]] == ["communication"]
    flags = "--metric device --filter nccl --ranks 1,0 --devices 0,0 --steps 0:3 --json --html changes.html"
    assert not json.loads(kprof(f"compare ranks ranks --output both.pftrace --fail-above 5 {flags}", 1))["gate"][
        "passed"
    ]
    kprof("graph run.pftrace --output graph.dot --steps 1:2 --range forward --ranks 0")
    kprof("convert missing.json", 2)
    assert "convert" in kprof("--help")


def use_viewer():
    ui = "http://127.0.0.1:10000"
    command = [sys.executable, "-m", "kprof_trace", *f"open ranks --ui {ui} --no-browser --steps 0:1 --ranks 0".split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        served = fetch_from(server.stdout.readline().strip(), ui)
        server.send_signal(signal.SIGTERM)
    with contextlib.redirect_stdout(io.StringIO()):
        link = kp.load("ranks").open(ui=ui, browser=False)
    assert len(fetch_from(link, ui)) > len(served) > 0


if __name__ == "__main__":
    use_events()
    use_recording()
    use_analysis([write_rank(0), write_rank(1)])
    use_commands()
    use_viewer()
    print("all used")
