"""Collectors are plug-ins, and the same ones write to a heap or to a ring."""

import dataclasses
import gc
import inspect
import os
import threading
import time

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kprof_trace as kp
from kprof_trace._native import Tag
from kprof_trace.capture.collectors import registry
from kprof_trace.capture.collectors.base import Collector
from kprof_trace.capture.context import Machine
from kprof_trace.capture.options import RecordOptions, RunOptions
from tests.support import Seen, kprof, reasons, rows

STORES = pytest.mark.parametrize("store", [{}, {"keep_last": 100}], ids=["heap", "ring"])


def register(monkeypatch, collector):
    cuda = registry.RUNTIMES["cuda"]
    monkeypatch.setitem(registry.RUNTIMES, "cuda", cuda._replace(collectors=lambda: [*cuda.collectors(), collector]))


class ToyGpu(Collector):
    """In each step it launches one kernel, which runs for 3 µs on stream 7."""

    provides, writes_to_journal = ("toy kernels",), True

    def start(self, journal):
        self._journal = journal

    def on_step(self, step):
        at, correlation = step.start + 1000, 500 + step.number
        self._journal.write(Tag.RUNTIME_CALL, at, at + 1000, "cudaLaunchKernel", number=correlation)
        self._journal.write(Tag.KERNEL, at + 2000, at + 5000, "toy", {"device": 0, "stream": 7}, number=correlation)
        self._journal.add_sample("watts", 70.5 + step.number)


@STORES
def test_a_whole_collector_is_one_class_and_one_line_in_the_registry(tmp_path, monkeypatch, store):
    register(monkeypatch, ToyGpu)
    with kp.record(tmp_path / "a.pftrace", **store) as recording:
        for _ in range(3):
            time.sleep(0.001), kp.step()
    seen = Seen(tmp_path / "a.pftrace")
    assert [(one.dur, one.row[-2:], one.args["correlation"]) for one in seen.named("toy")] == [
        (3000, ("GPU 0", "stream 7"), correlation) for correlation in (500, 501, 502)
    ]
    assert [(call.args["correlation"], work.ts - call.ts) for call, work in sorted(seen.arrows)] == [
        (correlation, 2000) for correlation in (500, 501, 502)
    ]
    assert [value for _, value in seen.counters["watts",]] == [70.5, 71.5, 72.5]
    assert list(recording.trace.table("kernels")["step"]) == [0, 1, 2] and not recording.trace.notes


@pytest.mark.parametrize("method", ["__init__", "warm_up", "start", "on_step", "stop", "resume", "drain", "close"])
def test_a_collector_that_fails_costs_only_its_own_events(tmp_path, monkeypatch, method):
    register(monkeypatch, type("Broken", (ToyGpu,), {method: lambda *_: 1 / 0, "writes_to_journal": False}))
    with kp.record(tmp_path / "a.pftrace", flush_every=1) as recording:
        for _ in range(2):
            with kp.annotate("kept"):
                torch.ones(2).sin(), time.sleep(0.001)
            kp.step()
    (note,) = recording.trace.notes
    assert note.reason == "source_failed" and "toy kernels: ZeroDivisionError" in note.detail
    assert [one.parent for one in Seen(tmp_path / "a.pftrace").named("aten::sin")] == ["kept", "kept"]


def test_a_collector_that_is_unavailable_says_why(monkeypatch):
    register(monkeypatch, type("Absent", (ToyGpu,), {"unavailable": lambda options: "there is no toy"}))
    register(monkeypatch, type("Broken", (ToyGpu,), {"unavailable": lambda options: {}["driver"]}))
    with kp.record() as recording:
        kp.step()
    assert [note.detail for note in recording.trace.notes] == ["there is no toy; KeyError: 'driver'"]


@pytest.mark.parametrize(
    ("options", "machine", "operators_by"),
    [
        ({}, Machine(), "OperatorCollector"),
        ({"keep_last": 3}, Machine(may_have_gpu=True), "OperatorCollector"),
        ({"engine": "kineto"}, Machine(may_have_gpu=True, is_importing=True), "KinetoCollector"),
        ({"engine": "kineto", "threads": True}, Machine(), "OperatorCollector"),
        ({"stacks": True}, Machine(is_importing=True), "KinetoCollector"),
        ({"stacks": True}, Machine(may_have_gpu=True, is_importing=True), "OperatorCollector"),
        ({"memory": True, "duration": "1"}, Machine(), "OperatorCollector"),
    ],
)
def test_the_engine_follows_from_the_options_and_the_machine_as_the_manual_says(options, machine, operators_by):
    choices = list(registry.choose_collectors("torch", RunOptions(**options), machine))
    assert [choice.collector.__name__ for choice in choices if "operators" in choice.tasks] == [operators_by]
    assert any("device work" in choice.tasks for choice in choices) == ("keep_last" not in options)


