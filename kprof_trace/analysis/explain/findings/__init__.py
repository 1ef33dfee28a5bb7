"""The registry of findings. Each is one module with a subclass of `rule.Rule`, and one line here."""

from pkgutil import resolve_name
from typing import Any

from kprof_trace.analysis.explain.rule import Rule

_CLASSES = (
    "hang:HangRule",
    "missing_gpu_records:MissingGpuRecordsRule",
    "input:InputRule",
    "recompile:RecompileRule",
    "graph_break:GraphBreakRule",
    "guards:GuardsRule",
    "graph_recapture:GraphRecaptureRule",
    "gc:GcRule",
    "allocator:AllocatorRule",
    "host_work:HostWorkRule",
    "launch_bound:LaunchBoundRule",
    "small_operators:SmallOperatorsRule",
    "pipeline_bubble:PipelineBubbleRule",
    "gradient_sync:GradientSyncRule",
    "regather:RegatherRule",
    "slow_link:SlowLinkRule",
    "communication:CommunicationRule",
    "pageable_copy:PageableCopyRule",
    "blocking_copy:BlockingCopyRule",
    "sync:SyncRule",
    "launch_blocking:LaunchBlockingRule",
    "anomaly_mode:AnomalyModeRule",
    "logging:LoggingRule",
    "pinned_allocation:PinnedAllocationRule",
    "serial_copy:SerialCopyRule",
    "copy_volume:CopyVolumeRule",
    "autotuning:AutotuningRule",
    "attention:AttentionRule",
    "optimizer:OptimizerRule",
    "layout:LayoutRule",
    "alignment:AlignmentRule",
    "slowdown:SlowdownRule",
    "growing_work:GrowingWorkRule",
    "padding:PaddingRule",
    "elementwise:ElementwiseRule",
    "low_utilization:LowUtilizationRule",
    "precision:PrecisionRule",
    "straggler:StragglerRule",
    "imbalance:ImbalanceRule",
    "shared_gpu:SharedGpuRule",
    "idle_server:IdleServerRule",
    "warm_up:WarmUpRule",
    "profiler_overhead:ProfilerOverheadRule",
)
RULES: list[Rule[Any]] = [resolve_name(f"{__name__}.{name}")() for name in _CLASSES]
