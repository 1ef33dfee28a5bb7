"""What every later release must keep."""

import subprocess

import pytest
from google.protobuf import descriptor_pb2

import kprof_trace as kp
from kprof_trace.model import kprof_trace_pb2 as pb

from .support import ROOT, Seen, python, reasons, rows

VERSION_1 = ROOT / "tests" / "data" / "version1.pftrace"  # never regenerate this


def test_a_file_of_format_version_1_opens_whole(tmp_path):
    trace, before = kp.load(VERSION_1), Seen(VERSION_1)
    after = Seen(trace.save(tmp_path / "again.pftrace"))
    assert (after.slices, after.arrows, after.counters) == (before.slices, before.arrows, before.counters)
    assert len(rows(trace.table("events"))) == len(before.slices) > 25
    gemm = rows(trace.table("kernels"))[0]
    assert (gemm["name"], gemm["start_ns"], gemm["duration_ns"], gemm["step"]) == (
        "gemm",
        1719853884000030000,
        20250,
        5,
    )
    assert (gemm["args"]["grid"], gemm["flops"]) == ([2, 1, 1], 1024)
    assert [(row["name"], row["model"], row["offset_ns"]) for row in rows(trace.table("devices"))] == [
        ("GPU 0", "Example GPU", None),
        ("AMD", "", 41500),
    ]
    assert reasons(trace).keys() >= {"launch_without_record", "unrelated_clocks", "unclosed_slice"}


def test_the_public_names():
    functions = "annotate compare counter load mark merge record step summarize trace_handler"
    classes = "ClockSample CopyEvent DeviceEvent GraphEvent KernelEvent RangeEvent RecordingError Trace TraceError"
    assert set(kp.__all__) >= {*functions.split(), *classes.split()}
    assert all(callable(getattr(kp, name)) for name in kp.__all__)


def test_the_generated_code_has_every_field_of_the_schema():
    import re

    declared = re.findall(r"(\w+) = (\d+);", (ROOT / "proto" / "kprof_trace.proto").read_text())
    schema = descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
    assert [(f.name, str(f.number)) for message in schema.message_type for f in message.field] == declared, (
        "run make proto"
    )


@pytest.mark.parametrize(
    ("owner", "name", "option"),
    [
        ("torch._C._profiler", "_add_execution_trace_observer", "ops=True"),
        ("torch._C._profiler", "_RecordFunctionFast", ""),
        ("torch._C._autograd", "_toggle_collection_dynamic", "threads=True"),
        ("torch._C._profiler", "_ExperimentalConfig", ""),
    ],
)
def test_a_missing_private_name_gives_a_note_and_the_operators(tmp_path, owner, name, option):
    source = f"""
        import sys, types, torch, kprof_trace as kp
        if "{name}" == "_RecordFunctionFast":
            import torch._inductor.codecache
            kernels = sys.modules["torch._inductor.runtime.compile_tasks.example"] = types.ModuleType("example")
            kernels.cpp_fused_0, kernels.__file__ = print, None
        del {owner}.{name}
        with kp.record("run.pftrace", {option}):
            torch.ones(1).sin()
    """
    python(tmp_path, source)
    trace = kp.load(tmp_path / "run.pftrace")
    assert ("aten::sin" in trace.table("operators")["name"], reasons(trace)) == (True, {"torch_feature_missing": 1})


def test_imports_follow_the_flow():
    """A package may import only those before it."""
    order = [
        "_native",
        "model",
        "derive",
        "clocks",
        "readers",
        "writers",
        "analysis",
        "report",
        "capture",
        "launch",
        "cli",
    ]
    for index, package in enumerate(order[:-1]):
        pattern = rf"kprof_trace(\.| import .*\b)({'|'.join(order[index + 1 :])})\b"
        found = subprocess.run(
            ["grep", "-rnE", "--include=*.py", pattern, ROOT / "kprof_trace" / package], capture_output=True, text=True
        )
        assert found.stdout == ""
