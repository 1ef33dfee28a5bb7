"""What passes between `kprof` and the agent in a trial's processes.

The agent gets a `Plan` through the environment. When the first step has ended it connects, and sends a `Progress`.
From then on it waits for an `Order`, lets the job run that far, and answers with another `Progress`.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from kprof_trace.tuning.edits import Edit

VARIABLE = "KPROF_TRIAL"
COMPARED_STEPS = 20  # in a longer run, differences in rounding grow until they hide a real one
_BOOTSTRAP = Path(__file__).parents[1] / "capture" / "launch" / "bootstrap"

Settings = dict[str, int | None]  # for each fix's id, its number if it takes one


class Plan(NamedTuple):
    fixes: Settings
    is_trial: bool = False
    address: str | None = None  # of the socket. With none, the job runs to its end
    step_on: str | None = None
    other_seed: int | None = None  # takes over once the model has been built

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Return the variables with which each Python process starts an agent."""
        path = os.pathsep.join(filter(None, [str(_BOOTSTRAP), environment.get("PYTHONPATH")]))
        return {VARIABLE: json.dumps(self), "PYTHONPATH": path}


class Order(NamedTuple):
    until: int  # the number of steps that will have ended
    trace: str | None = None  # where to record them, but for the first


class StepEnd(StrEnum):
    OPTIMIZER = "optimizer"
    MARKER = "marker"
    NAME = "name"
    MODEL = "model"


class Facts(NamedTuple):
    """What decides which fixes are worth a trial."""

    step_end: StepEnd
    ranks: int = 1
    threads: int = 1
    cores: int = 1  # that each rank can have
    loader_workers: int = 0
    on_gpu: bool = False
    trains: bool = False
    has_model: bool = False
    has_convolutions: bool = False
    has_16_bits: bool = False


class Memory(NamedTuple):
    """One rank's GPU memory, in bytes."""

    peak: int = 0  # of tensors
    reserved: int = 0
    free: int = 0


class Prefetch(NamedTuple):
    """Counts the batches of a rank's DataLoaders."""

    most: int = 0  # that their workers may make ahead
    ready: int = 0


class Progress(NamedTuple):
    rank: int
    steps: int
    elapsed_ns: int  # since the order
    facts: Facts
    values: list[list[float]]  # for each of the first steps, its losses or a sample of its outputs
    edits: dict[str, list[Edit]]  # for each fix that has taken effect
    gpu_memory: Memory
    prefetch: Prefetch


class Ending(NamedTuple):
    """The job has run out of steps."""

    steps: int
