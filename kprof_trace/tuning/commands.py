"""Turns what the user typed into a command to run."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence

from kprof_trace.capture.launch import program
from kprof_trace.errors import TraceError

_QUOTED = re.compile("'[^']*'|\"[^\"]*\"")
# What torchrun tells its ranks, and must not reach the ranks of another.
_OF_TORCHRUN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")


def of_script(target: str, is_module: bool, arguments: Sequence[str]) -> list[str] | None:
    """Return None in a rank of torchrun but the first, which starts each trial's ranks itself."""
    if not is_module and not os.path.exists(target) and (launcher := shutil.which(target)):
        return [launcher, *arguments]
    program.prepare(target, is_module, [])  # which checks that it can be read
    words = [*["-m"] * is_module, target, *arguments]
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return [sys.executable, *words]
    ranks = os.environ["LOCAL_WORLD_SIZE"]
    if ranks != os.environ["WORLD_SIZE"]:
        raise TraceError("trials run on one machine, so give torchrun --nnodes 1")
    if os.environ["LOCAL_RANK"] != "0":
        return None
    for name in [name for name in os.environ if name.startswith(_OF_TORCHRUN)]:
        del os.environ[name]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *words]


def of_line(line: str) -> list[str]:
    """A line is for the shell. One that begins with a script gets this Python."""
    if not line.strip():
        raise TraceError("a command is empty; give two, each in quotes, as in 'python old.py' 'python new.py'")
    is_script = line.split()[0].endswith(".py") and os.path.isfile(line.split()[0])
    return ["/bin/sh", "-c", f"{shlex.quote(sys.executable)} {line}" if is_script else line]


def has_later_script(line: str) -> bool:
    """Whether a line runs one script after another. A trial ends within the first that has steps."""
    return sum(".py" in piece for piece in re.split(r"&&|;|\n", _QUOTED.sub(_quoted, line))) > 1


def _quoted(found: re.Match[str]) -> str:
    return ".py" if ".py" in found[0] else ""
