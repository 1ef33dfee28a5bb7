"""Every reason for a note, declared once. A reason's identifier is its name in lower case, and is stable."""

from __future__ import annotations

from enum import Enum


class Reason(Enum):
    """Each reason has a severity, a description of what is counted, and advice.

    A "loss" is missing from the timeline; a "repair" was changed to be kept; a "warning" is
    doubtful; "info" needs no action.
    """

    def __init__(self, severity: str, meaning: str, advice: str) -> None:
        self.severity, self.meaning, self.advice = severity, meaning, advice
        self.code = self._name_.lower()

    # Damaged files.
    CUT_SHORT = "loss", "the file ends early", "Every whole event before the cut is kept. Export or copy it again."
    DAMAGED_GZIP = "loss", "the compressed data is damaged", "What came before it is kept. Copy the file again."
    UNREADABLE_EVENT = "loss", "events too damaged to read", "The events around them are kept."
    DAMAGED_BYTES = "loss", "runs of bytes that could not be read", "They were skipped. Copy the file again."
    UNESCAPED_QUOTE = "repair", "events with an unescaped quote", "The quote is kept as part of the text."
    UNQUOTED_TEXT = "repair", "events with text that has no quotes around it", "It is kept as text."
    CONTROL_CHARACTER = "repair", "events with a raw line break or control character", "It is kept in the text."
    BAD_ESCAPE = "repair", "events with unescaped backslashes", "They are kept as written, as in a Windows path."
    INVALID_UTF8 = "repair", "events with bytes that are not UTF-8", "Each bad sequence became U+FFFD."
    LONE_SURROGATE = "repair", "events with half a surrogate pair", "Each became U+FFFD."
    BAD_NUMBER = "repair", "events with a non-finite or malformed number", "It is kept as text, and never summed."
    TIME_AS_TEXT = "repair", "events whose times are strings", "They were read as exact decimals."
    STRAY_COMMA = "repair", "missing or extra commas", "They were ignored."
    PACKETS_LOST = (
        "loss",
        "gaps in which the tracer lost packets",
        "Events that need the lost names and clocks are left out. Record with a larger buffer.",
    )
    BAD_BASE_TIME = "warning", "baseTimeNanoseconds is unusable", "Durations are right, but the date is unknown."

    # Events with no place on the timeline.
    UNTIMED_EVENT = "loss", "events with no usable time", "They are left out of the timeline and all statistics."
    UNKNOWN_DURATION = "repair", "slices with no usable duration", "Each is drawn as an instant, and never summed."
    UNCLOSED_SLICE = "repair", "slices that never ended", "Each is drawn to the end of the trace, and marked."
    END_WITHOUT_BEGIN = "loss", "ends of slices that never began", "They began before the capture did."
    COUNTER_NOT_NUMERIC = "loss", "counter events with a value that is no finite number", "Other values are kept."
    UNSUPPORTED_PHASE = "info", "events of a kind that has no place on a timeline", "The source file still has them."
    NOT_AN_EVENT = "info", "items of the event list that are not events", "They have no phase, and were skipped."
    PROFILER_BOOKKEEPING = "info", "markers of the profiler's own window", "They are not drawn."
    LAUNCH_FLOWS = "info", "flow events of launches", "Launch arrows are drawn from correlation ids instead."
    UNMATCHED_FLOW = "info", "flow events with no partner or no slice", "No arrow is drawn for them."
    ARROW_BACKWARDS = "warning", "arrows whose target begins before their source", "Perfetto cannot draw them."
    METADATA_DROPPED = "info", "top-level entries too large to carry over", "The source file still has them."
    NOT_IMPORTED = "info", "records of sorts that we do not draw", "The source file still has them."
    REPEATED_RECORD = "info", "records that repeat another", "Each call or kernel is drawn once."
    MISSING_COLUMN = (
        "warning",
        "tables or columns that the file lacks",
        "The records are kept, but any device, rank or launch that rests on those is unknown or wrong.",
    )

    # Faults of the capture itself.
    LAUNCH_WITHOUT_RECORD = (
        "loss",
        "launches with no device record",
        "The profiler dropped the work, or it ran after profiling stopped. Synchronise before stopping.",
    )
    WORK_UNFINISHED = (
        "warning",
        "launches whose work had not finished when it was dumped or saved",
        "That work has no times, so the steps that launched it are left out of the figures.",
    )
    NO_DEVICE_RECORDS = (
        "warning",
        "there are no GPU records at all",
        "If the job used a GPU, enable the CUDA activity, and check that CUPTI loads and no other tool holds it.",
    )
    DEVICE_RECORDS_STOP = (
        "loss",
        "launches after the device's records stop",
        "Kineto's GPU buffers probably filled up (128 MB by default; on ROCm, ROCTRACER_MAX_EVENTS). "
        "Record fewer steps, or use kprof_trace.record().",
    )
    LAUNCHED_EARLIER = (
        "info",
        "device events launched before the capture began",
        "They count as device time, but belong to no step or operator.",
    )
    GRAPH_WITHOUT_KERNELS = (
        "warning",
        "graph replays that were recorded without their kernels",
        "They count as busy time, and not as kernels. Record with nsys --cuda-graph-trace=node to see inside.",
    )
    GRAPH_IN_DOUBT = (
        "warning",
        "graph replays that could not be matched with a capture for certain",
        "What is in doubt is left unknown. Record with kprof run, or give the captures of this very run.",
    )
    CAPTURES_JOINED = (
        "info",
        "files that only capture graphs",
        "They give the replays their operators, and are not on the timeline.",
    )
    CAPTURE_UNREADABLE = "warning", "files of captures that could not be used", "Their graphs' replays have no owners."
    STEP_CUT_SHORT = "info", "last steps that the profiler's stop cut short", "They stay out of step statistics."
    STEPS_NOT_SHARED = (
        "warning",
        "steps that not every rank recorded",
        "They are left out, since a wait for an unseen rank would look like transfer.",
    )
    STEPS_INFERRED = (
        "info",
        "steps that were inferred from the repeating sequence of kernels",
        "Call step() after each iteration to mark your own.",
    )
    STEP_TIME_UNKNOWN = (
        "warning",
        "steps whose true time is unknown, since the CPU ran ahead and its launches were not recorded",
        "Their times are the CPU's, and too short. Record launches, or synchronise in each step.",
    )
    KERNEL_BEFORE_LAUNCH = (
        "warning",
        "device events stamped before their launch",
        "The GPU's and the CPU's clocks disagree. Times are kept as measured, with no arrow.",
    )
    IMPLAUSIBLE_DURATION = (
        "warning",
        "slices whose duration cannot be right",
        "They are drawn and marked, and their time is left out of the figures.",
    )
    IMPOSSIBLE_RATE = (
        "warning",
        "operators that ended sooner than any CPU could compute them",
        "They are not counted as kernels. They ran on meta tensors, or on a device that was not recorded.",
    )

    # Filters that the user asked for.
    CUT_BY_SELECTION = "info", "events outside the selection", "Convert without the selection to see them."
    CLIPPED_TO_WINDOW = (
        "info",
        "slices that cross an edge of the window",
        "Only their time inside it counts, and the same share of their bytes and FLOPs.",
    )
    ARGUMENTS_DROPPED = (
        "info",
        "events whose arguments were dropped",
        "The operator log needs them. Other reports do not.",
    )
    NAMES_SHORTENED = "info", "kernels whose names were shortened", 'The argument "full name" has the original.'
    STREAMS_PACKED = "info", "streams packed into shared lanes", 'The argument "stream" says where an event ran.'

    # Clocks.
    TIMES_SHIFTED = "info", "negative times", "Perfetto drops those, so the whole timeline was moved once."
    UNRELATED_CLOCKS = (
        "warning",
        "traces whose clock has no known relation to the first one's",
        "They were made to start together. Give offsets if you know better.",
    )
    RANK_NOT_ALIGNED = (
        "warning",
        "ranks left on their own clock",
        "On one host that is exact. Across hosts, record with all_ranks=True, or give offsets.",
    )
    RANK_MISSING = "loss", "ranks of the job with no trace here", "Waiting times leave them out."
    RANK_DOUBLED = "warning", "ranks with more than one trace", "Each is shown, under its file's name."
    RUNS_MIXED = (
        "warning",
        "different runs, which are shown as the ranks of one job",
        "Give one run's files, or use kprof compare. kprof explain takes each run by itself.",
    )
    UNREGISTERED_DEVICE = (
        "warning",
        "devices that were never registered",
        "Each is shown with offset 0, unless it has clock samples. Register it with a DeviceEvent.",
    )
    CLOCK_STEPPED = (
        "warning",
        "the system clock was set during the recording",
        "Our ranges ignore the jump, but torch's operators may be misplaced against them. Record again.",
    )

    # Comparing.
    NOISE_UNKNOWN = (
        "warning",
        "there is too little data to know the noise",
        "The gate can fail by its threshold alone, but cannot pass. Record more steps, or give repeated runs.",
    )
    STEPS_ON_ONE_SIDE = "warning", "only some of the traces have steps", "Totals are compared, so lengths must match."
    DIFFERENT_WORK = (
        "warning",
        "the two sides did different work",
        "The gate cannot pass. Mark steps with step(), and record the same job on each side.",
    )
    DIFFERENT_PROFILERS = (
        "warning",
        "the two sides are from different profilers",
        "Kernels can be compared. Each profiler slows the CPU in its own way, and so changes steps and gaps.",
    )
    RUNS_START_TOGETHER = (
        "info",
        "both runs were moved so that their steps start together",
        "Their own files have the real times.",
    )

    # Recording.
    WORK_NOT_RECORDED = (
        "loss",
        "the recording missed the job's work",
        "If other processes did it, record them with kprof run --children.",
    )
    SOURCE_FAILED = "loss", "sources that failed", "The other sources were saved."
    TINYGRAD_UNTIMED = (
        "loss",
        "kernels that tinygrad gave no timing for",
        "Use a backend with timers, capture JITs inside the recording, and synchronise after each replay.",
    )
    STREAM_RANGE_UNTIMED = "loss", "ranges that could not be timed on their stream", "Each is still drawn on the CPU."
    PROFILER_TAKEN_OVER = (
        "loss",
        "the job started a profiler of its own",
        "torch runs one at a time, so ours gave way. Use kprof_trace.trace_handler() with that profiler.",
    )
    DEVICE_FAILED = "warning", "the job's device failed", "Work that had not finished has no record."
    KINETO_NEVER_STARTED = (
        "loss",
        "Kineto recorded nothing, since it waited for the job to start its GPU",
        "It would have started the GPU's driver. For a job that runs on the CPU, use engine='kineto'.",
    )
    DRIVER_STARTED_EARLY = (
        "warning",
        "the job set CUDA_VISIBLE_DEVICES after Kineto had started the driver, so that had no effect",
        "Set it outside the job, or record without stacks, memory and engine='kineto'.",
    )
    WRONG_THREAD = (
        "loss",
        "torch's events could not be collected",
        "torch's profiler works only on the thread that started it. Start the GPU and stop the recording there, or use "
        "the native engine.",
    )
    WINDOW_NOT_REACHED = (
        "warning",
        "the job ended before its window did",
        "Call step() after each step, or ask for less.",
    )
    INTERRUPTED = "warning", "signals that stopped the job", "Each thread's stack at that moment is drawn."
    MAIN_THREAD_STUCK = (
        "warning",
        "the main thread was stuck in native code when a signal came",
        "A watchdog saved what it could reach. Its stack shows where it was.",
    )
    CUT_INSIDE_OPERATOR = (
        "loss",
        "torch's profiler had to stop inside an operator",
        "Starting it again there would corrupt memory, so later operators are missing. Call step() between operators.",
    )
    STEP_NAME_UNSEEN = "warning", "no function or range of the name given to --step-on ran", "Check its spelling."
    SEVERAL_OPTIMIZERS = (
        "warning",
        "the job has several optimizers, and only the first ends steps",
        "If that is not once in each iteration, use --step-on, or call kprof_trace.step().",
    )
    STEP_IN_GRAPH = (
        "warning",
        "an optimizer's step was captured into a CUDA graph, whose replays end no steps",
        "Use --step-on CUDAGraph.replay, or call kprof_trace.step().",
    )
    SHAPES_DROPPED = (
        "warning",
        "Kineto stopped recording shapes, since under torch.func it would keep their tensors alive",
        "Later operators have no bytes or FLOPs. The native engine keeps shapes there.",
    )
    PROFILER_WARNING = "warning", "warnings that torch's profiler logged", "Device records may be missing."
    CHILD_UNFINISHED = (
        "loss",
        "child processes that were killed, or still running, when the trace was merged",
        "End them first, or use --duration or --flush-every.",
    )
    WRITE_FAILED = "loss", "events that could not be written", "Free some disk space, or record to another path."
    RANGE_LEFT_OPEN = "repair", "ranges still open when they were saved", "Each ends there, and is marked."
    ONLY_MEMORY = (
        "info",
        "memory snapshots, which have no operators or kernels",
        "Their passes and steps are inferred from stacks. For times too, record with memory=True.",
    )
    NO_MEMORY_RECORDER = (
        "warning",
        "recordings that could not use our own recorder for memory",
        "Kineto recorded one thread's allocations instead, and their roles are inferred; keep_last has none.",
    )
    TENSORS_FROZEN = (
        "warning",
        "recordings of memory that began after gc.freeze()",
        "That hides the tensors which were there before, so roles and a CPU's peak lack them. Start recording first.",
    )
    NO_NATIVE_RECORDER = (
        "warning",
        "recordings that could not use our own recorder",
        "Kineto recorded one thread's operators instead, at a higher cost; ops=True, keep_last, --delay and --duration "
        "have none. Run kprof doctor.",
    )
    BUFFER_TOO_SMALL = (
        "warning",
        "the flight recorder's buffer held less than was asked for",
        "Raise KPROF_BUFFER_MB, or keep less. Each thread takes 0.5 MB, and a job with no step() is one long step.",
    )
    JOB_DIED = "warning", "the job was killed, and this is what its buffer held", "It ends at the last sign of life."
    NOT_SAMPLED = (
        "info",
        "Python stacks and the machine's state could not be sampled",
        "Findings then have a line only with stacks=True.",
    )
    TORN_RECORD = "loss", "records in the flight recorder's buffer that were damaged", "Each costs only its own event."
    DEVICE_WORK_NOT_KEPT = (
        "warning",
        "a buffer keeps no kernels or copies, so operators' times are the CPU's alone",
        "On an NVIDIA GPU, engine='native' keeps them. Otherwise flush_every saves them as the job runs, and "
        "kprof dump PID --steps N records them.",
    )
    SLOW_STEP_UNSAVED = "info", "slow steps that have no file", "Only the ten slowest keep theirs."
    CUPTI_UNUSABLE = (
        "warning",
        "our collector of GPU work could not use CUPTI",
        "Kineto recorded torch's GPU work instead, except under keep_last. Run kprof doctor.",
    )
    CUPTI_DROPPED = "loss", "records that CUPTI dropped", "Memory was short."
    GPU_RECORDS_LAG = (
        "loss",
        "CUPTI had not yet handed over the GPU's last records",
        "The steps in that time lack kernels, and are left out of the figures. Dump a job before it is killed.",
    )
    OPERATORS_LOST = (
        "loss",
        "operators that our recorder could not keep",
        "Memory was short, or their inputs could not be read.",
    )
    PAUSES_CUT_OUT = (
        "info",
        "time in which we held the job, to mirror, print or copy",
        "It is cut out of the timeline, on every thread.",
    )
    OPERATORS_DISTURBED = (
        "warning",
        "the job was held around its operators, which makes them slower",
        "For its true times, record without mirror, live and only.",
    )
    OPERATOR_NOT_REACHED = "warning", "the job has no operator of the number given to only", "--live shows the numbers."
    KERNEL_NOT_ISOLATED = (
        "warning",
        "kernels that were not timed alone",
        "The pattern must match a kernel of Inductor or tinygrad. KPROF_ISOLATE_MB bounds the copies of their inputs.",
    )
    TORCH_FEATURE_MISSING = (
        "warning",
        "private torch features that this version lacks",
        "Recording went on without them.",
    )
