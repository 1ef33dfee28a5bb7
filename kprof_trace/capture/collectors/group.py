"""Runs the collectors of one recording, so that none can break the job or another collector."""

from __future__ import annotations

import importlib.util
import sys
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from kprof_trace._native import Tag, raw_clock_ns
from kprof_trace.capture.collectors.annotations import AnnotationCollector
from kprof_trace.capture.collectors.base import Collector, Converter, Lookout
from kprof_trace.capture.collectors.cuda.stream_ranges import StreamRangeCollector
from kprof_trace.capture.collectors.registry import RUNTIMES, choose_collectors
from kprof_trace.capture.context import Context, Machine, Stop
from kprof_trace.capture.journal.base import Drained, Journal
from kprof_trace.capture.journal.decoders import HOST, join
from kprof_trace.capture.process import handlers
from kprof_trace.capture.process.announce import say
from kprof_trace.capture.process.imports import ImportWatcher
from kprof_trace.errors import RecordingError, TraceError
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.model.tables import Step
from kprof_trace.passes.enrich import Enricher, call_sites
from kprof_trace.util.text import duration

_Result = TypeVar("_Result")
_Converters = dict[str, list[tuple[str, Converter]]]  # by runtime, each with its collector's title
_QUICKLY_SAVED = 50_000  # events, in about a fifth of a second


