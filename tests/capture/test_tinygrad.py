"""tinygrad, live and from its pickles."""

import json
import os
import pickle
import random
from collections import Counter
from decimal import Decimal

import pytest

import kprof_trace as kp
from tests.support import Seen, need, public, python, reasons, rows, write

TIMED = {"HCQ2": "1", "DEV": "CPU"}
JIT = """
from tinygrad import Device, Tensor, TinyJit, helpers
from tinygrad.device import Buffer, Compiled, ProfileDeviceEvent, ProfileGraphEvent

@TinyJit
def pipeline(x):
    return (x @ x).contiguous().to("CPU:1").sum(axis=1).realize()

def work(synchronize=True):
    x = Tensor([[1.0] * 32] * 32).realize()
    for _ in range(5):
        pipeline(x)
        for name in ("CPU", "CPU:1") if synchronize else ():
            Device[name].synchronize()
"""


@pytest.fixture(scope="module")
def profiled(tmp_path_factory):
    """One run with PROFILE=1, so that tinygrad keeps its own lists and leaves a pickle."""
    need("clang")
    folder = tmp_path_factory.mktemp("tinygrad")
    source = f"""import json, pickle, kprof_trace as kp\n{JIT}
with kp.record("live.pftrace"):
    work()
    helpers.profile_marker("halfway")
    Compiled.profile_events.append(ProfileDeviceEvent("CPU:1", 3299))  # as its noisy calibration would
    try:
        with helpers.cpu_profile("fails", "USER"):
            1 / 0
    except ZeroDivisionError:
        pass
entries = [e.name for graph in Compiled.profile_events if isinstance(graph, ProfileGraphEvent) for e in graph.ents]
copies = entries.count("copy") + sum(getattr(e, "device", "").endswith("COPY") for e in helpers.cpu_events)
print(json.dumps([len(entries), len(entries) - entries.count("copy"), copies, helpers.GlobalCounters.global_ops]))
with open("profile.pkl", "wb") as file:  # as tinygrad does at exit, where its compile workers may overwrite it
    pickle.dump(helpers.cpu_events + Compiled.profile_events + Buffer.profile_events, file)
"""
    done = python(folder, source, env=TIMED | {"PROFILE": "1", "TMPDIR": str(folder)})
    return folder, json.loads(done.stdout.splitlines()[0])


@pytest.mark.parametrize("route", ["live.pftrace", "profile.pkl"])
def test_a_two_device_jit_has_tinygrads_own_counts(tmp_path, profiled, route):
    folder, (entries, kernels, copies, _) = profiled
    trace = kp.load(folder / route)
    seen = Seen(trace.save(tmp_path / "out.pftrace"))
    categories = Counter(s.category for s in seen.slices)
    assert (categories["kernel"], categories["gpu_memcpy"]) == (kernels, copies) and kernels == 10
    assert sum("graph replay" in s.args for s in seen.slices) - categories["graph_replay"] == entries
    assert sorted((s.row[1], s.args["offset_ns"]) for s in seen.named("device registration")) == [
        ("CPU", 0),
        ("CPU:1", 0),
    ]
    assert seen.one("fails").dur > 0 and seen.one("halfway").dur == 0
    assert not any("\x1b" in s.name for s in seen.slices)
    assert max(value for _, value in seen.counters["CPU:1", "memory allocated"]) >= 32 * 32 * 4
    assert all(note.severity == "info" for note in trace.notes)


def test_live_kernels_carry_their_key_estimates_and_launch(profiled):
    trace = kp.load(profiled[0] / "live.pftrace")
    matmul = rows(trace.table("kernels"))[0]
    assert (matmul["bytes"], len(matmul["args"]["key"])) == (2 * 32 * 32 * 4, 64)
    assert sum(trace.table("kernels")["flops"]) == profiled[1][3] > 5 * 32**3
    assert "kprof_estimated" in matmul["args"]
    assert {row["bytes"] for row in rows(trace.table("copies")) if row["name"] == "copy"} == {32 * 32 * 4}
    assert ("exec", matmul["name"]) in Seen(profiled[0] / "live.pftrace").arrow_names


def test_torch_and_tinygrad_share_a_timeline_and_everything_is_put_back(tmp_path):
    need("clang")
    source = """
        import torch, kprof_trace as kp
        with kp.record("run.pftrace"):
            from tinygrad import Device, Tensor, helpers
            torch.ones(1).sin()
            with kp.annotate("tiny"):
                Tensor.ones(64).contiguous().realize()
                Device["CPU"].synchronize()
            torch.ones(1).cos()
        from tinygrad.engine import realize
        assert not helpers.PROFILE and not helpers.cpu_events and not hasattr(realize.track_stats, "__wrapped__")
    """
    python(tmp_path, source, env=TIMED)
    seen = Seen(tmp_path / "run.pftrace")
    (ran,) = (s for s in seen.slices if s.category == "kernel")
    assert seen.one("aten::sin").ts < ran.ts < ran.ts + ran.dur < seen.one("aten::cos").ts
    assert [s[1:3] for s in seen.named("tiny") if s.row[-1] == "ranges"] == [ran[1:3]]


