"""Runs a script as a trial, and pastes what its fixes print."""

import sys

from kprof_trace.tuning import edits
from kprof_trace.tuning.trial import Side, Trial
from kprof_trace.tuning.workspace import Workspace
from tests.support import run, script


def tried(folder, source, fixes, steps=2, step_on=None):
    """Return the trial once it has been killed, with the job's output as `printed`."""
    side = Side([sys.executable, str(script(folder, source))], fixes, step_on)
    with Workspace(200) as workspace, Trial(workspace, side) as trial:
        for until in (1, steps):
            trial.advance(until)
        trial.printed = trial._output()
    return trial


def code_of(trial):
    return {name: "\n".join(one.code for one in edits.snippets(own)) for name, own in trial.edits.items()}


def pasted(folder, trial):
    """Apply the trial's patch, and return what the script then prints. The working folder must be `folder`."""
    (folder / "fixes.patch").write_bytes(edits.patch(edit for own in trial.edits.values() for edit in own))
    run("patch", "-p0", "-i", "fixes.patch", cwd=folder)
    return run(sys.executable, "job.py", cwd=folder).stdout


def said(printed):
    return [line for line in printed.splitlines() if line.startswith("state")][-1]
