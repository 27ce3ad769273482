"""Reads one row of a TorchServe batch."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from loadbay.models.backends.handler.rows import Row
from loadbay.model import Headers, Request
from loadbay.api.repeated_fields import last_of_each
from loadbay.models.tasks.bodies import BODY_FIELDS, ROUTING_FIELDS

FORM_ADVICE = (
    "The request was form-encoded, which is curl's default for -d and --data-binary. "
    "Add the body's type, such as -H 'Content-Type: application/json' or -H 'Content-Type: text/plain'."
)
_FORM_ENCODED = "application/x-www-form-urlencoded"
_SAGEMAKER_MODEL = re.compile(r"(?:^|[,;\s])model\s*=\s*([^,;\s]+)", re.IGNORECASE)
# TorchServe's `decode_input_request`, read before the handler turns it off.
_DECODES = os.environ.get("TS_DECODE_INPUT_REQUEST", "true") == "true"
_SENT_BY_HTTP = frozenset({"content-length", "url_path", "describe"})
_SEQUENCE_ID = os.environ.get("TS_REQUEST_SEQUENCE_ID", "ts_request_sequence_id")

Transport = Literal["http", "grpc", "sequence", "oip"]
"""`grpc` is `Predictions` or `StreamPredictions`, which reach a worker in the same form.
`sequence` is `StreamPredictions2`, and `oip` is the Open Inference Protocol's `ModelInfer`."""


class Names(NamedTuple):
    """The models that a request names outside its URL, the strongest first. Each may be empty."""

    header: str
    field: str
    attribute: str
    """SageMaker's."""


class Call(NamedTuple):
    """A request, and where it asks to go."""

    request: Request
    route: str
    """What follows BASE in the URL."""
    names: Names
    transport: Transport
    wants_explanation: bool
    sent: tuple[Mapping[str, Any], Mapping[str, Any], str]
    """The frontend's row, its properties and its request id."""

    @property
    def model(self) -> str | None:
        return next(filter(None, self.names), None)

    def as_row(self, url_path: str) -> Row:
        """What an existing handler got in a worker of its own. `url_path` follows its version in the URL."""
        row, properties, request_id = self.sent
        headers = {name: value for name, value in properties.items() if isinstance(value, str)}
        if "url_path" in headers:
            headers["url_path"] = url_path
        fields = {
            name: (_field(row, properties, name), _field_type(properties, name)) for name in last_of_each(row)
        }
        return Row(fields, headers, request_id, decodes=_DECODES, body=self.request.body)

    def with_body(self, data: Any) -> "Call":
        """For `as_row`: as if this JSON had been sent."""
        row, properties, request_id = self.sent
        return self._replace(sent=({**row, "body": data}, properties, request_id)) if "body" in row else self

    def without_model_field(self) -> "Call":
        """For `as_row`."""
        row, properties, request_id = self.sent
        return self._replace(
            sent=({name: row[name] for name in row if name != "model"}, properties, request_id)
        )

    @property
    def form_encoded(self) -> bool:
        """True for `curl -d` without a content type, whose body the frontend takes apart or drops."""
        return self.request.headers.media_type == _FORM_ENCODED

    @property
    def body_was_dropped(self) -> bool:
        headers = self.request.headers
        return self.form_encoded and headers.get("content-length", "0") != "0" and not self.request.files


def read_call(row: Mapping[str, Any], properties: Mapping[str, Any], request_id: str) -> Call:
    headers = Headers({name: value for name, value in properties.items() if isinstance(value, str)})
    transport = _transport(headers, properties)
    if transport in ("grpc", "sequence") or _is_form(headers.media_type):
        request = _form_request(row, properties, headers)
    elif isinstance(body := row.get("body", b""), (dict, list)):
        request = Request(body, headers)
    else:
        request = Request(_field(row, properties, "body"), headers)

    described = properties.get("describe") == "True" and not row
    route = "_status" if described else str(properties.get("url_path", "")).strip("/")
    explains, sent = properties.get("explain") == "True", (row, properties, request_id)
    return Call(request, route, _names(headers, row, properties), transport, explains, sent)


def _transport(headers: Headers, properties: Mapping[str, Any]) -> Transport:
    """gRPC's metadata never arrives, and only `ModelInfer` gives a field a type."""
    if headers:
        return "sequence" if headers.get(_SEQUENCE_ID) and _SENT_BY_HTTP.isdisjoint(headers) else "http"
    return "oip" if _field_type(properties, "body") else "grpc"


def _is_form(media_type: str) -> bool:
    return media_type == _FORM_ENCODED or media_type.startswith("multipart/")


def _field_type(properties: Mapping[str, Any], name: str) -> str:
    """The frontend keeps each field's own content type, as a dict, among the headers."""
    return kept["content-type"] if isinstance(kept := properties.get(name), dict) else ""


def _form_request(row: Mapping[str, Any], properties: Mapping[str, Any], headers: Headers) -> Request:
    files = {name: _field(row, properties, name) for name in row if name not in ROUTING_FIELDS}
    return Request(_form_body(last_of_each(files), properties, headers), headers, files)


def _form_body(fields: Mapping[str, bytes], properties: Mapping[str, Any], headers: Headers) -> bytes:
    """The field `data` or `body`, or else the only file or field."""
    # `curl -d 'any text with an = in it'` is a form of one field too, whose value is not what was sent.
    guesses = (
        []
        if headers.media_type == _FORM_ENCODED
        else [name for name in fields if _field_type(properties, name)] or [*fields]
    )
    names = [*BODY_FIELDS, *(guesses if len(guesses) == 1 else [])]
    return next((fields[name] for name in names if name in fields), b"")


def _field(row: Mapping[str, Any], properties: Mapping[str, Any], name: str) -> bytes:
    """Its bytes. This undoes the parsing of a subclass that hands on rows of its own."""
    if isinstance(value := row.get(name, b""), (bytes, bytearray)):
        return bytes(value)
    is_text = isinstance(value, str) and _field_type(properties, name) != "application/json"
    return (value if is_text else json.dumps(value)).encode()


def _names(headers: Headers, row: Mapping[str, Any], properties: Mapping[str, Any]) -> Names:
    attribute = _SAGEMAKER_MODEL.search(headers.get("X-Amzn-SageMaker-Custom-Attributes", ""))
    return Names(
        headers.get("X-Model", "").strip(),
        _field(row, properties, "model").decode(errors="replace").strip(),
        attribute[1] if attribute else "",
    )
