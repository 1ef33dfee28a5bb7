"""No slip destroys a file, and ids tell runs, cuts and copies apart."""

import gzip
import shutil
import stat
import time

import pytest

import kprof_trace as kp
from tests.support import ROOT, Seen, kprof, python, reasons, script, span, step, write

RELEASED = ROOT / "tests" / "data" / "version2"
TRAIN = """
    import argparse, sys, kprof_trace as kp
    parser = argparse.ArgumentParser()
    parser.add_argument("--fail", action="store_true")
    parser.add_argument("--idle", action="store_true")
    given = parser.parse_args()
    if given.fail:
        with kp.annotate("set-up"): raise SystemExit("no data")
    for _ in range(0 if given.idle else 20):
        with kp.annotate("forward"): pass
        kp.step()
"""


def recorded(path, steps=6, slow=None, **options):
    with kp.record(path, **options) as recording:
        for number in range(steps):
            with kp.annotate("forward"):
                time.sleep(0.2 if number == slow else 0.002)
            kp.step()
    return recording.path


def profile(path, name="add"):
    return write(
        path, [event for number in range(3) for event in (step(number, 9 * number, 9), span(name, 9 * number, 5))]
    )


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def step_counts(source):
    ranks = kp.load(source).table("steps")["rank"].tolist()
    return [ranks.count(rank) for rank in sorted(set(ranks))]


@pytest.fixture
def files(tmp_path):
    for name in ("run.pftrace", "other.pftrace", "other.json.gz"):
        recorded(tmp_path / name)
    profile(tmp_path / "a.json")
    write(tmp_path / "b.json.gz", gzip.compress(profile(tmp_path / "b.json", "mul").read_bytes()))
    write(tmp_path / "config.json", '{"lr": 0.1}')
    write(tmp_path / "index.html", "<!doctype html>\n<title>Ours, by hand</title>")
    write(tmp_path / "notes.txt", "what we tried\n")
    write(tmp_path / "steps.csv", "step,loss\n0,2.3\n")
    shutil.copy(RELEASED / "run.rank0.pftrace", tmp_path / "released.pftrace")
    kp.load(tmp_path / "run.pftrace").select(steps="1:2").save(tmp_path / "cut.pftrace")
    script(tmp_path, TRAIN, "train.py")
    return tmp_path


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("explain --html run.pftrace other.pftrace", "run.pftrace: is a trace"),
        ("summary --html b.json.gz a.json", "b.json.gz: is a trace"),
        ("compare --html run.pftrace a.json b.json", "run.pftrace: is a trace"),
        ("summary a.json --html index.html", "index.html: is not one of our HTML reports"),
        ("graph a.json -o notes.txt", "notes.txt: is not one of our drawings"),
        ("export a.json -o . --format csv", "steps.csv: is not one of our tables"),
        ("merge -o b.json.gz a.json", "b.json.gz: is another profiler's file"),
        ("convert run.pftrace -o a.json", "a.json: is another profiler's file"),
        ("convert a.json -o config.json", "config.json: is not a trace"),
        ("merge -o run.pftrace other.pftrace", "run.pftrace: is a recording that this output is not made from"),
        ("convert a.json -o other.json.gz", "other.json.gz: is a recording"),
        ("convert cut.pftrace -o run.pftrace", "run.pftrace: is a recording"),
        ("explain a.json -o released.pftrace", "released.pftrace: is a recording"),
        ("run -o a.json train.py", "a.json: is another profiler's file"),
        ("run -o config.json train.py", "config.json: is not a trace"),
    ],
)
def test_a_slip_is_refused_and_changes_nothing(files, command, cause):
    before = contents(files)
    assert cause in kprof(*command.split(), cwd=files, status=2).stderr
    assert contents(files) == before


def test_the_functions_refuse_the_same_slips(files):
    before, foreign = contents(files), kp.load(files / "a.json")
    for name in ("a.json", "run.pftrace", "config.json"):
        with pytest.raises(kp.TraceError, match=f"{name}: is .*not replaced"):
            foreign.save(files / name)
    with pytest.raises(kp.TraceError, match="another profiler's file"), kp.record(files / "b.json"):
        pass
    assert contents(files) == before