TEXTS = st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1, max_size=9)
VALUES = st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False, allow_infinity=False) | TEXTS
RANGES = st.recursive(
    st.just([]),
    lambda inner: st.lists(st.tuples(TEXTS, st.dictionaries(st.sampled_from("abc"), VALUES), inner), max_size=3),
)


@STORES
@settings(max_examples=15)
@given(RANGES)
def test_any_nesting_of_ranges_comes_back_with_its_typed_arguments(tmp_path_factory, store, ranges):
    def run(ranges, parent):
        for name, values, inner in ranges:
            with kp.annotate(name, **values):
                expected.append((name, parent, [(key, type(value), value) for key, value in sorted(values.items())]))
                run(inner, name)

    expected, path = [], tmp_path_factory.mktemp("ranges") / "a.pftrace"
    with kp.record(path, **store):
        run([("all", {}, ranges)], None)
    found = [one for one in Seen(path).slices if one.category == "user_annotation"]
    typed = [[(key, type(value), value) for key, value in sorted(one.args.items())] for one in found]
    assert [(one.name, one.parent, values) for one, values in zip(found, typed, strict=True)] == expected


@STORES
def test_a_description_longer_than_a_chunk_is_kept_whole(tmp_path, store):
    def annotate(letter):
        for _ in range(3):
            with kp.annotate(letter, text=f"{letter}é" * 200_000):
                kp.mark("inside", text=letter * 70_000)

    with kp.record(tmp_path / "a.pftrace", **store) as recording:
        threads = [threading.Thread(target=annotate, args=letter) for letter in "ab"]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    found = [
        (row["name"], row["args"]["text"]) for row in rows(recording.trace.table("events")) if "text" in row["args"]
    ]
    expected = [(letter, f"{letter}é" * 200_000) for letter in "ab"] + [("inside", letter * 70_000) for letter in "ab"]
    assert sorted(found) == sorted(expected * 3) and not recording.trace.notes


def test_short_lived_threads_keep_their_tracks_and_take_no_chunk_each():
    def serve(number):
        with kp.annotate(f"request {number}"):
            kp.counter("served", number)

    with kp.record() as recording:
        before = psutil.Process().memory_info().rss
        for number in range(2000):
            (thread := threading.Thread(target=serve, args=[number], name=f"server {number}")).start()
            thread.join()
        grown = psutil.Process().memory_info().rss - before
    requests = [row for row in rows(recording.trace.table("events")) if row["name"].startswith("request")]
    assert [row["track"].partition(" (")[2] for row in requests] == [f"server {number})" for number in range(2000)]
    assert grown < 2000 * 4096  # a chunk touches two pages


@STORES
def test_a_garbage_collection_says_what_it_collected(tmp_path, store):
    gc.collect()
    with kp.record(tmp_path / "a.pftrace", **store):
        cycle = []
        cycle.append(cycle)
        del cycle
        collected = gc.collect()
        kp.step()
    full = [one.args for one in Seen(tmp_path / "a.pftrace").named("garbage collection") if one.args["generation"] == 2]
    assert full == [{"generation": 2, "collected": collected}] and collected > 0


def test_a_damaged_description_costs_only_its_own_calls(tmp_path):
    with kp.record(tmp_path / "a.pftrace", keep_last=9):
        kp.mark("intact"), kp.mark("spoilt"), kp.mark("spoilt"), kp.step()
        content = next(tmp_path.glob("*.flight")).read_bytes()
    own_pid = f'"pid": {os.getpid()}'.encode()
    dead = content.replace(b"spoilt", b"spoiLt").replace(own_pid, b'"pid": 0'.ljust(len(own_pid)))
    (tmp_path / "b.flight").write_bytes(dead)
    kprof("recover", "b.flight", "-o", "b.pftrace", cwd=tmp_path)
    assert reasons(kp.load(tmp_path / "b.pftrace"))["torn_record"] == 2
    assert {"intact", "spoilt", "spoiLt"} & {one.name for one in Seen(tmp_path / "b.pftrace").slices} == {"intact"}


def test_the_function_and_the_command_show_the_same_options():
    declared = [field.name for field in dataclasses.fields(RecordOptions) if field.init]
    shown = " ".join(kprof("run", "--help").stdout.split())
    assert list(inspect.signature(kp.record).parameters) == ["path", *declared, "give_way", "enabled"]
    assert [name for name in declared if f"--{name.replace('_', '-')} " not in shown] == []
    with pytest.raises(TypeError, match=r"^record\(\): got an unexpected keyword argument 'shape'"):
        kp.record(shape=True)
