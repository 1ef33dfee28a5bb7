"""Recording works however CUDA starts, and leaves the job's forks and its own profiler alone."""

import pytest

import kprof_trace as kp
from tests.gpu.jobs import MATRIX, PRELUDE, job, operators, recorded, serious_notes
from tests.support import reasons, rows

pytestmark = pytest.mark.gpu
ENGINES = pytest.mark.parametrize("engine", ["auto", "kineto", "native"])
OWN_PROFILE = """
def own_kernels():
    with torch.profiler.profile() as own:
        x.tan(), torch.cuda.synchronize()
    own.export_chrome_trace("own.json")
    assert list(kp.load("own.json").table("kernels")["operator"]) == ["aten::tan"]
    return sum(event.device_type.name == "CUDA" for event in own.events())
"""


def without_compiler(folder):
    return {"CXX": "no-such-compiler", "XDG_CACHE_HOME": str(folder)}


@ENGINES
def test_cuda_starts_inside_the_recording(tmp_path, engine):
    source = f"""
        with kp.record("run.pftrace", engine="{engine}"), torch.profiler.record_function("whole"):
            x = torch.ones(9).cos().cuda().sin()
        with kp.record("second.pftrace", engine="{engine}"): x.exp()
        assert own_kernels() == 1
    """
    trace = recorded(tmp_path, PRELUDE + OWN_PROFILE, source)
    assert operators(trace) == ["aten::sin"] and "aten::cos" in trace.table("operators")["name"] and not trace.notes
    assert operators(kp.load(tmp_path / "second.pftrace")) == ["aten::exp"]


@pytest.mark.parametrize("options", ["", "flush_every=1", "engine='kineto', threads=True"])
def test_cuda_starts_on_another_thread_and_later_threads_reuse_its_pthread_id(tmp_path, options):
    source = f"""
        with kp.record("run.pftrace", {options}):
            for name in ("sin", "cos", "tan"):
                thread = threading.Thread(target=lambda: getattr(torch.empty(9, device="cuda"), name)())
                thread.start(), thread.join(), kp.step()
    """
    said = job(tmp_path, PRELUDE, source).stderr
    trace = kp.load(tmp_path / "run.pftrace")
    assert operators(trace) == ["aten::sin", "aten::cos", "aten::tan"] and not trace.notes and said.count("\n") == 1
    assert (
        len(
            {
                row["track"]
                for row in rows(trace.table("events"))
                if row["kind"] == "runtime" and "Launch" in row["name"]
            }
        )
        == 3
    )


@ENGINES
def test_cuda_never_starts(tmp_path, engine):
    source = f"""
        with kp.record("run.pftrace", engine="{engine}"): torch.ones(9).sin()
        assert not torch.cuda.is_initialized() and not torch._C._cuda_hasPrimaryContext(0)
    """
    trace = recorded(tmp_path, PRELUDE, source)
    assert ("aten::sin", "CPU") in {(row["name"], row["device"]) for row in rows(trace.table("kernels"))}
    assert not trace.notes


@pytest.mark.parametrize("has_compiler", [True, False])
def test_a_child_that_is_forked_before_cuda_starts_can_use_it(tmp_path, has_compiler):
    source = """
        with kp.record("run.pftrace"):
            torch.ones(2).cos()
            if not (pid := os.fork()): sys.exit(torch.ones(1, device="cuda").numel() != 1)
            assert os.waitpid(pid, 0)[1] == 0
            torch.empty(2, device="cuda").sin()
            kp.step()  # Without a step, a child that is slow to start CUDA looks like the job's real work.
    """
    trace = recorded(tmp_path, PRELUDE, source, env={} if has_compiler else without_compiler(tmp_path))
    assert operators(trace) == ["aten::sin"]
    assert serious_notes(trace) == ([] if has_compiler else ["no_native_recorder"])


@ENGINES
def test_a_forked_child_exits_during_and_after_the_recording(tmp_path, engine):
    source = f"""
        import signal
        def fork():
            if not (pid := os.fork()): signal.alarm(20), sys.exit(3)
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
        with kp.record("run.pftrace", engine="{engine}"):
            x.sin(), fork()
            assert len(list(torch.utils.data.DataLoader(range(4), num_workers=2, pin_memory=True))) == 4
        fork()
    """
    assert job(tmp_path, MATRIX, source).stdout == "3\n3\n"
    assert operators(kp.load(tmp_path / "run.pftrace")) == ["aten::sin"]


@pytest.mark.parametrize(
    ("engine", "kept"),
    [("auto", ["aten::sin", "aten::cos"]), ("native", ["aten::sin", "aten::cos"]), ("kineto", ["aten::sin"])],
)
def test_the_jobs_own_profiler_runs_inside_the_recording(tmp_path, engine, kept):
    source = f"""
        with kp.record("run.pftrace", engine="{engine}"):
            x.sin()
            assert own_kernels() == 1
            x.cos()
    """
    trace = recorded(tmp_path, MATRIX + OWN_PROFILE, source)
    assert operators(trace) == kept and serious_notes(trace) == ["profiler_taken_over"]


