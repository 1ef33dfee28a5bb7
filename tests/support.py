"""Helpers that write small traces, run real processes and read results back through Perfetto."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import jsonschema
import pytest

import kprof_trace as kp
from kprof_trace.model.machine import Gauge
from tests import forked_cli
from tests.perfetto_tools.sql import PerfettoSQL

ROOT = Path(__file__).parent.parent
PUBLIC = Path(os.environ.get("KPROF_TRACES", ROOT.parent / "shared" / "traces"))


def public(name):
    """Return the path of a public trace. These are not part of the project."""
    if not (PUBLIC / name).exists():
        pytest.skip(f"needs the public trace {name}: set KPROF_TRACES to the folder that holds it")
    return PUBLIC / name


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {program} on PATH")


def span(name, ts, dur, cat="cpu_op", pid=41, tid=41, **args):
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}


def launch(ts, correlation, dur=4, tid=41, name="cudaLaunchKernel"):
    return span(name, ts, dur, "cuda_runtime", tid=tid, correlation=correlation)


def kernel(name, ts, dur, correlation=None, stream=7, device=0, cat="kernel", **args):
    ids = {} if correlation is None else {"correlation": correlation}
    return span(name, ts, dur, cat, device, stream, **ids, **args)


def step(number, ts, dur):
    return span(f"ProfilerStep#{number}", ts, dur, "user_annotation")


def document(events, **members):
    return json.dumps({"schemaVersion": 1, **members, "traceEvents": events}, indent=1)


def write(path, content, **members):
    """Write events as a Kineto file, or text or bytes as they are."""
    content = document(content, **members) if isinstance(content, list) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def reasons(trace):
    return {note.reason: note.count for note in trace.notes}


def rows(table):
    """Return a table's rows as dicts, with None for each unknown cell."""
    columns = [column.tolist() for column in table.values()]
    return [dict(zip(table, cells, strict=True)) for cells in zip(*columns, strict=True)]


def run(*command, cwd=None, env=None, status=0, timeout=240):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True, timeout=timeout
    )
    assert status is None or done.returncode == status, done.stdout + done.stderr
    return done


def kprof(*arguments, cwd=None, status=0, **options):
    if arguments[0] == "run" or options:  # these depend on how the interpreter starts and ends
        done = run(sys.executable, "-m", "kprof_trace", *arguments, cwd=cwd, status=status, **options)
    else:
        done = forked_cli.run(list(map(str, arguments)), cwd)
        assert status is None or done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr or arguments[0] == "run"
    if "--json" in arguments and arguments[0] != "run" and 0 < len(done.stdout) < 200_000:
        assert_follows_its_schema(arguments[0], json.loads(done.stdout))
    return done


def assert_follows_its_schema(command, report):
    """Here a key that the published schema lacks is an error too."""

    def closed(schema):
        return schema | {"additionalProperties": False} if "required" in schema else schema

    schema = json.loads((ROOT / "docs" / "schemas" / f"{command}.json").read_text(), object_hook=closed)
    jsonschema.Draft202012Validator(schema).validate(report)


def script(folder, source, name="job.py"):
    return write(folder / name, textwrap.dedent(source))


def python(folder, source, *arguments, **options):
    return run(sys.executable, script(folder, source), *arguments, cwd=folder, **options)


GAUGES = {gauge.title for gauge in Gauge}


class Slice(NamedTuple):
    name: str
    ts: int
    dur: int
    category: str
    row: tuple  # "" for the job, and then the names of the tracks down to its own
    parent: str | None
    args: dict


class Seen:
    """What Perfetto reads from a file. It must report no error and no skipped packet."""

    def __init__(self, path, *queries):
        with PerfettoSQL(path) as trace:
            silent = "select name from stats where value and name glob '*tokenizer_[se]*'"
            assert trace.errors() + trace.query(silent) == []
            tracks = {t["id"]: t for t in trace.query("select id, name, parent_id from track")}
            values = defaultdict(dict)
            for arg in trace.query("select * from args where key glob 'debug.*' or key glob 'args.*'"):
                value = {"int": "int_value", "uint": "int_value", "bool": "int_value", "real": "real_value"}
                value = arg[value.get(arg["value_type"], "string_value")]
                values[arg["arg_set_id"]][arg["key"].partition(".")[2]] = (
                    bool(value) if arg["value_type"] == "bool" else value
                )
            found = {s["id"]: s for s in trace.query("select * from slice order by ts, depth, id")}
            flows = trace.query("select slice_out, slice_in from flow")
            samples = trace.query("select track_id, ts, value from counter order by ts")
            self.answers = [trace.query(query) for query in queries]

        is_released = Path(path).is_relative_to(ROOT / "tests" / "data")  # such a file has one root for everything

        def names_of(track):
            return () if track is None else (*names_of(tracks[track]["parent_id"]), tracks[track]["name"])

        def row(track):
            root, *below = names_of(track)
            is_of_whole_job = below and (is_released or (root or "").startswith("CPU threads"))
            return ("", *below) if is_of_whole_job else ("", root, *below)

        by_id = {
            key: Slice(
                s["name"] or "",
                s["ts"],
                s["dur"],
                s["category"],
                row(s["track_id"]),
                found[s["parent_id"]]["name"] if s["parent_id"] is not None else None,
                values[s["arg_set_id"]],
            )
            for key, s in found.items()
        }
        self.overview = [one for one in by_id.values() if one.category == "overview"]  # it repeats the work
        self.sampled = [one for one in by_id.values() if one.category == "python_sample"]  # these come by chance
        self.slices = [one for one in by_id.values() if one.category not in ("overview", "python_sample")]
        self.arrows = [(by_id[flow["slice_out"]], by_id[flow["slice_in"]]) for flow in flows]
        self.counters, self.machine = defaultdict(list), defaultdict(list)
        for sample in samples:
            names = row(sample["track_id"])[1:]
            is_reading = len(names) > 1 and names[-1] in GAUGES
            (self.machine[names[-1]] if is_reading else self.counters[names]).append((sample["ts"], sample["value"]))

    def named(self, name):
        return [found for found in self.slices if found.name == name]

    def one(self, name):
        (found,) = self.named(name)
        return found

    @property
    def spans(self):
        return sorted(found[:3] for found in self.slices)

    @property
    def arrow_names(self):
        return sorted((source.name, target.name) for source, target in self.arrows)


def converted(folder, content, **members):
    """Convert a trace. Returns what Perfetto sees, and the counts of its notes."""
    trace = kp.load(write(folder / "in.json", content, **members))
    return Seen(trace.save(folder / "out.pftrace")), reasons(trace)


# For a test of what a real job's times show. A busy machine can stall any job, and that is then what they show.
needs_a_quiet_moment = pytest.mark.flaky(reruns=2)
