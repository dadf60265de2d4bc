"""A producer's part of a job's trace."""

from collections.abc import Callable, Iterable
from copy import copy
from typing import cast

from lowtide.jobs.model import tracing
from lowtide.jobs.model.carried import is_header
from lowtide.jobs.model.enqueued import Enqueued
from lowtide.jobs.model.request import JobRequest, Options


def enqueue_traced(
    enqueue: Callable[[Iterable[JobRequest]], list[Enqueued]], requests: Iterable[JobRequest]
) -> list[Enqueued]:
    """Jobs that are stored together share one span, unless they name different traces."""
    if not tracing.is_on() or not (requests := list(requests)):
        return enqueue(requests)
    parent = _trace_of(requests[0])
    is_sound = all(is_header(name, given) for name, given in parent.items())
    if not is_sound or any(_trace_of(request) != parent for request in requests):
        return enqueue(requests)
    with tracing.submitting(parent, {"jobs": len(requests)}) as (span, trace):
        # A caller's tracestate may be longer than ours can be, and that must refuse no job.
        trace = {name: value for name, value in trace.items() if is_header(name, value)}
        jobs = enqueue([_within(trace, request) for request in requests] if trace else requests)
        if len(jobs) == 1:
            span.set_attributes({"lowtide.job": jobs[0].id, "lowtide.duplicate": jobs[0].duplicate})
        return jobs


def _trace_of(request: JobRequest) -> tracing.Trace:
    return {name: cast(str, got) for name in tracing.HEADERS if (got := request.options.get(name))}


def _within(trace: tracing.Trace, request: JobRequest) -> JobRequest:
    traced = copy(request)
    traced.options = cast(Options, request.options | trace)
    return traced
