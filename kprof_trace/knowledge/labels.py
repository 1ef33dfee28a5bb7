"""Turns the labels that profilers and users give to events and threads into traits and tables.

Every part passes through `translate` once, whether it was imported, recorded or saved by an earlier release. Later
stages only display a label, or match a user's own pattern against it. The names of operators, runtime calls, kernels
and Python frames are not labels: the other modules of this package say what those mean.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kprof_trace.knowledge import compiler, parallel, serving
from kprof_trace.model import intervals
from kprof_trace.model.columns import Rows, marked
from kprof_trace.model.fields import LEFT_OPEN, Mark
from kprof_trace.model.kinds import FLAGS, Kind, Trait
from kprof_trace.model.part import Part
from kprof_trace.model.tables import CompilerEvents, Copies

# This is saved with each part. Raise it when a rule is added, and older files are translated again as they load.
REVISION = 5

JIT_CALL = re.compile("^PjitFunction")
CALLBACK = re.compile("^(pure|io|debug)_callback")
# torch names a DataLoader's ranges. The rest is a guess at users' own names, which never have "::". In those, the noun
# must not be the start of another thing's name, as it is in "get_input_embeddings".
_LOADS_INPUT = re.compile(
    r"^(?!.*::).*?(enumerate\((Data|\w*Pipe)|data.?load|train_dataloader_next|input.?pipeline"
    r"|(load|get|next|fetch|read|wait).?(for.?)?(the.?)?(batch(es)?|data|inputs?|samples?)"
    r"(.?(batch(es)?|data|samples?))?($|[^a-z_ ]|[_ ](?![a-z])|.(from|for|on|to|with|of|async|sync|iter\w*)(?![a-z])))"
    r"|^(?!.*::)\W*(data|input|loading|load)\W*$",
    re.IGNORECASE | re.DOTALL,
)
# Users' own names are a guess again. vLLM and SGLang have "process_input_queue", "recv_requests" and "idle".
_AWAITS_REQUESTS = re.compile(
    r"^(?!.*::)(.*?((wait|recv|receive|poll|listen|accept|dequeue|pull|get|next|block)\w*?.?(\w{2,4}.)?"
    r"(requests?|reqs?|clients?|quer(y|ies)|connections?|prompts?|traffic)(.(from.*|queue|loop))?"
    r"|(request|queue).?(wait|poll)(ing)?|epoll\w*|process_input_queue)"
    r"|(.*(server|scheduler|engine|worker|loop|on|when|while)[\W_]+)?idle(.(loop|wait|time|sleep))?)[\W\d]*$",
    re.IGNORECASE | re.DOTALL,
)
_SERVES = re.compile(
    r"^(?!.*::)(execute_(model|context|\d)|step\[(EXTEND|DECODE|MIXED)|.*(serv(e|ing)|request))", re.IGNORECASE
)
_HOST_TRAITS = {
    Trait.LOADS_INPUT: _LOADS_INPUT,
    Trait.DATALOADER: re.compile("DataLoader"),
    Trait.FROM_WORKERS: re.compile("MultiProcessingDataLoaderIter"),  # torchdata's has a prefix
    Trait.OPTIMIZER_STEP: re.compile(r"^Optimizer\.step"),
    Trait.CAN_FUSE: re.compile(r"^Optimizer\.step#(AdamW?|SGD)\.step"),
    Trait.ALL_TO_ALL: re.compile(r"^(nccl:|_?c10d\w*::)all_?to_?all"),
    Trait.JIT_CALL: JIT_CALL,
    Trait.CALLBACK: CALLBACK,
    Trait.AWAITS_REQUESTS: _AWAITS_REQUESTS,
    Trait.SERVES: _SERVES,
    Trait.CHECKS_GUARDS: re.compile("^TorchDynamo Cache Lookup"),
    Trait.COMPILED_BACKWARD: re.compile("^autograd::engine::evaluate_function: CompiledFunctionBackward"),
}
_FRAME_TRAITS = {
    Trait.AWAITS_RESULT: re.compile(r" (block_until_ready|device_get|_value|effects_barrier)\Z"),
    Trait.SERVES: re.compile(r"(^|/)(vllm|sglang|uvicorn|grpc|tritonserver|http)/|socketserver\.py"),
    Trait.BLOCKS: re.compile(
        r"(threading|queue|queues|selectors|socket|connection|_base)\.py\(\d+\): (wait|join|get|select|accept|result)\Z"
        r"|^<built-in (method|function) (select|poll|recv\w*|_?accept|acquire)\b"
    ),
    Trait.START_UP: re.compile(r"^<frozen importlib\._bootstrap>.* _find_and_load\Z"),
    Trait.AWAITS_REQUESTS: re.compile(
        r": (_process_input_queue|recv_requests|maybe_sleep(_on_idle)?|(wait|await)_(for_)?requests?)\Z"
    ),
}
# The kinds of CUpti_ActivityOverhead, as Kineto and Nsight name them. Only some are the profiler's own doing.
_OVERHEAD_TRAITS = {
    Trait.START_UP: re.compile("Module Loading|Function Loading|Driver Compiler|JIT|^import |^dlopen", re.IGNORECASE),
    Trait.QUEUE_FULL: re.compile("Command Buffer Full", re.IGNORECASE),
    Trait.PROFILER_STALL: re.compile(
        "Buffer (Request|Flush)|Instrumentation|Resource|CUPTI|profil(er|ing)|^kprof_trace flush"
        "|^(TLS|Chunk) Allocation|plugins initialization",
        re.IGNORECASE,
    ),
}
_COPY_COLUMNS = {
    "to_device": re.compile("HtoD|H2D"),
    "to_host": re.compile("DtoH|D2H"),
    "within_device": re.compile(r"DtoD|(\b|(?i:memcpy))D(2|to)D\b|DEVICE_TO_DEVICE|DeviceToDevice"),
    "pageable": re.compile("Pageable"),
    "pinned": re.compile("Pinned"),
}
_MOST_WORK_IN_IMPORT = 0.25  # of its time
_PYTHON_THREAD = re.compile(r"\((python|pt_main)")


def translate(part: Part) -> Part:
    """Read the labels of a part whose events have their kinds. Doing this a second time changes nothing."""
    on_host = part.rows(Kind.OPERATOR | Kind.RANGE)
    # Each of torch's steps has a name of its own, which no pattern matches, so trying them all would only take time.
    steps = part.named(part.having(Trait.STEP, on_host), lambda name: name.startswith("ProfilerStep#"))
    labelled = on_host[~marked(steps, len(part.events))[on_host]]
    part = _with_traits(part, labelled, _HOST_TRAITS)
    part = _with_traits(part, part.rows(Kind.PYTHON), _FRAME_TRAITS)
    others = part.rows(Kind.OTHER)
    part = _with_traits(part, others[part.events.category[others] == part.pool.find("overhead")], _OVERHEAD_TRAITS)
    part = _without_false_start_up(part)
    if (left_open := part.pool.find(LEFT_OPEN)) >= 0:
        part = part.with_traits(on_host[part.arg(Mark.REPAIRED, on_host).text_ids() == left_open], Trait.LEFT_OPEN)
    part = replace(part, copies=_copies(part), compiler_events=_compiler_events(part, labelled))
    part = replace(part, parallel_ranges=parallel.ranges_among(part, labelled))
    part = replace(part, batches=part.batches if len(part.batches) else serving.batches_among(part, labelled))
    return replace(part, runs_python=part.runs_python or _runs_python(part))


def _with_traits(part: Part, rows: Rows, patterns: Mapping[Trait, re.Pattern[str]]) -> Part:
    def traits_of(name: str) -> int:
        return sum(trait for trait, pattern in patterns.items() if pattern.search(name))

    traits = part.map_names(rows, traits_of, FLAGS)
    return part.with_traits(rows.compress(traits), traits.compress(traits))


def _without_false_start_up(part: Part) -> Part:
    """A script may do its work as it is imported. An import with a step in it, or much computing, is not start-up."""
    events, imports = part.events, part.having(Trait.START_UP, part.rows(Kind.OTHER | Kind.PYTHON))
    imports = part.named(imports, lambda name: name.startswith(("import ", "<frozen importlib")))
    if not len(imports):
        return part
    start, end, work = events.start[imports], events.end[imports], part.rows(Kind.OPERATOR | Kind.DEVICE_WORK)
    busy = intervals.time_covered(events.start[work], events.end[work], start, end)
    step_ends = np.sort(np.array([step.end for step in part.steps], np.int64))
    has_step = np.searchsorted(step_ends, end) - np.searchsorted(step_ends, start) > 1
    traits = events.traits.copy()
    traits[imports[has_step | (busy > _MOST_WORK_IN_IMPORT * (end - start))]] &= ~FLAGS(Trait.START_UP)
    return part.with_events(traits=traits)


def _copies(part: Part) -> Copies:
    rows = part.rows(Kind.COPY)
    columns = {name: part.map_names(rows, pattern.search, bool) for name, pattern in _COPY_COLUMNS.items()}
    return Copies.of(rows, **columns)


def _compiler_events(part: Part, on_host: Rows) -> CompilerEvents:
    is_named = part.map_names(on_host, lambda name: compiler.compile_id_of(name) or compiler.is_region(name), bool)
    rows = on_host.compress(is_named | part.events.have(Trait.COMPILING, on_host))
    return CompilerEvents.of(
        row=rows,
        compile_id=part.convert_texts(compiler.compile_id_of, part.events.name[rows]),
        is_region=part.map_names(rows, compiler.is_region, bool),
        compiles_backward=part.map_names(rows, compiler.compiles_backward, bool),
    )


def _runs_python(part: Part) -> bool:
    has_torch_ranges = part.pool.find("op_id") >= 0 and bool(part.events.are(Kind.OPERATOR).any())
    return has_torch_ranges or any(_PYTHON_THREAD.search(track.name) for track in part.tracks)
