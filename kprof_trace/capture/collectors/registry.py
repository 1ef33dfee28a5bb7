"""Lists the collectors, and chooses among them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from kprof_trace.capture.collectors.annotations import AnnotationCollector, GcCollector
from kprof_trace.capture.collectors.base import Collector, Data, Lookout
from kprof_trace.capture.collectors.cuda.step_times import StepTimeCollector
from kprof_trace.capture.collectors.cuda.stream_ranges import StreamRangeCollector
from kprof_trace.capture.collectors.cupti.collector import CuptiCollector
from kprof_trace.capture.collectors.events import EventCollector
from kprof_trace.capture.collectors.generation import GenerationCollector, GenerationLookout
from kprof_trace.capture.collectors.imports import ImportCollector
from kprof_trace.capture.collectors.kernels import KernelCollector
from kprof_trace.capture.collectors.lines import LineCollector
from kprof_trace.capture.collectors.sampling import SamplingCollector
from kprof_trace.capture.collectors.stacks import StackCollector
from kprof_trace.capture.collectors.workers import WorkerCollector
from kprof_trace.capture.context import Context, Machine
from kprof_trace.capture.journal.decoders import HOST
from kprof_trace.capture.options import RecordOptions
from kprof_trace.capture.process import handlers
from kprof_trace.errors import TraceError


class Runtime(NamedTuple):
    module: str | None  # whose import brings its collectors in. With None, they are there from the start
    collectors: Callable[[], list[type[Collector]]]  # in the order in which they start, and stop
    may_have_gpu: Callable[[], bool] = bool
    lookout: Callable[[Context], Lookout] | None = None


def _of_host() -> list[type[Collector]]:
    return [
        CuptiCollector,  # first, so that the others are still running while it waits for the GPU
        SamplingCollector,
        StackCollector,
        LineCollector,
        AnnotationCollector,
        GenerationCollector,
        GcCollector,
        ImportCollector,
        StepTimeCollector,
        WorkerCollector,
        EventCollector,
        KernelCollector,
    ]


def _of_torch() -> list[type[Collector]]:
    from kprof_trace.capture.collectors.torch.compilations import CompilationCollector
    from kprof_trace.capture.collectors.torch.graphs.collector import GraphCollector
    from kprof_trace.capture.collectors.torch.inductor_kernels import InductorKernelCollector
    from kprof_trace.capture.collectors.torch.job_metadata import JobMetadataCollector
    from kprof_trace.capture.collectors.torch.kineto import KinetoCollector
    from kprof_trace.capture.collectors.torch.memory.collector import AllocationCollector
    from kprof_trace.capture.collectors.torch.modules import ModuleCollector
    from kprof_trace.capture.collectors.torch.native.scopes import ScopeCollector
    from kprof_trace.capture.collectors.torch.operator_log import OperatorLogCollector
    from kprof_trace.capture.collectors.torch.operators import OperatorCollector

    return [
        JobMetadataCollector,
        ModuleCollector,
        OperatorCollector,
        AllocationCollector,
        OperatorLogCollector,
        ScopeCollector,
        CompilationCollector,
        InductorKernelCollector,  # after the scopes, since its slices are such scopes
        GraphCollector,
        KinetoCollector,
    ]


def _torch_may_have_gpu() -> bool:
    from kprof_trace.capture.collectors.torch import accelerators

    return accelerators.may_be_present()


def _torch_lookout(context: Context) -> Lookout:
    from kprof_trace.capture.collectors.torch.graphs.lookout import GraphLookout

    return GraphLookout(context)


def _of_tinygrad() -> list[type[Collector]]:
    from kprof_trace.capture.collectors.tinygrad.collector import TinygradCollector

    return [TinygradCollector]


# Any library can load CUDA, so its collectors always start, and look for the driver when they have something to ask.
RUNTIMES = {
    HOST: Runtime(None, _of_host, lookout=GenerationLookout),
    "torch": Runtime("torch", _of_torch, _torch_may_have_gpu, _torch_lookout),
    "tinygrad": Runtime("tinygrad", _of_tinygrad),
    "cuda": Runtime(None, lambda: [StreamRangeCollector]),
}


class Choice(NamedTuple):
    collector: type[Collector]
    tasks: list[str]  # what it is to provide
    obstacle: str | None  # why it cannot, if so


def choose_collectors(
    runtime: str, options: RecordOptions, machine: Machine, provided: Collection[str] = ()
) -> Iterator[Choice]:
    """Give each sort of data that is wanted, and not yet provided, to the first collector that can provide it.

    Raises RecordingError if the options cannot do without a collector that is unavailable.
    """
    is_asked_for = {
        Data.CUPTI_RECORDS: runtime == HOST and CuptiCollector.is_wanted(options),
        Data.OPERATOR_VALUES: options.ops,
        Data.ALLOCATIONS: options.memory,
        Data.FRAMES: options.stacks,
        Data.LINES: options.stacks,
        Data.MODULES: options.modules,
        Data.SAMPLES: options.sampling,
        Data.STEP_TIMES: options.window.keep is not None,  # other recordings have the kernels, which show them
    }
    unwanted = {*provided, *(data for data, is_wanted in is_asked_for.items() if not is_wanted)}
    # Kineto sees the operators of one thread. Its mode for all threads is never used: torch corrupts its heap if a
    # thread is inside an operator when that stops. A timer's thread runs no operators.
    can_kineto_serve = not (options.threads or options.window.is_timed or machine.delays_kineto_until_model(options))
    for collector in RUNTIMES[runtime].collectors():
        tasks = [data for data in collector.provides if data not in unwanted]
        if tasks == [Data.OPERATORS] and options.asks_for_kineto and can_kineto_serve:
            continue  # Kineto comes later, and takes them
        if tasks and (collector.writes_to_journal or not options.window.keep):
            obstacle = _obstacle_to(collector, options)
            unwanted.update(() if obstacle else tasks)
            yield Choice(collector, tasks, obstacle)


def _obstacle_to(collector: type[Collector], options: RecordOptions) -> str | None:
    try:
        return collector.unavailable(options)
    except TraceError:
        raise
    except Exception as error:
        handlers.reraise_if_the_jobs(error)
        return f"{type(error).__name__}: {error}"
