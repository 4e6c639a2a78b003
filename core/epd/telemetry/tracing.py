"""OpenTelemetry spans, which follow a request through the services in W3C's `traceparent`."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_PROPAGATOR = TraceContextTextMapPropagator()


def configure(service: str) -> None:
    """Export spans over OTLP/HTTP, if the environment names an endpoint."""
    names = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    if not any(os.environ.get(name) for name in names):
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    os.environ.setdefault("OTEL_SERVICE_NAME", f"epd-{service}")
    provider = TracerProvider(resource=Resource.create())
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)


@contextlib.contextmanager
def serving(name: str, headers: Mapping[str, Any]) -> Iterator[trace.Span]:
    """A span under the caller's. A failure shows as its kind, since a message may quote a user."""
    with trace.get_tracer("epd").start_as_current_span(
        name,
        _PROPAGATOR.extract(headers),
        trace.SpanKind.SERVER,
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield span
        except Exception as error:
            span.set_status(trace.StatusCode.ERROR, type(error).__name__)
            raise


def annotate(**attributes: str | int) -> None:
    span = trace.get_current_span()
    span.set_attributes({f"epd.{name}": value for name, value in attributes.items()})


def headers() -> tuple[tuple[str, str], ...]:
    """What makes a call's span a child of the current one."""
    carrier: dict[str, str] = {}
    _PROPAGATOR.inject(carrier)
    return tuple(carrier.items())
