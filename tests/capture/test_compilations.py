"""What a live recording learns from Dynamo, as `explain` reports it. One process records all the jobs."""

import pytest

import kprof_trace as kp
from tests.support import python

SOURCE = """
    import torch, kprof_trace as kp

    class Config: name = ""
    def scale(x):
        return x * 2 if Config.name == "never" else x  # guard
    def loss(x):
        return scale(x @ x).sum()
    def broken(x):
        x = x + 1
        if x[0, 0] > 0:  # break
            x = x + 1
        return scale(x @ x @ x).sum()
    def full(x, tag):
        return (x @ x if tag else x).sum()

    def run(function, x, steps):
        for step in steps:
            Config.name = f"step{step}"
            function(x)
            kp.step()

    loss, broken, full = (torch.compile(one, backend="eager") for one in (loss, broken, full))
    small, large = torch.ones(4, 4), torch.ones(256, 256)
    run(loss, small, [0])
    with kp.record("recompiles.pftrace"):
        run(loss, small, [1, 2, 3])

    torch._dynamo.config.recompile_limit = 2
    with kp.record("gives_up.pftrace"):
        run(broken, large, range(4))
    with kp.record("gave_up.pftrace"):
        run(broken, large, range(4, 8))
    with kp.record("breaks.pftrace"):
        run(broken, large, [0] * 4)
    full(large, "a"), full(large, "b")
    with kp.record("full.pftrace"):
        run(lambda x: full(x, "a"), large, range(4))

    options = [{"name": str(number)} for number in range(2000)]
    guarded = torch.compile(lambda x: x * len([one for one in options if one["name"]]), backend="eager")  # slow
    guarded(small)
    for skips in (False, True):
        torch.compiler.set_stance(skip_guard_eval_unsafe=skips)
        with kp.record(f"skips_{skips}.pftrace"):
            run(guarded, small, range(30))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compilations")
    python(folder, SOURCE)
    return folder


def findings(path, wanted):
    return [one for one in kp.explain(path).to_dict()["findings"] if one["id"] == wanted]


def place(folder, comment):
    lines = (folder / "job.py").read_text().splitlines()
    return next(f"job.py({number})" for number, line in enumerate(lines, 1) if line.endswith(f"# {comment}"))


def test_a_recompile_has_the_line_of_its_guard_and_ends_at_the_limit(folder):
    (found,) = findings(folder / "recompiles.pftrace", "recompile")
    assert found["line"] == f"{place(folder, 'guard')}: scale"
    assert "is a string" in found["advice"] and "after 4 more recompiles," in found["evidence"]
    assert found["saving_ns"] > 0 and found["saving_ns_per_step"] is None


def test_a_function_that_was_given_up_before_the_recording(folder):
    (found,) = [one for one in findings(folder / "gave_up.pftrace", "graph-break") if "gave up" in one["title"]]
    assert "broken from line" in found["title"] and found["line"].startswith(place(folder, "break"))
    assert "1 graph break." in found["evidence"] and place(folder, "guard") in found["evidence"]
    assert "is a string" in found["advice"]


def test_a_function_that_is_given_up_during_the_recording(folder):
    compilations = kp.summarize(folder / "gives_up.pftrace").to_dict()["compilations"]
    assert [row["step"] for row in compilations if row["hit_limit"]] == [2]


def test_slow_guards_have_their_function_unless_they_are_skipped_already(folder):
    (found,) = findings(folder / "skips_False.pftrace", "guards")
    assert found["line"].startswith(place(folder, "slow"))
    assert not findings(folder / "skips_True.pftrace", "guards")


@pytest.mark.parametrize("name", ["breaks", "full"])
def test_calls_that_fit_a_compiled_version_do_not_run_eagerly(folder, name):
    assert not [one for one in findings(folder / f"{name}.pftrace", "graph-break") if "eagerly" in one["title"]]
