"""Recording real torch."""

import importlib.util
import os
import re
import shutil
import sys

import pytest
import torch

import kprof_trace as kp
from tests.perfetto_tools.exactness import faults
from tests.support import ROOT, Seen, python, reasons, rows


def operators(recording):
    return list(recording.trace.table("operators")["name"])


def test_operators_nest_in_ranges_with_shapes_and_backward_arrows(tmp_path):
    weight = torch.ones(8, 4, requires_grad=True)
    with kp.record(tmp_path / "run.pftrace", stacks=True, memory=True) as recording:
        with kp.annotate("forward"):
            loss = torch.mm(torch.ones(2, 8), weight).sum()
        loss.backward()
    seen = Seen(recording.path)
    forward = seen.named("aten::mm")[0]
    assert (forward.parent, forward.args["Input Dims"]) == ("forward", "[[2,8],[8,4]]")
    assert ("aten::mm", "MmBackward0") in seen.arrow_names
    assert {s.row[-1] for s in seen.slices if s.category == "python_function"} >= {forward.row[-1] + " · Python"}
    assert max(value for _, value in seen.counters["CPU memory allocated",]) >= 8 * 4 * 4
    assert recording.trace.notes == []


def test_tight_ranges_hold_their_operator_and_no_other(tmp_path):
    x = torch.ones(1)
    with kp.record(tmp_path / "run.pftrace", shapes=False):
        for _ in range(3000):
            x.neg()
            with kp.annotate("tight"):
                x.sin()
    seen = Seen(tmp_path / "run.pftrace")
    assert [s.parent for s in seen.named("aten::sin")] == ["tight"] * 3000
    assert [s.parent for s in seen.named("aten::neg")] == [None] * 3000
    assert "Input Dims" not in seen.named("aten::sin")[0].args


def test_torchs_own_profile_of_the_demo_converts_exactly(tmp_path):
    spec = importlib.util.spec_from_file_location("demo", ROOT / "examples" / "demo.py")
    spec.loader.exec_module(demo := importlib.util.module_from_spec(spec))
    model = demo.build_model()
    with torch.profiler.profile(record_shapes=True, profile_memory=True, with_stack=True) as profiler:
        demo.train_step(model, torch.optim.AdamW(model.parameters()))
    profiler.export_chrome_trace(str(tmp_path / "torch.json"))
    assert faults(tmp_path / "torch.json", kp.load(tmp_path / "torch.json").save(tmp_path / "run.pftrace")) == []


def test_one_line_is_printed_and_torch_may_be_imported_late(tmp_path):
    source = """
        import kprof_trace as kp
        with kp.record("run.pftrace"):
            import torch
            with torch.profiler.record_function('say "hi", twice'):
                torch.ones(2).sin()
    """
    done = python(tmp_path, source, env={"TMPDIR": str(tmp_path)})
    assert re.fullmatch(r"kprof_trace: wrote run\.pftrace: [\d,]+ events, [\d.]+ kB, [01] notes?\n", done.stderr)
    # torch 2.14 turns the double quotes into single ones itself.
    assert Seen(tmp_path / "run.pftrace").one("aten::sin").parent.replace("'", '"') == 'say "hi", twice'
    assert not list(tmp_path.glob("kprof*"))


def test_kinetos_buffer_limit_is_raised(tmp_path):
    done = python(
        tmp_path,
        "import torch, kprof_trace as kp\nwith kp.record(engine='kineto'): pass",
        env={"KINETO_LOG_LEVEL": "0"},
    )
    assert "Max GPU buffer size: 2047MB" in done.stdout + done.stderr


def test_an_exception_saves_the_trace_and_passes_unchanged(tmp_path):
    error = KeyError("the job's own")
    with pytest.raises(KeyError) as raised, kp.record(tmp_path / "run.pftrace"), kp.annotate("failing"):
        torch.ones(1).sin()
        raise error
    assert raised.value is error and error.__context__ is None
    assert Seen(tmp_path / "run.pftrace").one("aten::sin").parent == "failing"


@pytest.mark.parametrize("name", ["missing/run.pftrace", ".", "run.csv"])
def test_a_bad_path_fails_on_entry(tmp_path, name):
    with pytest.raises(kp.TraceError, match=tmp_path.name), kp.record(tmp_path / name):
        pytest.fail("the job ran")
    with kp.record() as recording:
        torch.ones(1)
    assert "aten::ones" in operators(recording)


def test_a_failed_save_keeps_the_capture_and_says_where(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "out").mkdir()
    with kp.record(tmp_path / "out" / "run.pftrace", engine="kineto") as recording:
        torch.ones(1).sin()
        shutil.rmtree(tmp_path / "out")
    message = capsys.readouterr().err
    for kept in re.search(r"raw capture is kept at (\S+); the trace is at (\S+)", message).groups():
        assert "aten::sin" in kp.load(kept).table("operators")["name"]
    assert "aten::sin" in operators(recording)


