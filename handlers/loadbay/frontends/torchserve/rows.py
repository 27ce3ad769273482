"""The rows of TorchServe's batches: each as a call, and its state over as many rounds as it takes."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from loadbay.answer import Answer, joined
from loadbay.api.call import Call, Done, Field, is_form
from loadbay.api.pending import EVENT_STREAM
from loadbay.model import Headers

_SENT_BY_HTTP = frozenset({"content-length", "url_path", "describe"})
_SEQUENCE_ID = os.environ.get("TS_REQUEST_SEQUENCE_ID", "ts_request_sequence_id")

Transport = Literal["http", "grpc", "sequence", "oip"]
"""`grpc` is `Predictions` or `StreamPredictions`, which reach a worker in the same form.
`sequence` is `StreamPredictions2`, and `oip` is the Open Inference Protocol's `ModelInfer`."""


@dataclass(eq=False)
class BatchRow:
    id: str
    transport: Transport
    arrived: float
    model: str | None = None
    rewrite: Callable[[Answer], Answer] | None = None
    index: int = 0
    """Its place in this round's batch."""
    is_submitted: bool = False
    opening: Answer | None = None
    """The status and headers of a generation that has begun."""
    parts: list[Answer] = field(default_factory=list)
    """Those that have not been sent yet."""
    has_begun: bool = False
    """Its status and headers have been sent."""
    done: Done | None = None
    ended: float = 0

    @property
    def needs_exception(self) -> bool:
        """It has failed, and no status can tell its client: gRPC drops it, and a stream has sent its own."""
        if not self.done or not self.done.answer.is_error:
            return False
        return not self.done.error_event if self.has_begun else self.transport == "grpc"

    def last(self, done: Done) -> Answer:
        """The whole response, or the rest of one that has begun."""
        if self.has_begun and done.error_event:
            body = b"".join(part.body for part in self.parts) + done.error_event
            return replace(done.answer, body=body, media_type=EVENT_STREAM)
        return joined(self.parts, done.answer)


def read_row(
    row: Mapping[str, Any], properties: Mapping[str, Any], request_id: str
) -> tuple[Call, Transport]:
    """`properties` has the request's headers, and each field's content type as a dict."""
    sent = {name: value for name, value in properties.items() if isinstance(value, str)}
    headers, fields = Headers(sent), {name: _field(row[name], properties.get(name)) for name in row}
    transport = _transport(headers, fields)
    has_form = transport in ("grpc", "sequence") or is_form(headers.media_type)
    body = b"" if has_form else fields.pop("body", Field(b"")).content
    is_describe = sent.get("describe") == "True" and not row
    route = "_status" if is_describe else sent.get("url_path", "").strip("/")
    protocol = "grpc" if transport == "sequence" else transport
    return Call(request_id, route, sent, body, fields, protocol), transport


def _transport(headers: Headers, fields: Mapping[str, Field]) -> Transport:
    """gRPC's metadata never arrives, and only `ModelInfer` gives a field a type."""
    if headers:
        return "sequence" if headers.get(_SEQUENCE_ID) and _SENT_BY_HTTP.isdisjoint(headers) else "http"
    return "oip" if "body" in fields and fields["body"].media_type else "grpc"


def _field(value: Any, described: Any) -> Field:
    """This undoes the parsing of a subclass that hands on rows of its own."""
    media_type = described["content-type"] if isinstance(described, dict) else ""
    if isinstance(value, bytes | bytearray):
        return Field(bytes(value), media_type)
    is_text = isinstance(value, str) and media_type != "application/json"
    return Field((value if is_text else json.dumps(value)).encode(), media_type)
