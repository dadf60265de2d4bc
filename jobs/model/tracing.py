"""Spans for a job's submit, wait and run, and the W3C trace context that joins them.

lowtide never loads OpenTelemetry itself. A process that has not set it up has nowhere to send
spans, so there a job's context is only handed on. Every child process imports this.
"""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span

HEADERS = ("traceparent", "tracestate")
_MODULE = "opentelemetry.trace"

Trace = dict[str, str]  # those of the headers that have a value


def is_on() -> bool:
    """Libraries load OpenTelemetry unasked, so it must also have been set up, or have a span."""
    if _MODULE not in sys.modules:
        return False
    from opentelemetry import trace

    is_set_up = not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    return is_set_up or trace.get_current_span().get_span_context().is_valid


@contextmanager
def submitting(parent: Trace, attributes: Mapping[str, Any]) -> Iterator[tuple["Span", Trace]]:
    """Without a `parent`, the span is a child of the caller's current one."""
    from opentelemetry import trace

    with trace.get_tracer("lowtide").start_as_current_span(
        "lowtide.submit",
        _to_context(parent) if parent else None,
        trace.SpanKind.PRODUCER,
        _named(attributes),
    ) as span:
        yield span, _to_trace(span) or parent


class RunSpan:
    """One execution. `trace` is the context for whatever it does."""

    def __init__(
        self, name: str, parent: Trace, attributes: Mapping[str, Any], waited_s: float | None
    ) -> None:
        from opentelemetry import trace

        tracer, context, now_ns = trace.get_tracer("lowtide"), _to_context(parent), time.time_ns()
        named = _named(attributes)
        if parent and waited_s is not None:
            # No process is there while a job waits, so its span is made afterwards.
            since_ns = now_ns - round(waited_s * 1e9)
            wait = tracer.start_span("lowtide.wait", context, attributes=named, start_time=since_ns)
            wait.end(now_ns)
        kind = trace.SpanKind.CONSUMER
        self._span = tracer.start_span(name, context, kind, named, start_time=now_ns)
        self.trace = _to_trace(self._span) or parent

    def end(self, attributes: Mapping[str, Any], error: str | None) -> None:
        from opentelemetry.trace import StatusCode

        self._span.set_attributes(_named(attributes))
        if error is not None:
            self._span.set_status(StatusCode.ERROR, error)
        self._span.end()


def adopt(trace: Trace) -> None:
    """Makes a function's own spans children of its run, and never of an earlier job's."""
    if _MODULE in sys.modules:
        from opentelemetry import context

        context.attach(_to_context(trace))


def _named(attributes: Mapping[str, Any]) -> dict[str, Any]:
    known = {f"lowtide.{name}": value for name, value in attributes.items() if value is not None}
    return known | {"messaging.system": "lowtide"}


def _to_context(trace: Trace) -> "Context":
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator().extract(trace)


def _to_trace(span: "Span") -> Trace:
    """Empty if no SDK is set up and the span has no parent."""
    from opentelemetry.trace import set_span_in_context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    trace: Trace = {}
    TraceContextTextMapPropagator().inject(trace, set_span_in_context(span))
    return trace
