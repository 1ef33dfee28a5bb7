"""A recording measures its own cost, stores it, and leaves no sign of the measuring."""

import pytest
import torch

import kprof_trace as kp
from kprof_trace.capture.collectors import calibration
from kprof_trace.model.event_costs import EventCosts

OPERATORS = {"operator_ns", "nesting_gap_ns", "range_ns"}
FRAMES = {"frame_ns", "shortest_frame_ns", "interpreter_share"}


@pytest.fixture(autouse=True)
def _measures_anew(monkeypatch):
    calibration.forget()
    monkeypatch.setattr(calibration, "BUDGET_NS", 10**11)


def costs(trace):
    return [rank.event_costs for rank in trace._timeline.ranks]


def record(path=None, **options):
    x = torch.ones(3)
    with kp.record(path, **options) as recording:
        for _ in range(3):
            with kp.annotate("mine"):
                x.exp()
            kp.step()
    return recording.trace


@pytest.mark.parametrize(
    ("options", "measured"),
    [
        ({"engine": "native"}, OPERATORS),
        ({"ops": True, "modules": True}, OPERATORS | {"module_ns"}),
        ({"keep_last": 3}, OPERATORS),
        ({"engine": "kineto", "flush_every": 1}, OPERATORS),
        ({"stacks": True, "memory": True}, OPERATORS | FRAMES | {"module_ns"}),
    ],
)
def test_costs_are_stored_and_the_measuring_leaves_no_event(tmp_path, options, measured):
    state = torch.get_rng_state()
    record(tmp_path / "run.pftrace", **options)
    trace = kp.load(tmp_path / "run.pftrace")
    assert set(costs(trace)[0].known()) == measured
    names = {part.name(row) for _, part in trace._timeline.load() for row in range(len(part.events))}
    assert {name for name in names if name.startswith("aten::")} == {"aten::exp"}
    assert "mine" in names
    assert not {"outer", "inner"} & names
    assert not [name for name in names if "/calibration.py" in name]
    assert torch.equal(state, torch.get_rng_state())


def test_costs_survive_json_filters_and_merging(tmp_path):
    paths = [tmp_path / "a.pftrace", tmp_path / "b.json"]
    measured = [costs(record(path))[0] for path in paths]
    assert all(one.operator_ns is not None for one in measured)
    kp.merge(paths).select(steps="1:2").save(tmp_path / "merged.json")
    assert set(costs(kp.load(tmp_path / "merged.json"))) == set(measured)


def test_the_jobs_own_observers_and_modes_see_no_measuring(tmp_path):
    with torch.profiler.profile() as profile:
        assert costs(record(engine="native"))[0].operator_ns is None
    assert not {"aten::t", "aten::neg"} & {event.name for event in profile.events()}

    observer = torch.profiler.ExecutionTraceObserver().register_callback(str(tmp_path / "execution.json"))
    observer.start()
    try:
        record(engine="native")
    finally:
        observer.unregister_callback()
    assert "aten::neg" not in (tmp_path / "execution.json").read_text()

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.add(function)
            return function(*args, **kwargs or {})

    seen = set()
    with Mode():
        assert costs(record(engine="native"))[0].operator_ns is not None
    assert torch.neg not in seen


@pytest.mark.parametrize("engine", ["native", "kineto"])
def test_a_measurement_that_runs_out_of_time_is_dropped(monkeypatch, engine):
    monkeypatch.setattr(calibration, "BUDGET_NS", -1)
    trace = record(engine=engine)
    assert costs(trace) == [EventCosts()]
    assert trace.notes == []


@pytest.mark.parametrize("wrong", [{"operator_ns": -1}, {"range_ns": float("nan")}, {"interpreter_share": 2}])
def test_impossible_costs_are_refused(wrong):
    with pytest.raises(ValueError, match="out of range"):
        EventCosts(**wrong)
