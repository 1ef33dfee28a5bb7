"""The arguments that analyses read.

Most of what is known about an event is in typed columns. Data that is too large to store twice, such as an operator's
shapes, stays in its arguments and is read as a `Field`. A profiler's own key is kept, and listed in `Part.aliases`.
"""

from __future__ import annotations

from enum import StrEnum


class Field(StrEnum):
    """The value is the argument's name, unless the part has an alias for it."""

    # An operator's inputs: JSON lists with one item for each.
    INPUT_SHAPES = "input shapes"
    INPUT_DTYPES = "input dtypes"
    INPUT_STRIDES = "input strides"
    INPUT_VALUES = "input values"
    INPUT_DEVICES = "input devices"
    UPDATED_INPUTS = "updated inputs"  # of a generated kernel: indices of the inputs that it updates in place

    SEQUENCE = "sequence number"  # shared by a forward operator and the node that it makes for the backward pass
    FORWARD_THREAD = "forward thread"  # 0 on a forward operator
    STACK = "call stack"
    ALLOCATED_AT = "allocated at"  # the line of an allocation
    MODULE_CLASS = "module class"
    MODEL = "model"  # the model that a module is part of

    # Of work whose runtime states its operator. An operator that has OWNER computes on the CPU.
    OWNER = "owning operator"
    SCOPE = "operator scope"  # as `knowledge.scopes` reads it

    # Of a compilation, or a run of a compiled function.
    FUNCTION = "function"
    RECOMPILE_REASON = "recompile reason"
    HIT_LIMIT = "gave up"
    GRAPH_BREAKS = "graph breaks"  # a JSON list of [source location, reason]
    SOURCE_LINE = "source line"  # of the guard that failed, or else of the function
    RECOMPILES_LEFT = "recompiles left"  # before Dynamo's limit
    # Of a check of guards that no compiled version passed: a JSON list of [function, source location, failed guard].
    GIVEN_UP = "functions given up"
    SKIPS_GUARDS = "skips guards"  # of a check that runs only the guards that tell versions apart

    # Of a range in which a language model runs one batch.
    PREFILL_TOKENS = "prefill_tokens"
    DECODE_TOKENS = "decode_tokens"
    CACHED_TOKENS = "cached_tokens"

    # Of a sync's record.
    STREAM = "stream"
    UNFINISHED = "not finished"  # on a launch: the name of its work, which had not ended when the records were taken
    AWAITED_STREAM = "wait_on_stream"
    AWAITED_CALL = "wait_on_cuda_event_record_corr_id"  # the launch id of the call that recorded the event

    # Of the host's record of a collective that it issued to a device.
    COLLECTIVE_NAME = "collective"
    COLLECTIVE_GROUP = "collective group"
    COLLECTIVE_NUMBER = "collective number"  # within its group
    COLLECTIVE_MEMBERS = "collective's ranks"  # a list, which torch cuts short for a large group
    SOURCE_RANK = "source rank"  # of a receive
    DESTINATION_RANK = "destination rank"

    # Of an all-to-all: JSON lists of the elements for each rank. An empty one means that all get as many.
    SENT_SPLITS = "In split size"
    RECEIVED_SPLITS = "Out split size"

    BEGAN_EARLIER = "began earlier by (ns)"  # of a slice that was clipped to a flight recorder's window
    RUNS_ON = "job runs on"  # of the instant at which a flight recorder was read, or its job was stopped

    # Of a sample of a Python stack, or of a run of like ones. Its name is the line that it stands for.
    PYTHON_STACK = "python stack"  # a line for each frame, with the innermost first
    SAMPLES = "samples"
    ASLEEP = "asleep"  # the thread was neither on a core nor waiting for one
    # Of the stack that each thread has at a dump or a death.
    UNCHANGED_FOR = "unchanged for (ns)"
    IS_MAIN_THREAD = "main thread"

    # Of the instant at which a job died. It has a PYTHON_STACK too, where that is known.
    HOW_IT_ENDED = "how it ended"  # a value of `Ended`
    LAST_WORDS = "ended with"  # the error, the signal or the exit status
    LAST_STEP = "ended in step"
    LAST_LINE = "ended at"
    LAST_RANGE = "ended in range"

    GRID = "grid"
    BLOCK = "block"
    GRAPH_ID = "graph id"
    GRAPH_NODE = "graph node id"
    KERNEL = "kernel"  # of a launch that names its kernel, as ROCm's do
    CAPTURE = "graph capture"  # our recorder's number for a graph, on the calls that capture and launch it
    LAUNCH_ID = "correlation"
    REPLAY = "graph replay"  # a number that a graph's slice shares with its entries, unique within a rank
    FULL_NAME = "full name"  # of a kernel whose name was shortened

    # What `ops=True` adds to each dispatched operator.
    OP_NUMBER = "op number"
    OP_INPUTS = "op inputs"
    OP_OUTPUTS = "op outputs"
    OP_SCALARS = "op scalars"
    KERNEL_ARGUMENTS = "kernel arguments"  # of a generated kernel: a JSON list, with the tensor behind each

    # What `mirror` adds to each.
    MIRRORED = "mirrored"  # a value of `Mirrored`
    MIRROR_REASON = "not mirrored because"
    MIRROR_NS = "mirror ns"
    AGAIN_NS = "torch again ns"
    MIRROR_ERROR = "mirror error"
    MIRROR_KERNELS = "mirror kernels"  # a JSON list
    # Of the slice that is drawn for each of those kernels.
    MIRRORED_OPERATOR = "mirrors"
    BYTES = "bytes"
    FLOPS = "flops"

    # Of a compiled kernel. Its source, IR and isolated timing are on instants with the same name and id.
    KERNEL_FILE = "kernel_file"  # of a Triton kernel, on the machine that ran it
    KERNEL_ID = "kernel id"
    SOURCE = "kernel source"
    IR = "kernel ir"
    ISOLATED = "kernel alone"


class Ended(StrEnum):
    EXCEPTION = "exception"
    EXIT = "exit"
    SIGNAL = "signal"
    KILLED = "killed"  # with no warning


class Mirrored(StrEnum):
    AGREES = "agrees"
    DIFFERS = "mismatch"
    TIMED = "random, so not compared"
    NO = "no"


INPUT_FIELDS = (Field.INPUT_SHAPES, Field.INPUT_DTYPES, Field.INPUT_STRIDES, Field.INPUT_VALUES)


class Mark(StrEnum):
    """Arguments that tell the user that a value was not simply measured."""

    REPAIRED = "kprof_repaired"
    DERIVED = "kprof_derived"
    ESTIMATED = "kprof_estimated"
    IMPLAUSIBLE = "kprof_implausible"


LEFT_OPEN = "range_left_open"  # a value of Mark.REPAIRED
COUNTED_ELSEWHERE = "counted on its operator's longest kernel"  # a value of Mark.ESTIMATED in format version 1