class Collectors:
    """A runtime's collectors join when the job imports it, at the stage that the others have reached."""

    def __init__(self, context: Context, journal: Journal) -> None:
        self.context, self.journal = context, journal
        self._runtimes: dict[Collector, str] = {}  # of those that have not failed, in the order in which they joined
        self._started: list[Collector] = []
        self._step_followers: list[Collector] = []
        self._lookouts: list[Lookout] = []
        self._provided: set[str] = set()
        self._enricher = Enricher(context.diagnostics, context.replay_numbers, context.captures)
        self._imports = ImportWatcher()
        self._is_collecting = self._is_watching = self._was_cut = False
        self._since = 0
        self._lock = threading.RLock()

    def open(self) -> None:
        """Raises TraceError if the recording cannot begin, as when another profiler is in the way."""
        context = self.context
        if context.options.mirror and importlib.util.find_spec("tinygrad") is None:
            raise RecordingError("mirror needs tinygrad: install kprof_trace with its tinygrad extra")
        for name in (HOST, *context.options.runtimes):
            module = RUNTIMES[name].module
            if module is None or sys.modules.get(module) is not None:
                self._check(name)
        self.journal.open()
        context.children_before += context.children_cpu_ns()
        for name in (HOST, *context.options.runtimes):
            if make := RUNTIMES[name].lookout:
                post = partial(self._guarded, name, partial(self._post, make))
                self._imports.when_imported(RUNTIMES[name].module or "sys", post)
        self._guarded(HOST, partial(self._join, HOST, is_importing=False))

    def warm_up(self) -> None:
        with self._lock:
            for lookout in self._lookouts:
                lookout.step_aside()
            if not self._is_watching:
                self._is_watching = True
                for name in self.context.options.runtimes:
                    module = RUNTIMES[name].module or "sys"
                    self._imports.when_imported(module, partial(self._join_now, name, module not in sys.modules))
            self._call(self._runtimes, lambda collector: collector.warm_up())

    def start(self) -> None:
        """Start or resume, unless they are collecting. The host's go last, so that its ranges lie inside the rest."""
        with self._lock:
            if not self._is_collecting:
                self.warm_up()
                self._sample_clock()
                self._is_collecting, self._since = True, raw_clock_ns()
                self._call(sorted(self._runtimes, key=lambda one: self._runtimes[one] == HOST), self._start)

    def add_step(self, step: Step) -> None:
        self.journal.add_step(step)
        for collector in self._step_followers:  # this is `_call`, without its cost for each step
            try:
                collector.on_step(step)
            except Exception as error:
                self._fail(collector, error)

    def add_pause(self, start: int) -> int:
        """Record that we have blocked the job from then until now, and return now."""
        self._call(self._step_followers, lambda collector: collector.on_pause())
        self.journal.write(Tag.PAUSE, start, now := raw_clock_ns())
        return now

    def add_sample(self, name: object, value: Any) -> None:
        if collector := self.context.collectors.get(AnnotationCollector):
            collector.add_sample(name, value)

    def begin_stream_range(self, name: object, args: dict[str, Any], stream: object) -> Callable[[], None] | None:
        collector: StreamRangeCollector | None = self.context.collectors.get(StreamRangeCollector)
        return collector.begin_range(name, args, stream) if collector else None

    def has_many_events(self) -> bool:
        waiting = self.journal.count_events() + sum(self._each(lambda one: one.count_events()))
        return waiting > _QUICKLY_SAVED or self._was_cut

    def mark_interruption(self, cause: str) -> None:
        self._each(lambda collector: collector.mark_interruption(cause))
        self.journal.mark_interruption()

    def can_stop(self) -> bool:
        """Whether they can stop on this thread now, and with no harm to the job."""
        return all(self._each(lambda collector: collector.can_stop())) and not self.would_harm_by_stopping()

    def can_be_cut(self, *, between_steps: bool) -> bool:
        return all(self._each(lambda one: one.can_be_cut(between_steps=between_steps))) and self.can_stop()

    def would_harm_by_stopping(self) -> bool:
        return any(self._each(lambda collector: collector.would_harm_by_stopping()))

    def has_much_to_convert(self) -> bool:
        return any(self._each(lambda collector: collector.has_much_to_convert()))

    def drain(self, why: Stop) -> Callable[[], tuple[Part, Part]]:
        """Stop collecting. The function returned gives one enriched part, and the journal's provisional one."""
        context = self.context
        with self._lock:
            self._sample_clock()
            for thread in threading.enumerate():
                context.name_thread(thread)
            self._is_collecting, stopped_at, context.stopped_at_unix = False, raw_clock_ns(), time.time_ns()
            self._was_cut |= why.is_cut
            for gap in context.gpu_gaps.take(self._since, stopped_at) if self._since else ():
                self.journal.write(Tag.GPU_UNSEEN, *gap)
            self._each(lambda collector: collector.stop(why))
            if why.is_last and (paused := context.pauses.total_ns):
                context.diagnostics.add(Reason.PAUSES_CUT_OUT, detail=duration(paused))
                context.diagnostics.add(Reason.OPERATORS_DISTURBED, int(context.options.watches_operators))
        read_journal = self._guarded("journal", partial(self.journal.drain, why, stopped_at)) or Drained
        converters = self._drain_collectors()
        since = context.clock.from_raw(np.array([self._since]))
        remover = context.pauses.remover(context.clock.from_raw)

        def without_pauses(part: Part) -> Part:
            if not remover:
                return part
            part = remover.remove(part)
            # A garbage collection or a Python call within a pause was ours, and has no length now.
            is_unwanted = (part.events.duration == 0) | (context.options.only is not None)
            return part.take(np.flatnonzero(~(part.events.are(Kind.GC | Kind.PYTHON) & is_unwanted)))

        def convert() -> tuple[Part, Part]:
            drained = self._guarded("journal", read_journal) or Drained()
            part = without_pauses(drained.add_stacks(self._converted(drained.parts, converters)))
            if context.options.window.is_timed:  # it has no warm-up, so of earlier launches only the last few are seen
                part = part.without(np.flatnonzero(part.events.have(Trait.LAUNCHED_EARLIER)))
            part = self._enricher.enrich(part, int(remover.unpaused(since)[0] if remover else since[0]))
            if len(drained.open_events.events):
                part = call_sites.attach(part, without_pauses(drained.open_events))
            return part, drained.provisional

        return convert

    def close(self) -> None:
        self._release(lambda collector: collector.close())
        self.journal.close()

    def abandon(self) -> None:
        self._release(lambda collector: collector.abandon())

    def _check(self, name: str) -> None:
        options = self.context.options
        try:
            for choice in choose_collectors(name, options, Machine(RUNTIMES[name].may_have_gpu())):
                choice.collector.check(options, choice.tasks)
        except TraceError:
            raise
        except Exception as error:  # it will recur when the runtime joins, and be noted then
            handlers.reraise_if_the_jobs(error)

    def _post(self, make: Callable[[Context], Lookout]) -> None:
        self._lookouts.append(lookout := make(self.context))
        self.context.collectors[type(lookout)] = lookout

    def _join_now(self, name: str, is_importing: bool) -> None:
        context = self.context
        with context.exclusive(), self._lock:
            with context.own_children():
                joined = self._guarded(name, partial(self._join, name, is_importing)) or []
            self._call(joined, lambda collector: collector.warm_up())
            if self._is_collecting:
                self._sample_clock()
                self._call(joined, self._start)

    def _join(self, name: str, is_importing: bool) -> list[Collector]:
        context, options, joined = self.context, self.context.options, []
        context.machine = Machine(RUNTIMES[name].may_have_gpu(), is_importing)
        obstacles: dict[Reason, dict[str, None]] = {}  # several collectors may have the same one
        for chosen, tasks, obstacle in list(choose_collectors(name, options, context.machine, self._provided)):
            if obstacle:
                obstacles.setdefault(chosen.if_unavailable, {})[obstacle] = None
            if obstacle and options.window.keep:
                say(f"keep_last will keep no {tasks[0]}, because {obstacle}")
            if not obstacle and (collector := self._guarded(f"{name}'s {tasks[0]}", partial(chosen, context))):
                context.collectors[chosen], self._runtimes[collector] = collector, name
                self._provided.update(tasks)
                joined.append(collector)
        for reason, texts in obstacles.items():
            context.diagnostics.add(reason, len(texts), detail="; ".join(texts))
        return joined

    def _start(self, collector: Collector) -> None:
        if collector in self._started:
            collector.resume()
            return
        self._started.append(collector)
        self._step_followers += [collector] if type(collector).on_step is not Collector.on_step else []
        collector.start(self.journal)

    def _drain_collectors(self) -> _Converters:
        converters: _Converters = {}
        for runtime, title, convert in self._each(lambda one: (self._runtimes[one], self._title(one), one.drain())):
            converters.setdefault(runtime, []).append((title, convert))
        return converters

    def _converted(self, parts: dict[str, Part], converters: _Converters) -> Part:
        """Both arguments are emptied on the way, so that what has been converted is freed."""
        for runtime, pending in converters.items():
            parts.setdefault(runtime, Part())
            while pending:
                title, convert = pending.pop()
                parts[runtime] = self._guarded(title, partial(convert, parts[runtime])) or parts[runtime]
        return join([parts.pop(runtime) for runtime in list(parts)])

    def _release(self, action: Callable[[Collector], None]) -> None:
        self._is_watching = True  # so that nothing begins to watch again
        self._imports.close()
        self._call(self._runtimes, action)
        while self._lookouts:
            self._guarded("lookout", self._lookouts.pop().close)
        self._runtimes, self._started, self._step_followers = {}, [], []
        self.context.collectors.clear()

    def _sample_clock(self) -> None:
        if jump := self.context.clock.sample():
            self.context.diagnostics.add(Reason.CLOCK_STEPPED, detail=f"by {duration(jump)}")

    def _each(self, action: Callable[[Collector], _Result]) -> list[_Result]:
        return self._call([collector for collector in list(self._runtimes) if collector in self._started], action)

    def _call(self, collectors: Iterable[Collector], action: Callable[[Collector], _Result]) -> list[_Result]:
        """Return the results of those that did not fail. One that fails is closed, and never called again."""
        results = []
        for collector in filter(self._runtimes.__contains__, list(collectors)):
            try:
                results.append(action(collector))
            except Exception as error:
                self._fail(collector, error)
        return results

    def _fail(self, collector: Collector, error: Exception) -> None:
        title = self._title(collector)
        self._note(title, error)
        self._runtimes.pop(collector, None)
        self._step_followers = [other for other in self._step_followers if other is not collector]
        self._guarded(title, collector.close)

    def _guarded(self, title: str, action: Callable[[], _Result]) -> _Result | None:
        try:
            return action()
        except Exception as error:
            self._note(title, error)
            return None

    def _note(self, title: str, error: Exception) -> None:
        handlers.reraise_if_the_jobs(error)
        self.context.diagnostics.add(Reason.SOURCE_FAILED, detail=f"{title}: {type(error).__name__}: {error}")

    def _title(self, collector: Collector) -> str:
        return f"{self._runtimes.get(collector, HOST)}'s {collector.provides[0]}"