def test_a_failed_conversion_keeps_the_raw_capture(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with kp.record(tmp_path / "run.pftrace", engine="kineto") as recording, kp.annotate("kept"):
        torch.ones(1).sin()
        torch.autograd._add_metadata_json("deep", "[" * 300 + "]" * 300)  # past the reader's limit
    raw = re.search(r"raw capture is kept at (\S+)", capsys.readouterr().err)[1]
    with open(raw) as file:
        assert "aten::sin" in file.read()
    assert reasons(recording.trace) == {"source_failed": 1}
    assert Seen(recording.path).one("kept")


def test_a_relative_path_survives_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with kp.record("run.pftrace"):
        os.chdir("/")
    assert (tmp_path / "run.pftrace").exists()


def test_nesting_is_refused_and_the_outer_one_is_unharmed(tmp_path):
    with kp.record() as outer:
        with pytest.raises(kp.RecordingError, match="cannot be nested"):
            kp.record().start()
        torch.ones(1).sin()
    assert "aten::sin" in operators(outer)
    with torch.profiler.profile() as profiler:
        with pytest.raises(kp.RecordingError, match="torch profiler is already running"):
            kp.record(engine="kineto").start()
        torch.ones(1).cos()
    assert "aten::cos" in [event.name for event in profiler.events()]


def test_a_profiler_that_the_job_starts_takes_over_safely(tmp_path):
    source = """
        import torch, kprof_trace as kp
        with kp.record("run.pftrace", engine="kineto"):
            torch.ones(1).sin()
            with torch.profiler.profile() as profiler:
                torch.ones(1).cos()
            profiler.export_chrome_trace("theirs.json")
    """
    python(tmp_path, source)
    ours, theirs = (kp.load(tmp_path / name) for name in ("run.pftrace", "theirs.json"))
    assert "aten::sin" in ours.table("operators")["name"] and "aten::cos" in theirs.table("operators")["name"]
    assert reasons(ours) == {"profiler_taken_over": 1}


def test_trace_handler_writes_a_file_for_each_cycle(tmp_path):
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=2)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=kp.trace_handler(tmp_path / "traces")) as profiler:
        for _ in range(8):
            torch.ones(1).sin()
            profiler.step()
    files = sorted((tmp_path / "traces").iterdir())
    assert [[row["step"] for row in rows(kp.load(path).table("steps"))] for path in files] == [[2, 3], [6, 7]]
    assert len(Seen(files[0]).named("aten::sin")) == 2


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="torch.compile does not support this Python")
def test_annotations_cause_no_graph_break_and_no_recompile():
    graphs = []

    @kp.annotate("decorated")
    def helper(x):
        return x.cos()

    @torch.compile(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    def compiled(x):
        with kp.annotate("inside", size=len(x)):
            kp.mark("mark")
            kp.counter("sum", x.sum())
            kp.step()
            return helper(x.sin())

    x = torch.ones(3)
    compiled(x)
    with kp.record() as recording, kp.annotate("outside"):
        assert torch.equal(compiled(x), x.sin().cos())
    assert len(graphs) == 1 and "outside" in recording.trace.table("ranges")["name"]


def test_a_range_around_a_graph_break_leaves_both_sides_compiled():
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    def compiled(x):
        with kp.annotate("both"):
            x = x.sin()
            torch._dynamo.graph_break()
            return x.cos()

    compiled(torch.ones(3))
    assert len(graphs) == 2


def test_kineto_starts_while_its_thread_still_reads_its_config(tmp_path):
    """A long config keeps that thread busy, and if it then missed the request to stop, it would sleep for an hour."""
    (tmp_path / "kineto.conf").write_text("ON_DEMAND_CONFIG_UPDATE_INTERVAL_SECS=3600\n" + "#\n" * 500_000)
    source = """
        import os, signal, threading, torch, kprof_trace as kp
        def record(path):
            with kp.record(path, engine="kineto"): torch.ones(2).sin()
        for run in range(12):  # It is a race, and the thread starts once in a process.
            if not (pid := os.fork()):
                signal.alarm(60)
                (thread := threading.Thread(target=record, args=[f"{run}.pftrace"])).start()
                while thread.is_alive(): torch.ones(8).cos()
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0
    """
    python(tmp_path, source, env={"KINETO_CONFIG": str(tmp_path / "kineto.conf")})
    assert all("aten::sin" in kp.load(tmp_path / f"{run}.pftrace").table("operators")["name"] for run in range(12))
