"""torch's GPU paths, as far as they go with no GPU: the real torch and profiler, with only the device stood in for."""

import kprof_trace as kp
from tests.support import ROOT, converted, kprof, python, reasons, script, span

STAND_IN = """
import enum, os, torch, kprof_trace as kp
from torch.autograd import profiler
calls, state = [], {"started": False, "capturing": False}
activities = torch.autograd._supported_activities
torch.autograd._supported_activities = lambda: {*activities(), *enum.Enum("Activity", "CUDA PrivateUse1")}
def is_available(): return calls.append("is_available") or True
def start():
    for function, _ in list(torch.cuda._queued_calls):
        if "kprof" in function.__module__: function()
    state["started"] = True
torch.cuda.is_available, torch.cuda.is_initialized = is_available, lambda: state["started"]
torch.cuda.is_current_stream_capturing = lambda: state["capturing"]
torch.cuda.device_count, torch._C._cuda_hasPrimaryContext = lambda: 1, lambda index: True
torch.cuda.synchronize = lambda index=0: calls.append("spoilt" if state["capturing"] else "sync")
made, make, configure = [], profiler.profile.__init__, torch._C._profiler._ExperimentalConfig
def remember(self, **options):
    made.append(options["use_device"])
    make(self, **options | {"use_device": None})
settings = {}
profiler.profile.__init__ = remember
torch._C._profiler._ExperimentalConfig = lambda **given: settings.update(given) or configure(**given)
x = torch.ones(2)
"""


def test_the_gpu_is_left_alone_until_the_job_starts_it(tmp_path):
    source = """
with kp.record("run.pftrace", engine="kineto"), kp.annotate("whole"):
    x.sin()
    assert (calls, made) == ([], [None]) and "enable_cuda_sync_events" not in settings
    start()
    x.cos()
assert made == [None, "cuda"] and settings["enable_cuda_sync_events"] and calls == ["sync"]
"""
    python(tmp_path, STAND_IN + source, env={"NSYS_PROFILING_SESSION_ID": "1"})
    trace = kp.load(tmp_path / "run.pftrace")
    assert sorted(trace.table("operators")["name"]) == ["aten::cos", "aten::sin"]
    assert [(note.reason, "such as nsys" in note.message) for note in trace.notes] == [("no_device_records", True)]


def test_the_native_engine_asks_kineto_for_the_device_alone(tmp_path):
    source = """
from kprof_trace.capture.torch.kineto_session import KinetoSession
from tests.support import document, kernel, launch
def export(session, path):
    call = launch(launched_at - base, 1, dur=1, tid=os.getpid()) | {"pid": os.getpid()}
    events = [call, kernel("k", launched_at - base + 5, 9, 1)]
    path.write_text(document(events, baseTimeNanoseconds=base * 1000))
KinetoSession.export, base, asked = export, time.time_ns() // 1000, []
profiler.profile.__init__ = lambda self, **given: asked.append(given) or remember(self, **given | {"use_cpu": True})
@torch.library.custom_op("job::launch", mutates_args=())
def launching(x: torch.Tensor) -> None:
    global launched_at
    launched_at = time.time_ns() // 1000
    time.sleep(0.001)
with kp.record("run.pftrace", engine="native"):
    x.sin()
    assert not made
    start()
    launching(x)
assert made == ["cuda"] and not asked[0]["use_cpu"]
"""
    python(tmp_path, "import time" + STAND_IN + source, env={"PYTHONPATH": str(ROOT)})
    kernels = kp.load(tmp_path / "run.pftrace").table("kernels")
    assert (list(kernels["name"]), list(kernels["operator"])) == (["k"], ["job::launch"])


def test_the_flight_recorder_leaves_cupti_off_and_takes_no_operator_for_a_kernel(tmp_path):
    source = """
with kp.record("run.pftrace", keep_last=2):
    start()
    x.sin()
assert not made and not calls
"""
    python(tmp_path, STAND_IN + source)
    trace = kp.load(tmp_path / "run.pftrace")
    assert (list(trace.table("operators")["name"]), len(trace.table("kernels")["name"])) == (["aten::sin"], 0)
    assert reasons(trace) == {"device_work_not_kept": 1}


def test_no_flush_window_end_or_stop_waits_during_a_graph_capture(tmp_path):
    source = """
start()
for options in ({"flush_every": 2}, {"steps": "0:2"}):
    with kp.record("run.pftrace", **options) as recording:
        for number in range(4):
            state["capturing"] = number == 1
            x.sin(), kp.step()
            assert calls.count("sync") == [0, 0, 1][number] if number < 3 else True
    print(len(recording.trace.table("steps")["step"]), "spoilt" in calls)
    calls.clear()
with kp.record(): state["capturing"] = True
print(calls)
"""
    assert python(tmp_path, STAND_IN + source).stdout == "4 False\n3 False\n[]\n"


def test_a_captured_optimizer_step_is_noted(tmp_path):
    source = "optimizer = torch.optim.SGD([x.requires_grad_()])\nstart()\n"
    source += "optimizer._accelerator_graph_capture_health_check = optimizer._cuda_graph_capture_health_check = int\n"
    source += "state['capturing'] = True\noptimizer.step()\nstate['capturing'] = False"
    assert "replays end no steps" in kprof("run", script(tmp_path, STAND_IN + source), cwd=tmp_path).stderr
    assert reasons(kp.load(tmp_path / "job.pftrace"))["step_in_graph"] == 1


def test_rocm_gets_its_own_limit_its_warnings_show_and_a_plug_in_is_profiled(tmp_path):
    source = """
import types
torch.version.hip, prepare = "7.0", profiler.profile._prepare_trace
profiler.profile._prepare_trace = lambda self: print(os.environ["KINETO_LOG_LEVEL"]) or prepare(self)
torch.utils.rename_privateuse1_backend("npu")
torch.npu = types.SimpleNamespace(is_available=lambda: True, synchronize=lambda: calls.append("npu"))
with kp.record(): x.sin()
print(made, calls, "ROCTRACER_MAX_EVENTS=" in settings["custom_profiler_config"])
"""
    assert python(tmp_path, STAND_IN + source).stdout == "2\n['npu'] ['npu'] True\n"


def test_warnings_that_kineto_saved_become_a_note(tmp_path):
    assert converted(tmp_path, [span("a", 1, 1)], WARNING=["Exceeded max GPU buffer count"])[1] == {
        "profiler_warning": 1
    }
