"""Makes the HTML report of a job, which has both its summary and its explanation, whichever the user asked for."""

from __future__ import annotations

from dataclasses import replace

from kprof_trace.api import explaining, summarizing
from kprof_trace.api.inputs import Inputs
from kprof_trace.errors import TraceError
from kprof_trace.report import document
from kprof_trace.report.base import Report


def of_summary(summarized: summarizing.Summarized) -> str:
    inputs = Inputs([summarized.timeline], summarized.inputs.title)
    if summarized.inputs.filters.devices:  # without some of its devices, a job's waits would have no cause
        inputs = replace(summarized.inputs, filters=replace(summarized.inputs.filters, devices=None))
    try:
        explained = explaining.run(inputs, summarized.hints)
    except TraceError as error:
        return _of_job(summarized, str(error))
    return _of_job(summarized, explained.report)


def of_explanation(explained: explaining.Explained) -> str:
    inputs = Inputs([explained.timeline], explained.title)
    return _of_job(summarizing.run(inputs, explained.hints, with_charts=True), explained.report)


def _of_job(summarized: summarizing.Summarized, explanation: Report | str) -> str:
    assert summarized.charts is not None
    return document.of_job(summarized.inputs.title, explanation, summarized.report, summarized.charts)
