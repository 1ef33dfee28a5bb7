"""The manual's examples run, and its lists are complete."""

import gzip
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import kprof_trace as kp
from kprof_trace.cli import app
from kprof_trace.model.reasons import Reason
from tests.manual import assert_shown, blocks
from tests.support import ROOT, kprof, needs_a_quiet_moment, public, python, run, script, write

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
DATA = ROOT / "tests" / "data"
PRELUDE = "import torch\nmodel, batch = torch.nn.Linear(4, 4), torch.ones(2, 4)\nbatches = [batch] * 2\n"


def commands(page):
    """`open` serves until it is stopped. `doctor` and the slow example have tests of their own."""
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    wanted = (line for line in lines if re.match("kprof (?!open|doctor|.*examples/)", line))
    return [shlex.split(line, comments=True)[1:] for line in wanted]


@pytest.fixture
def folder(tmp_path):
    """The files that the examples speak of."""
    profile = json.loads((DATA / "kineto.json").read_text())
    write(tmp_path / "rank0.pt.trace.json.gz", gzip.compress(json.dumps(profile).encode()))
    # A gate gives no verdict on the sample's lost launch.
    recorded = {
        event.get("args", {}).get("correlation") for event in profile["traceEvents"] if event.get("cat") == "kernel"
    }
    launches = [event for event in profile["traceEvents"] if event.get("name") == "cudaLaunchKernel"]
    for event in (event for event in launches if event["args"]["correlation"] not in recorded):
        profile["traceEvents"].remove(event)
    write(tmp_path / "train.py", "import kprof_trace as kp\nfor _ in range(4): kp.step()")
    shutil.copy(DATA / "tinygrad.pkl", tmp_path / "profile.pkl")
    for name in ("traces", "before", "after"):
        (tmp_path / name).mkdir()
        for rank in (0, 1):
            write(tmp_path / name / f"{rank}.json", json.dumps(profile | {"distributedInfo": {"rank": rank}}))
    # A gate passes only where it knows the noise, so each side has a second run, an hour later.
    for name in ("before", "after"):
        for rank in (0, 1):
            later = {"baseTimeNanoseconds": profile.get("baseTimeNanoseconds", 0) + 3600 * 10**9}
            write(
                tmp_path / name / f"later{rank}.json", json.dumps(profile | later | {"distributedInfo": {"rank": rank}})
            )
    for name in ("run", "before", "after", "all"):
        kp.load(tmp_path / "traces").save(tmp_path / f"{name}.pftrace")
    kp.load(DATA / "tinygrad.pkl").save(tmp_path / "ops.pftrace")
    return tmp_path


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") or commands(page)], ids=lambda p: p.name
)
def test_the_examples_run(folder, page):
    finished = [kprof(*arguments, cwd=folder) for arguments in commands(page)]
    if code := "\n".join(blocks(page, "python")):
        finished.append(python(folder, PRELUDE * ("model" in code) + code))
    assert {done.returncode for done in finished} == {0}


@needs_a_quiet_moment
def test_the_way_from_a_slow_job_to_its_fix(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    lines = [line for block in blocks(ROOT / "README.md", "sh")[1:3] for line in block.splitlines()]
    assert all(line in (ROOT / "docs" / "guide.md").read_text() for line in lines)
    _, verdict, _, comparison = (kprof(*shlex.split(line)[1:], cwd=tmp_path).stdout for line in lines)
    for page in ("README.md", "docs/guide.md"):
        assert_shown(page, "Loading input holds up", verdict)
        assert_shown(page, "Step time went", comparison)


def test_the_guides_gpu_profile():
    printed = kprof("explain", public("real/tracelens/b200_eager.json.gz"), "--what-if", "gemm|nvjet=0.5").stdout
    assert_shown("docs/guide.md", "b200_eager", printed, is_exact=True)


def test_the_guides_servers():
    vllm = public("real/tracelens/vllm_decode_graph.json.gz"), public("../cases/public/vllm_decode_capture.json.gz")
    printed = kprof("summary", *vllm, "--by", "operator").stdout
    printed += kprof("summary", public("../cases/public/sglang_prefill.json.gz")).stdout
    assert_shown("docs/guide.md", "moe_forward", printed, is_exact=True)


def test_the_recipe_for_ci_fails_a_slower_revision(tmp_path):
    job = "import time, kprof_trace as kp\nfor _ in range(8): time.sleep({}); kp.step()\nprint('noise')"
    script(tmp_path, job.format(0.01))
    for command in ("init", "add job.py", "-c user.name=a -c user.email=a@example.com commit -m first"):
        run("git", *command.split(), cwd=tmp_path)
    script(tmp_path, job.format(0.05))
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    recipe = ROOT / "examples" / "compare_revisions.sh"
    said = run(recipe, "HEAD", "python job.py", cwd=tmp_path, env=environment, status=1).stdout
    assert said.startswith("### cd ") and "**The gate at 5% FAILED.**" in said and "Step time went from 1" in said
    for wrong in (
        ["HEAD", "python missing.py"],
        ["HEAD", f"python {tmp_path}/job.py"],
        ["no-such-revision", "job.py"],
        [],
    ):
        run(recipe, *wrong, cwd=tmp_path, env=environment, status=2)
    assert len(run("git", "worktree", "list", cwd=tmp_path).stdout.splitlines()) == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_architecture_names_only_files_that_exist():
    named = re.findall(r"`([\w/]+(?:\.(?:py|pyi|cpp|h)|/))`", (ROOT / "docs" / "architecture.md").read_text())
    paths = [path for folder in ("kprof_trace", "tests") for path in (ROOT / folder).rglob("*")]
    existing = [f"{path.as_posix()}/" if path.is_dir() else path.as_posix() for path in paths]
    assert named and [name for name in named if not any(path.endswith(f"/{name}") for path in existing)] == []


def test_every_reason_name_and_flag_is_listed():
    notes, reference = ((ROOT / "docs" / name).read_text() for name in ("files-and-notes.md", "reference.md"))
    assert [reason for reason in Reason if f"| `{reason.name.lower()}` | {reason.severity} |" not in notes] == []
    flags = [option for name in app.COMMANDS for p in app.kprof.get_command(None, name).params for option in p.opts]
    wanted = [flag for flag in flags if flag.startswith("--")]
    assert [name for name in [*kp.__all__, *wanted] if f"`{name}" not in reference] == []
    assert all(callable(getattr(kp, name)) for name in kp.__all__)