@pytest.mark.parametrize(
    "command",
    [
        "convert {} -o out.pftrace",
        "convert {} --steps 1:2 -o out.json.zst",
        "merge {} -o out.json",
        "explain {} -o out.pftrace --html out.html",
        "export {} -o out --format csv",
        "export {} -o out",
    ],
)
def test_an_output_replaces_an_earlier_one_of_its_sort(files, command):
    kprof(*command.format("a.json").split(), cwd=files)
    before = {path: path.read_bytes() for path in (*files.glob("out.*"), *files.glob("out/steps.*"))}
    kprof(*command.format("run.pftrace").split(), cwd=files)
    assert before and all(path.read_bytes() != old for path, old in before.items())


@pytest.mark.parametrize("name", ["run.pftrace", "released.pftrace"])
def test_a_recording_that_is_saved_over_itself_stays_a_recording(files, name):
    kp.load(files / name).select(steps="0:2").save(files / name)
    assert step_counts(files / name) == [2]
    assert "is a recording" in kprof("convert", "a.json", "-o", name, cwd=files, status=2).stderr


def test_a_cut_beside_its_recording_neither_hides_nor_replaces_it(tmp_path):
    whole = recorded(tmp_path / "run.pftrace").read_bytes()
    kprof("convert", "run.pftrace", "--steps", "2:3", "-o", "run.json.gz", cwd=tmp_path)
    assert step_counts(tmp_path) == [6]
    kprof("convert", ".", cwd=tmp_path, status=2)
    assert (tmp_path / "run.pftrace").read_bytes() == whole


def test_a_profile_with_a_recordings_name_is_another_run(tmp_path):
    whole = recorded(tmp_path / "run.pftrace").read_bytes()
    profile(tmp_path / "run.json")
    for _ in range(2):
        kprof("convert", ".", cwd=tmp_path)
        assert sorted(step_counts(tmp_path)) == [3, 6]
    assert (tmp_path / "run.pftrace").read_bytes() == whole and Seen(tmp_path / "run.json.pftrace").named("add")


def test_a_conversion_counts_once_under_any_name_and_only_while_it_is_that_profiles(tmp_path):
    source = profile(tmp_path / "a.json")
    kprof("convert", "a.json", "-o", "renamed.pftrace", cwd=tmp_path)
    assert step_counts(tmp_path) == [3]
    (tmp_path / "renamed.pftrace").rename(tmp_path / "a.pftrace")
    write(tmp_path / "a.json.gz", gzip.compress(source.read_bytes()))
    source.unlink()
    assert step_counts(tmp_path) == [3]
    write(tmp_path / "a.json.gz", gzip.compress(profile(source, "mul").read_bytes()))
    source.unlink()
    assert step_counts(tmp_path) == [3, 3]
    kprof("convert", ".", cwd=tmp_path)
    assert step_counts(tmp_path) == [3] and Seen(tmp_path / "a.pftrace").named("mul")


def test_a_copy_of_a_recording_is_no_second_run_but_two_cuts_are_both_read(tmp_path):
    shutil.copy(recorded(tmp_path / "run.pftrace"), tmp_path / "backup.pftrace")
    assert step_counts(tmp_path) == [6]
    for name, steps in (("early", "0:1"), ("late", "3:5")):
        kp.load(tmp_path / "run.pftrace").select(steps=steps).save(tmp_path / f"{name}.pftrace")
    kprof("compare", "run.pftrace", "backup.pftrace", "-o", "both.pftrace", cwd=tmp_path)
    assert step_counts(tmp_path) == [6]
    assert len(kp.merge([tmp_path / "early.pftrace", tmp_path / "late.pftrace"]).table("steps")["step"]) == 3


def test_slow_steps_are_no_ranks_beside_their_run_or_a_later_one(tmp_path):
    for slow in (8, None):
        recorded(tmp_path / "run.pftrace", 30, slow, keep_last=5, save_slow=20)
        assert (tmp_path / "run.slow8.pftrace").exists() and step_counts(tmp_path) == [5]
    assert step_counts(tmp_path / "run.slow8.pftrace") == [3]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["run.pftrace", "run.rank0.pftrace", "run.rank1.pftrace"], [8, 8]),
        (["slow.pftrace", "slow.slow6.pftrace"], [3]),
        (["copy.json.gz"], [8]),
    ],
)
def test_files_from_before_there_were_ids_still_count_once(tmp_path, names, expected):
    for name in names:
        shutil.copy(RELEASED / name, tmp_path)
    assert step_counts(tmp_path) == expected


