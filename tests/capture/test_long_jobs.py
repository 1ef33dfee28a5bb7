"""Windows, rolling files, threads, workers, and leaving no mark on the job."""

import threading

import pytest
import torch

import kprof_trace as kp
from tests.support import Seen, python, reasons, rows


def steps_of(trace, name):
    return [row["step"] for row in rows(trace.table("events")) if row["name"] == name]


def test_only_the_window_is_recorded_and_it_is_saved_when_it_ends(tmp_path):
    enabled, saved = [], []
    with kp.record(tmp_path / "run.pftrace", engine="kineto", steps=(2, 4)) as recording:
        for _ in range(6):
            enabled.append(torch.autograd._profiler_enabled())
            saved.append(recording.path.exists())
            with kp.annotate("work"):
                torch.ones(1).sin()
            kp.step()
    assert (enabled, saved) == ([False, False, True, True, False, False], [False] * 4 + [True] * 2)
    assert steps_of(recording.trace, "aten::sin") == steps_of(recording.trace, "work") == [2, 3]
    assert recording.trace.notes == []


@pytest.mark.parametrize("window", ["1:9", "2:3", "5:6"])
def test_a_window_that_is_never_finished_is_noted(window):
    with kp.record(steps=window) as recording:
        kp.step()
    assert reasons(recording.trace) == {"window_not_reached": 1}
    assert not torch.autograd._profiler_enabled()


def test_a_rolling_file_opens_at_any_moment_and_spanning_ranges_stay_whole(tmp_path):
    with kp.record(tmp_path / "run.pftrace", flush_every=2) as recording, kp.annotate("epoch", number=1):
        for index in range(7):
            torch.ones(1).sin()
            kp.step()
            if index == 4:
                assert steps_of(kp.load(recording.path), "aten::sin") == [0, 1, 2, 3]
    seen = Seen(recording.path)
    epoch, sines = seen.one("epoch"), seen.named("aten::sin")
    assert epoch.args == {"number": 1} and epoch.ts < sines[0].ts < sines[-1].ts < epoch.ts + epoch.dur
    assert (steps_of(recording.trace, "aten::sin"), recording.trace.notes) == (list(range(7)), [])
    assert len({s.row for s in sines} | {epoch.row}) == 1
    pauses = seen.named("kprof_trace flush")
    assert [pause.ts + pause.dur for pause in pauses] == [seen.one(f"ProfilerStep#{n}").ts for n in (2, 4, 6)]


def test_torchs_own_range_across_a_flush_is_cut_and_marked():
    with kp.record(engine="kineto", flush_every=1) as recording, torch.profiler.record_function("theirs"):
        for _ in range(3):
            torch.ones(1).sin()
            kp.step()
    (found,) = (row for row in rows(recording.trace.table("ranges")) if row["name"] == "theirs")
    assert (found["args"]["kprof_repaired"], steps_of(recording.trace, "aten::sin")) == ("range_left_open", [0, 1, 2])


@pytest.mark.parametrize("options", [{"flush_every": 1}, {"steps": "0:1"}])
def test_a_step_inside_the_backward_pass_puts_off_stopping_torch(options):
    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(lambda _: kp.step())
    with kp.record(engine="kineto", **options) as recording:
        for _ in range(2):
            weight.sin().backward()
    assert (len(steps_of(recording.trace, "aten::sin")), recording.trace.notes) == (2, [])
    assert not torch.autograd._profiler_enabled()


def test_a_flush_inside_an_operator_does_not_restart_torch():
    class Stepping(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            kp.step()
            return x.sin()

    with kp.record(engine="kineto", flush_every=1) as recording:
        Stepping.apply(torch.ones(1))
        kp.mark("still recording")
    assert "cut_inside_operator" in reasons(recording.trace) and steps_of(recording.trace, "still recording")


def test_other_threads_are_recorded_only_on_request():
    def found(**options):
        with kp.record(engine="kineto", **options) as recording:
            thread = threading.Thread(target=lambda: torch.ones(1).sin(), name="worker")
            thread.start()
            thread.join()
        return len(steps_of(recording.trace, "aten::sin"))

    assert (found(), found(threads=True)) == (0, 1)


def test_threads_may_still_be_running_at_exit(tmp_path):
    source = """
        import threading, time, torch, kprof_trace as kp
        running = True
        def spin():
            while running: (torch.ones(32, 32) @ torch.ones(32, 32)).sin()
        threads = [threading.Thread(target=spin) for _ in range(3)]
        [thread.start() for thread in threads]
        for _ in range(8):
            with kp.record(threads=True) as recording: time.sleep(0.03)
            print(len(set(recording.trace.table("operators")["track"])))
        running = False
    """
    assert max(python(tmp_path, source).stdout.split()) == "3"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_dataloader_workers_neither_hang_nor_damage_the_file(tmp_path, method):
    source = f"""
        import torch, kprof_trace as kp
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 8
            def __getitem__(self, index):
                with kp.annotate("in a worker"):
                    kp.step()
                    return torch.ones(2).cos()
        if __name__ == "__main__":
            with kp.record("run.pftrace", flush_every=2, ops=True):
                for batch in torch.utils.data.DataLoader(Data(), 2, num_workers=2, multiprocessing_context="{method}"):
                    batch.sin()
                    kp.step()
    """
    assert python(tmp_path, source).stderr.count("kprof_trace: wrote") == 1
    trace = kp.load(tmp_path / "run.pftrace")
    assert (steps_of(trace, "aten::sin"), trace.notes) == ([0, 1, 2, 3], [])
    assert len(Seen(tmp_path / "run.pftrace").named("in a worker")) == 8


def test_200_recordings_leave_nothing_behind(tmp_path):
    source = """
        import gc, os, signal, sys, psutil, torch, kprof_trace as kp
        def state(count):
            for _ in range(count):
                with kp.record("run.pftrace"):
                    for _ in range(200):
                        with kp.annotate("work"): torch.ones(1).sin()
            gc.collect()
            me = psutil.Process()
            hooks = len(gc.callbacks), len(sys.meta_path), signal.getsignal(signal.SIGINT), os.listdir("tmp")
            return me.memory_info().rss, (me.num_threads(), me.num_fds(), hooks)
        (before, kept), (after, still) = state(20), state(200)
        assert kept == still and after - before < 4_000_000, (kept, still, after - before)
    """
    (tmp_path / "tmp").mkdir()
    assert python(tmp_path, source, env={"TMPDIR": str(tmp_path / "tmp")}).stderr.count("wrote") == 220


def losses(**options):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    optimizer, found = torch.optim.AdamW(layer.parameters()), []
    with kp.record(engine="kineto", **options):
        for _ in range(4):
            with kp.annotate("forward"):
                loss = layer(torch.randn(3, 5, 16)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append(loss.item().hex())
            kp.counter("loss", loss)
            kp.step()
    return found


OPTIONS = [{}, {"shapes": False}, {"steps": "1:3"}, {"flush_every": 1}, {"sources": []}]
OPTIONS += [{name: True} for name in ("stacks", "memory", "ops", "threads", "all_ranks")]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_losses_are_bit_identical(options):
    assert losses(**options) == losses(enabled=False)


def test_a_flush_under_torch_compile_is_not_itself_compiled():
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    def train(x):
        return end_step(x.sin())

    @torch.compiler.disable(recursive=False)
    def end_step(x):
        kp.step()
        return x

    with kp.record(flush_every=1) as recording:
        for _ in range(2):
            train(torch.ones(3))
    assert (len(graphs), list(recording.trace.table("steps")["step"])) == (1, [0, 1])
