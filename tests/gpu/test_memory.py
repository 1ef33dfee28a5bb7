"""Memory on a GPU, against the figures of torch's own allocator."""

import contextlib
import gc

import pytest
import torch

import kprof_trace as kp
from tests import memory_jobs
from tests.memory_jobs import Job
from tests.support import python

pytestmark = pytest.mark.gpu


@contextlib.contextmanager
def room_for(size):
    """Yield the limit, which has what other tests have left on top."""
    gc.collect(), torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + size
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        yield limit
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@contextlib.contextmanager
def history(path, **options):
    gc.collect(), torch.cuda.reset_peak_memory_stats()
    torch.cuda.memory._record_memory_history(**options)
    try:
        yield
    finally:
        torch.cuda.memory._dump_snapshot(str(path))
        torch.cuda.memory._record_memory_history(None)


@pytest.mark.parametrize("in_window", [True, False])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("kind", ["transformer", "convnet"])
def test_the_peak_is_torchs_and_the_roles_are_the_tensors_own_sizes(tmp_path, kind, optimizer, in_window):
    memory_jobs.check_roles(Job(kind, optimizer, "cuda"), tmp_path / "a.pftrace", in_window)


@pytest.mark.parametrize("kind", ["transformer", "convnet"])
def test_predicted_peaks_are_those_measured(tmp_path, kind):
    memory_jobs.check_predictions(Job(kind, device="cuda", batch=32), tmp_path / "a.pftrace")


def test_a_job_that_starts_its_gpu_in_a_flight_recording(tmp_path):
    source = """
        import torch, kprof_trace as kp
        with kp.record("a.pftrace", memory=True, keep_last=2):
            model = torch.nn.Linear(700, 700).cuda()
            for _ in range(5):
                model(torch.ones(999, 700, device="cuda")).sum().backward(), kp.step()
        print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), torch.cuda.mem_get_info()[1])
    """
    theirs = list(map(int, python(tmp_path, source).stdout.split()))
    row = Job(device="cuda").memory(tmp_path / "a.pftrace")
    assert [row[key] for key in ("peak_bytes", "reserved_bytes", "capacity_bytes")] == theirs
    assert row["roles"]["parameters"] == row["roles"]["gradients"] == 4 * 700 * 701


def test_an_imported_window_infers_what_was_there_before(tmp_path):
    job = Job(device="cuda")
    parameters, state, peak = job.profiled(path := tmp_path / "a.json")
    highest, row = job.highest(path), job.memory(path)
    assert (row["peak_bytes"], row["roles_inferred"]) == (peak, True)
    found = [highest[role] for role in ("parameters", "gradients", "optimizer")]
    assert found == pytest.approx([parameters, parameters, state], rel=0.02)


@pytest.mark.parametrize("stacks", ["python", "all"])
def test_torchs_own_snapshot(tmp_path, stacks):
    job = Job(device="cuda", steps=5)
    with history(path := tmp_path / "a.pickle", stacks=stacks):
        steps = job.training()
        *_, (parameters, state) = (next(steps) for _ in range(5))
    row = job.memory(path)
    assert row["peak_bytes"] == pytest.approx(torch.cuda.max_memory_allocated(), rel=0.02)
    assert (row["roles"]["parameters"], row["roles"]["optimizer"]) == (parameters, state)
    assert "memory_jobs.py(" in kp.summarize(path).to_dict()["activations"][0]["name"]


def test_the_largest_batch_fits_and_twice_as_much_does_not(tmp_path):
    job = Job(device="cuda")
    with room_for(600 << 20):
        largest = job.predictions(tmp_path / "a.pftrace")["largest-batch"]["batch_size"]
        torch.cuda.empty_cache(), list(job.changed(batch=largest).training())
        with pytest.raises(torch.OutOfMemoryError):
            list(job.changed(batch=2 * largest).training())


def test_a_job_that_needs_far_more_is_told_of_checkpointing_and_a_failed_attempt_is_left_out(tmp_path):
    job, path = Job(device="cuda", batch=400, steps=1), tmp_path / "a.pftrace"
    with room_for(500 << 20):
        with pytest.raises(torch.OutOfMemoryError), kp.record(path, memory=True):
            list(job.training())
        report = kp.explain(path).to_dict()
        rows = {row["change"]: row for row in report["memory_what_if"]}
        assert (
            report["findings"][0]["advice"].startswith("Use a smaller batch")
            and rows["half-batch"]["batch_size"] == 200
        )
        assert rows["checkpointing"]["peak_bytes"] <= job.changed(checkpoints=True, steps=2).measured_peak(path)

        alone = job.changed(batch=8, steps=3).predictions(path)["largest-batch"]["batch_size"]
        with kp.record(path, memory=True):
            with contextlib.suppress(torch.OutOfMemoryError):
                list(job.training())
            gc.collect(), [kp.step() for _ in job.changed(batch=8, steps=3).training()]
        rows = {row["change"]: row for row in kp.explain(path).to_dict()["memory_what_if"]}
        assert rows["largest-batch"]["batch_size"] == pytest.approx(alone, rel=0.05)


def test_fragmentation_is_told_from_need_in_a_recording_a_snapshot_and_a_bare_error(tmp_path):
    def pieces(size):
        torch.empty(600 << 20, dtype=torch.uint8, device="cuda")
        kept = [torch.empty(100 << 20, dtype=torch.uint8, device="cuda") for _ in range(6)][1::2]
        return torch.empty(size << 20, dtype=torch.uint8, device="cuda"), kept

    for size, memory in ((200, True), (400, True), (200, False)):
        paths = tmp_path / "a.pftrace", tmp_path / "a.pickle"
        with (
            room_for(610 << 20),
            pytest.raises(torch.OutOfMemoryError),
            history(paths[1], stacks="python"),
            kp.record(paths[0], memory=memory),
        ):
            pieces(size)
        for path in paths[: 1 + memory]:
            report = kp.explain(path).to_dict()
            found = report["findings"][0]
            assert report["verdict"].startswith("The job ran out of memory") and found["line"].endswith("pieces")
            assert ("This is fragmentation" in found["evidence"]) == ("expandable" in found["advice"]) == (size == 200)
            figures = [(row["asked_bytes"], row["largest_free_bytes"]) for row in report["out_of_memory"]]
            assert figures == [(size << 20, 100 << 20)] * memory