def test_a_released_conversion_beside_its_profile_counts_once(tmp_path):
    for source in (RELEASED / "kineto.pftrace", ROOT / "tests" / "data" / "kineto.json"):
        shutil.copy(source, tmp_path)
    assert len(kp.load(tmp_path).table("ranks")["rank"]) == 1


@pytest.mark.parametrize("mode", [0o400, 0o600, 0o664])
def test_a_replaced_file_keeps_its_mode(tmp_path, mode):
    path = recorded(tmp_path / "run.pftrace")
    path.chmod(mode)
    recorded(path, steps=2)
    assert (stat.S_IMODE(path.stat().st_mode), step_counts(path)) == (mode, [2])


@pytest.mark.parametrize("options", [[], ["--flush-every", "5"], ["--keep-last", "30"], ["--children"]])
def test_a_run_that_never_got_to_work_leaves_the_last_good_trace(tmp_path, options):
    script(tmp_path, TRAIN, "train.py")
    kprof("run", *options, "train.py", cwd=tmp_path)
    before = contents(tmp_path)
    for argument, status in (("--typo", 2), ("--help", 0), ("--idle", 0)):
        assert "is left as it was" in kprof("run", *options, "train.py", argument, cwd=tmp_path, status=status).stderr
        assert contents(tmp_path) == before
    kprof("run", *options, "train.py", "--fail", cwd=tmp_path, status=1)
    assert step_counts(tmp_path / "train.pftrace") == [20] and Seen(tmp_path / "train.failed.pftrace").one("set-up")


@pytest.mark.parametrize("options", ["", "flush_every=2", "keep_last=50"])
@pytest.mark.parametrize("has_old_file", [False, True])
def test_two_jobs_with_one_path_get_a_file_each(tmp_path, options, has_old_file):
    source = f"""
        import subprocess, sys, kprof_trace as kp
        name = sys.argv[1]
        with kp.record("run.pftrace", {options}):
            for step in range(10):
                kp.mark(name)
                kp.step()
                if (name, step) == ("first", 4):
                    subprocess.run([sys.executable, __file__, "second"], check=True)
    """
    if has_old_file:
        recorded(tmp_path / "run.pftrace")
    assert "wrote run.job2.pftrace" in python(tmp_path, source, "first").stderr
    seen = [Seen(tmp_path / name) for name in ("run.pftrace", "run.job2.pftrace")]
    assert sorted((len(one.named("first")), len(one.named("second"))) for one in seen) == [(0, 10), (10, 0)]


def test_jobs_that_end_at_one_moment_lose_nothing(tmp_path):
    source = """
        import multiprocessing, kprof_trace as kp
        def job(name):
            with kp.record("run.pftrace"):
                kp.mark(name)
                together.wait()
        together = multiprocessing.Barrier(6)
        for number in range(6):
            multiprocessing.get_context("fork").Process(target=job, args=(f"job {number}",)).start()
    """
    recorded(tmp_path / "run.pftrace")
    python(tmp_path, source)
    names = [name for path in tmp_path.glob("*.pftrace") for name in kp.load(path).table("events")["name"]]
    assert sorted(name for name in names if name.startswith("job ")) == [f"job {number}" for number in range(6)]


@pytest.mark.parametrize("change", ["move", "empty", "replace"])
def test_a_rolling_file_that_is_taken_away_is_followed_by_a_new_one(tmp_path, change):
    path = tmp_path / "run.pftrace"
    with kp.record(path, flush_every=5) as recording:
        for number in range(30):
            kp.step()
            if number == 12:
                shutil.copy(path, tmp_path / "so_far.pftrace")
                {"move": path.unlink, "empty": lambda: write(path, b""), "replace": lambda: profile(path)}[change]()
    assert recording.path.name == ("run.job2.pftrace" if change == "replace" else "run.pftrace")
    both = kp.merge([tmp_path / "so_far.pftrace", recording.path])
    assert sorted(both.table("steps")["step"]) == list(range(30)) and "write_failed" not in reasons(both)
