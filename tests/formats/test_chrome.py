"""The general Chrome trace format."""

import json

from hypothesis import given
from hypothesis import strategies as st

import kprof_trace as kp
from tests.support import Seen, converted, reasons, rows, run, script, write


def event(phase, ts, name="a", tid=1, **fields):
    return {"ph": phase, "ts": ts, "name": name, "pid": 1, "tid": tid, **fields}


def test_begin_and_end_pair_up_in_any_order(tmp_path):
    events = [
        event("E", 9, args={"result": 2}),
        event("B", 2, "inner"),
        event("B", 1, "outer", args={"input": 1}),
        event("E", 3),
        event("E", 0.5, "before the capture"),
        event("B", 5, "never ends", tid=2),
    ]
    seen, notes = converted(tmp_path, json.dumps(events))
    assert seen.spans == [("inner", 2000, 1000), ("never ends", 5000, 4000), ("outer", 1000, 8000)]
    assert seen.one("outer").args == {"input": 1, "result": 2}
    assert seen.one("never ends").args == {"kprof_repaired": "unclosed_slice"}
    assert notes == {"end_without_begin": 1, "unclosed_slice": 1}


def test_async_slices_pair_by_id_across_threads(tmp_path):
    events = [event("b", 1, id=1), event("b", 2, id="0x2"), event("e", 5, id=1, tid=2), event("e", 9, "", id="0x2")]
    seen, notes = converted(tmp_path, json.dumps([*events, event("S", 3, "old", id=7), event("F", 4, "old", id=7)]))
    assert (seen.spans, notes) == ([("a", 1000, 4000), ("a", 2000, 7000), ("old", 3000, 1000)], {})


def test_flows_chain_and_bind_as_the_format_says(tmp_path):
    events = [
        event("X", ts, name, tid, dur=dur) for name, ts, dur, tid in [("a", 1, 5, 1), ("b", 10, 5, 2), ("c", 30, 5, 3)]
    ]
    events += [event("s", 2, id=1), event("t", 12, id=1, tid=2), event("f", 20, id=1, tid=3), event("f", 3, id=2)]
    events += [event("X", 0.5, "loop", 4, dur=99), event("s", 31, id=3, tid=3), event("f", 50, id=3, tid=4, bp="e")]
    events += [
        event("X", 60, "out", dur=1, bind_id="0x9", flow_out=True),
        event("X", 70, "in", dur=1, bind_id="0x9", flow_in=True),
    ]
    seen, notes = converted(tmp_path, json.dumps(events))
    assert seen.arrow_names == [("a", "b"), ("b", "c"), ("out", "in")]
    assert notes == {"unmatched_flow": 1, "arrow_backwards": 1}


def test_names_counters_and_other_phases(tmp_path):
    events = [
        event("M", 0, "process_name", args={"name": "Browser"}),
        event("M", 0, "thread_name", args={"name": "old name"}),
        event("M", 0, "thread_name", args={"name": "Main"}),
        event("i", 0, "origin", tts=5),
        event("C", 2, "heap", args={"used": 3, "free": "4.5", "note": "full"}),
        event("O", 3, id=1),
        {},
        7,
    ]
    seen, notes = converted(tmp_path, json.dumps(events))
    assert [(s.name, s.ts, s.row[1:], s.args) for s in seen.slices] == [
        ("origin", 0, ("Browser 1", "thread 1 (Main)"), {"tts": 5})
    ]
    assert seen.counters == {("Browser 1", "heap used"): [(2000, 3)], ("Browser 1", "heap free"): [(2000, 4.5)]}
    assert notes == {"counter_not_numeric": 1, "unsupported_phase": 1, "not_an_event": 2}


def test_negative_times_get_one_shift(tmp_path):
    seen, notes = converted(tmp_path, json.dumps([event("X", -5, dur=2), event("X", 1, "b", dur=1)]))
    assert (seen.spans, notes) == ([("a", 0, 2000), ("b", 6000, 1000)], {"times_shifted": 1})


def test_one_event_per_line(tmp_path):
    seen, notes = converted(tmp_path, "\n".join(json.dumps(event("X", ts, dur=1)) for ts in (1, 3)))
    assert (seen.spans, notes) == ([("a", 1000, 1000), ("a", 3000, 1000)], {})


def test_a_real_viztracer_profile(tmp_path):
    import sys

    job = script(tmp_path, "def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)\nfib(6)")
    run(sys.executable, "-m", "viztracer", "--quiet", "-o", tmp_path / "viz.json", job)
    seen = Seen(kp.load(tmp_path / "viz.json").save(tmp_path / "viz.pftrace"))
    assert sum(found.name.startswith("fib ") for found in seen.slices) == 25


any_event = st.fixed_dictionaries(
    {"ph": st.sampled_from("XXBEiIRbenCPO?"), "tid": st.sampled_from([1, "1", 2]), "name": st.sampled_from("ab")},
    optional={"ts": st.integers(-3, 9) | st.none(), "dur": st.integers(-1, 5), "id": st.integers(0, 1)},
).map(lambda drawn: drawn | {"args": {"value": 1}})


@given(st.lists(any_event, max_size=30))
def test_every_event_is_written_or_counted(tmp_path, events):
    events.append(event("i", 1))
    trace = kp.load(kp.load(write(tmp_path / "in.json", json.dumps(events))).save(tmp_path / "out.pftrace"))
    notes = reasons(trace)
    dropped = sum(notes.get(reason, 0) for reason in ("untimed_event", "unsupported_phase", "end_without_begin"))
    # A closed pair is two events and one slice.
    begins = sum(drawn["ph"] in "Bb" and drawn.get("ts") is not None for drawn in events)
    written = len(rows(trace.table("events"))) + begins - notes.get("unclosed_slice", 0)
    assert written + len(rows(trace.table("counters"))) + dropped == len(events)