@pytest.mark.parametrize("engine", ["auto", "native"])
def test_the_jobs_scheduled_profiler_is_already_running(tmp_path, engine):
    source = f"""
        counts, schedule = [], torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=2)
        count = lambda own: counts.append(sum("tan_kernel" in event.name for event in own.events()))
        with torch.profiler.profile(schedule=schedule, on_trace_ready=count) as own:
            own.step()
            with kp.record("run.pftrace", engine="{engine}"):
                for _ in range(7): x.tan(), torch.cuda.synchronize(), own.step()
                x.cos()
        assert counts == [2, 2], counts
    """
    assert operators(recorded(tmp_path, MATRIX, source))[-1] == "aten::cos"


def test_the_jobs_profile_of_the_cpu_does_not_cost_us_the_gpu(tmp_path):
    source = """
        with kp.record("run.pftrace"):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as own: torch.ones(2).cos()
            torch.empty(2, device="cuda").sin()
        assert "aten::cos" in [event.name for event in own.events()]
    """
    trace = recorded(tmp_path, PRELUDE, source)
    assert operators(trace) == ["aten::sin"] and not trace.notes


def test_the_jobs_nvtx_ranges_need_not_give_way(tmp_path):
    source = "with kp.record('run.pftrace'), torch.autograd.profiler.emit_nvtx(): x.sin()"
    assert operators(recorded(tmp_path, MATRIX, source)) == ["aten::sin"]


def test_the_jobs_profile_is_converted_by_the_handler(tmp_path):
    source = "with torch.profiler.profile(on_trace_ready=kp.trace_handler('out')): x.sin()"
    job(tmp_path, MATRIX, source)
    assert operators(kp.load(tmp_path / "out")) == ["aten::sin"]


@pytest.mark.standin
@ENGINES
def test_when_cupti_is_taken_the_notes_say_so(tmp_path, engine):
    source = f"""
        import ctypes
        callback = ctypes.CFUNCTYPE(None)(lambda: None)
        assert ctypes.CDLL(None).cuptiSubscribe(ctypes.byref(ctypes.c_void_p()), callback, None) == 0
        with kp.record("run.pftrace", engine="{engine}"): x.sin()
    """
    assert job(tmp_path, MATRIX, source).stderr.count("\n") == 1
    trace = kp.load(tmp_path / "run.pftrace")
    warnings = [note.message for note in trace.notes if note.reason == "profiler_warning"]
    # The Kineto of torch 2.16 does not subscribe, and so records all the same.
    assert "MULTIPLE_SUBSCRIBERS" in warnings[0] if warnings else operators(trace) == ["aten::sin"]


def test_no_operator_is_taken_for_a_kernel_when_the_gpu_gives_no_records(tmp_path):
    source = """
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]): pass
        x = torch.ones(9, device="cuda")
        with kp.record("run.pftrace", shapes=False): x.sin()
    """
    trace = recorded(tmp_path, PRELUDE, source)
    # Whether such a profile spoils the later ones depends on the version of torch.
    found = list(trace.table("kernels")["device"]), reasons(trace)
    assert found in [(["GPU 0"], {}), ([], {"no_device_records": 1})]


def test_a_log_that_the_user_asks_for_is_shown(tmp_path):
    source = "with kp.record('run.pftrace'): x.sin()"
    assert "Completed Stage" in job(tmp_path, MATRIX, source, env={"KINETO_LOG_LEVEL": "2"}).stderr


def test_with_no_compiler_a_thread_that_starts_cuda_still_has_its_kernels(tmp_path):
    source = """
        with kp.record("run.pftrace"):
            thread = threading.Thread(target=lambda: torch.empty(9, device="cuda").sin())
            thread.start(), thread.join()
    """
    trace = recorded(tmp_path, PRELUDE, source, env=without_compiler(tmp_path))
    assert len(operators(trace)) == 1 and serious_notes(trace) == ["wrong_thread", "no_native_recorder"]


def test_threads_that_follow_one_which_the_job_profiled_keep_their_launches(tmp_path):
    source = """
        def profiled():
            with torch.profiler.profile(): x.exp()
        def on_a_thread(work):
            thread = threading.Thread(target=work)
            thread.start(), thread.join(), time.sleep(0.05)
        with kp.record("run.pftrace"):
            for work in (profiled, x.cos, profiled, x.sin): on_a_thread(work)
        with kp.record("second.pftrace"): on_a_thread(x.tan)
    """
    assert operators(recorded(tmp_path, MATRIX, source)) == ["aten::cos", "aten::sin"]
    assert operators(kp.load(tmp_path / "second.pftrace")) == ["aten::tan"]
