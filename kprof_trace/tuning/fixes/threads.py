"""Sets the number of threads that a CPU's operators use."""

from __future__ import annotations

from collections.abc import Callable

from kprof_trace.tuning import machine
from kprof_trace.tuning.agent.source import Call, SetUp
from kprof_trace.tuning.fixes.fix import Fix
from kprof_trace.tuning.protocol import Facts


class Threads(Fix):
    id = "threads"
    title = "Change the number of threads"
    does_nothing = "the job has that many already"
    takes_number = True

    @classmethod
    def is_promising(cls, job: Facts) -> bool:
        return not job.on_gpu and job.threads != cls.choose_number(job, None)

    @classmethod
    def choose_number(cls, job: Facts, share: float | None) -> int | None:
        """Give it every core. If it has them, half may do better, as they do for small operators."""
        return job.cores if job.threads != job.cores else max(job.cores // 2, 1)

    def on_torch(self) -> None:
        import torch

        self._call: Call | None = None
        self.patches.wrap(torch, "set_num_threads", self._set)

    def _set(self, original: Callable[[int], None], count: int) -> None:
        import torch

        self._call = Call.running(torch.set_num_threads)
        original(count)

    def before_loop(self, set_up: SetUp) -> None:
        import torch

        self.patches.undo()
        if (count := self.number or machine.cores()) != torch.get_num_threads():
            torch.set_num_threads(count)
            code = f"torch.set_num_threads({count})"
            self.edits.append(self._call.replaced_by(code) if self._call else set_up.adding(code, needs="torch"))