@pytest.mark.parametrize(
    ("environment", "why"),
    [({"DEV": "CPU", "HCQ2": "0"}, "only with HCQ2=1"), (TIMED, "before the device was synchronised")],
)
def test_missing_timings_are_noted_with_the_reason(tmp_path, environment, why):
    need("clang")
    python(tmp_path, f"import kprof_trace as kp\n{JIT}\nwith kp.record('run.pftrace'): work(False)", env=environment)
    trace = kp.load(tmp_path / "run.pftrace")
    (note,) = trace.notes
    assert (note.reason, note.count + len(trace.table("kernels")["name"])) == ("tinygrad_untimed", 10)
    assert why in note.detail


def test_a_failing_source_is_noted_and_the_others_save(tmp_path):
    source = """
        import tinygrad.engine.realize, kprof_trace as kp
        del tinygrad.engine.realize.track_stats  # as in a version that we do not know
        with kp.record("run.pftrace"), kp.annotate("kept"): pass
    """
    python(tmp_path, source)
    assert reasons(kp.load(tmp_path / "run.pftrace")) == {"source_failed": 1}
    assert Seen(tmp_path / "run.pftrace").one("kept")


def test_the_public_pickles(tmp_path):
    cpus = Seen(kp.load(public("tinygrad/two_cpus.pkl")).save(tmp_path / "cpus.pftrace"))
    assert sum("graph replay" in s.args and s.category != "graph_replay" for s in cpus.slices) == 12
    amd = Seen(kp.load(public("tinygrad/two_emulated_amd.pkl")).save(tmp_path / "amd.pftrace"))
    assert sorted((source.row[1:], target.row[1:]) for source, target in amd.arrows) == [
        *[(("AMD", "SDMA:0"), ("AMD:1", "kernels"))] * 2,
        *[(("AMD", "kernels"), ("AMD", "SDMA:0"))] * 2,
    ]
    assert amd.named("TINY -> AMD")[0].ts == 1560911598460 + 30039  # the engine's own offset


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_runs_no_code_and_needs_no_tinygrad(tmp_path, profiled):
    with pytest.raises(kp.TraceError, match=r"other\.pkl: is a pickle with no tinygrad profile events"):
        kp.load(write(tmp_path / "other.pkl", pickle.dumps([RunsCode(tmp_path / "ran")])))
    assert not (tmp_path / "ran").exists()
    source = """
        import sys, kprof_trace as kp
        sys.modules["tinygrad"] = None
        print(len(kp.load(sys.argv[1]).table("kernels")["name"]))
    """
    assert python(tmp_path, source, (profiled[0] / "profile.pkl")).stdout == "10\n"


def test_a_damaged_pickle_gives_a_trace_or_a_message(tmp_path, profiled):
    clean, generator = (profiled[0] / "profile.pkl").read_bytes(), random.Random(0)
    cut = kp.load(write(tmp_path / "cut.pkl", clean[: len(clean) // 2]))
    assert "cut_short" in reasons(cut) and len(cut.table("events")["name"]) > 10
    for _ in range(40):
        damaged = bytearray(clean)
        damaged[generator.randrange(2, len(clean))] = generator.randrange(256)
        try:
            assert kp.load(write(tmp_path / "bad.pkl", bytes(damaged))).save(tmp_path / "bad.pftrace").stat().st_size
        except kp.TraceError as error:
            assert "bad.pkl" in str(error)


def test_a_newer_release_has_no_deps_and_gives_sizes_in_bytes(tmp_path):
    from tinygrad import device, helpers

    entries = [device.ProfileGraphEntry("NV", name, 2 * n, 2 * n + 1) for n, name in enumerate(("r_4", "E_4"))]
    graph = device.ProfileGraphEvent(entries, [], list(map(Decimal, (10, 20, 21, 30))))
    del vars(graph)["deps"]
    allocation = helpers.ProfilePointEvent("NV", "alloc", 1, {"nbytes": 64}, Decimal(5))
    (tmp_path / "new.pkl").write_bytes(pickle.dumps([device.ProfileDeviceEvent("NV"), allocation, graph]))
    trace = kp.load(tmp_path / "new.pkl")
    assert (list(trace.table("kernels")["name"]), list(trace.table("counters")["value"])) == (["r_4", "E_4"], [64])
