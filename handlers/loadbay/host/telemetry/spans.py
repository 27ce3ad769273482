"""OpenTelemetry's spans of requests. Nothing of it is imported unless the `OTEL_*` variables ask for them.

A span names an error by its type alone, since a message may quote the request.
"""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, ClassVar

from loadbay.failures import summary
from loadbay.host.telemetry.tags import RequestTag, about, current_requests

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.trace import Span, Tracer

log = logging.getLogger("loadbay")

Attributes = Mapping[str, str | int]

_SWITCHES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_TRACES_EXPORTER")
_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_EXPORT_MILLISECONDS = 500  # The SDK waits 5 s, and TorchServe ends its workers with SIGKILL.
_FLUSH_SECONDS = 1.5


def wanted_exporters(variables: Mapping[str, str]) -> list[str]:
    """The names of their entry points. There are none while tracing is off."""

    def setting(name: str) -> str:
        return variables.get(name, "").strip().lower()

    if setting("OTEL_SDK_DISABLED") == "true" or not any(map(setting, _SWITCHES)):
        return []
    protocol = setting("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or setting("OTEL_EXPORTER_OTLP_PROTOCOL")
    otlp = _OTLP_EXPORTERS.get(protocol or "http/protobuf", f"otlp over {protocol}")
    names = [name.strip() for name in (setting("OTEL_TRACES_EXPORTER") or "otlp").split(",")]
    return [otlp if name == "otlp" else name for name in names if name not in ("", "none")]


class Spans:
    """Makes and exports this process's spans."""

    current: ClassVar[Spans | None] = None

    def __init__(self, provider: TracerProvider) -> None:
        from opentelemetry.propagate import extract

        self._provider, self._extract = provider, extract
        self.tracer = provider.get_tracer("loadbay")

    @classmethod
    def begin(cls, archive: str) -> None:
        """It starts a thread, so a fork server must have been split off before."""
        if before := cls.current:
            cls.current = None
            threading.Thread(target=before._provider.shutdown, name="loadbay-spans", daemon=True).start()
        if not (exporters := wanted_exporters(os.environ)):
            return
        try:
            cls.current = cls(_provider(exporters, archive))
        except ImportError as error:
            log.warning("loadbay: no spans are sent without the extra `otel`: %s", summary(error))
        except Exception as error:  # A cluster may set the variables for every pod, so the models serve on.
            log.warning("loadbay: no spans are sent. Check the OTEL_* variables: %s", summary(error))

    @classmethod
    def flush(cls) -> None:
        """A collector that is down must not hold up a stop."""
        if spans := cls.current:
            sending = threading.Thread(target=spans._provider.force_flush, name="loadbay-spans", daemon=True)
            sending.start()
            sending.join(_FLUSH_SECONDS)

    def request(self, model: str, headers: Mapping[str, str], attributes: Attributes) -> RequestSpan | None:
        """None if the request is not sampled."""
        from opentelemetry.context import Context
        from opentelemetry.trace import SpanKind

        attributes = {"loadbay.model": model, **attributes}
        parent = self._extract(headers, Context())
        span = self.tracer.start_span(f"request {model}", parent, SpanKind.SERVER, attributes)
        return RequestSpan(self.tracer, span) if span.is_recording() else None


class RequestSpan:
    """A request's span, and under it one stage at a time: the queue, then a batch."""

    def __init__(self, tracer: Tracer, span: Span) -> None:
        self._tracer, self._span = tracer, span
        self._stage: Span | None = None
        self._attributes: Attributes = {}
        self._lock = threading.Lock()

    def enter(self, stage: str, attributes: Attributes) -> Span | None:
        """Gives the stage's span. The instances of one envelope enter a batch together, and share it."""
        with self._lock:
            if attributes != self._attributes and self._span.is_recording():
                if self._stage:
                    self._stage.end()
                self._stage = _child(self._tracer, self._span, stage, attributes)
                self._attributes = attributes
            return self._stage

    def end(self, status: int, error_type: str | None = None) -> None:
        """As OpenTelemetry has it for a server, a client's mistake is no error."""
        with self._lock:
            if not self._span.is_recording():
                return
            self._span.set_attribute("http.response.status_code", status)
            for span in filter(None, [self._stage, self._span]):
                _end(span, (error_type or str(status)) if status >= 500 else None)


def as_parent(requests: Sequence[RequestTag]) -> AbstractContextManager[object]:
    """Spans that a user's own code starts go under the first traced request's."""
    if Spans.current and (span := next((one.span for one in requests if one.span), None)):
        from opentelemetry.trace import use_span

        return use_span(span, record_exception=False, set_status_on_exception=False)
    return nullcontext()


def peer_call(model: str, revision: str, method: str) -> AbstractContextManager[None]:
    """Around a pipeline's call. Each request that it serves gets a span of it, so that its trace is whole."""
    if not Spans.current:
        return about(model)
    attributes = {"loadbay.model": model, "loadbay.revision": revision, "loadbay.method": method}
    return _traced_call(Spans.current.tracer, model, attributes)


@contextmanager
def _traced_call(tracer: Tracer, model: str, attributes: Attributes) -> Iterator[None]:
    outer = current_requests.get()
    spans = {one: _child(tracer, one.span, f"call {model}", attributes) for one in set(outer) if one.span}
    inner = [RequestTag(one.id, spans.get(one)) for one in outer]
    error_type = None
    try:
        with about(model, inner), as_parent(inner):
            yield
    except BaseException as error:
        error_type = type(error).__name__
        raise
    finally:
        for span in spans.values():
            _end(span, error_type)


def _child(tracer: Tracer, parent: Span, name: str, attributes: Attributes) -> Span:
    from opentelemetry.trace import set_span_in_context

    return tracer.start_span(name, set_span_in_context(parent), attributes=attributes)


def _end(span: Span, error_type: str | None) -> None:
    if error_type:
        from opentelemetry.trace import StatusCode

        span.set_attribute("error.type", error_type)
        span.set_status(StatusCode.ERROR)
    span.end()


def _provider(exporters: Sequence[str], archive: str) -> TracerProvider:
    """The SDK itself reads the variables for the endpoint, the sampler, the resource and the limits."""
    from importlib.metadata import entry_points

    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    installed = entry_points(group="opentelemetry_traces_exporter")
    if missing := [name for name in exporters if name not in installed.names]:
        raise LookupError(f"no exporter `{missing[0]}` is installed")
    resource = Resource.create({"loadbay.archive": archive, "process.pid": os.getpid()})
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "loadbay"}))
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    delay = None if os.environ.get("OTEL_BSP_SCHEDULE_DELAY") else _EXPORT_MILLISECONDS
    for name in exporters:
        provider.add_span_processor(BatchSpanProcessor(installed[name].load()(), schedule_delay_millis=delay))
    return provider
