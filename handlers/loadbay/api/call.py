"""A request as a frontend hands it over, and the events that answer it. All are plain data."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from loadbay.answer import Answer
from loadbay.api.repeated_fields import last_of_each
from loadbay.model import Headers, Request
from loadbay.models.tasks.bodies import BODY_FIELDS, ROUTING_FIELDS

OPEN_INFERENCE = "open-inference"
"""The envelope of the own server's `infer`, over HTTP and gRPC."""
REQUEST_ID = "X-Request-ID"
FORM_ENCODED = "application/x-www-form-urlencoded"
FORM_ADVICE = (
    "The request was form-encoded, which is curl's default for -d and --data-binary. "
    "Add the body's type, such as -H 'Content-Type: application/json' or -H 'Content-Type: text/plain'."
)
_SAGEMAKER_MODEL = re.compile(r"(?:^|[,;\s])model\s*=\s*([^,;\s]+)", re.IGNORECASE)


class Field(NamedTuple):
    content: bytes
    media_type: str = ""


class Names(NamedTuple):
    """The models that a request names outside its URL, the strongest first. Each may be empty."""

    header: str
    field: str
    attribute: str
    """SageMaker's."""


@dataclass
class Call:
    id: str
    route: str = ""
    """What follows BASE in the URL."""
    headers: Mapping[str, str] = field(default_factory=dict)
    """In the client's letter case."""
    body: bytes = b""
    fields: Mapping[str, Field] = field(default_factory=dict)
    """Those of a form, or a gRPC call's inputs. `repeated_fields` numbers those that share a name."""
    protocol: Literal["http", "grpc", "oip"] = "http"
    """`oip` is the Open Inference Protocol over gRPC, with the message as JSON in `body`."""
    envelope: str | None = None
    """The one that its route implies, in place of the server's own."""
    may_stream: bool = False
    """The frontend can send parts of the answer before its end."""
    wants_tokens: bool = False
    """A plain generation is to be sent in parts too."""
    allowed_models: frozenset[str] | None = None
    """Those that its key may use. None for all."""
    client: str | None = None
    """The name of its key."""

    @property
    def request_id(self) -> str:
        """The client's `X-Request-ID` if it is usable, or else the frontend's id."""
        for name, value in self.headers.items():  # `request` would be kept, and pickled with the call.
            if name.lower() == "x-request-id":
                return usable_request_id(value) or self.id
        return self.id

    @cached_property
    def request(self) -> Request:
        """As a task or a class reads it."""
        headers = Headers(self.headers)
        if not (self.protocol == "grpc" or is_form(headers.media_type)):
            return Request(self.body, headers)
        fields = {name: one for name, one in self.fields.items() if name not in ROUTING_FIELDS}
        files = {name: one.content for name, one in fields.items()}
        return Request(_form_body(last_of_each(fields), headers.media_type), headers, files)

    @property
    def names(self) -> Names:
        headers = self.request.headers
        attribute = _SAGEMAKER_MODEL.search(headers.get("X-Amzn-SageMaker-Custom-Attributes", ""))
        return Names(
            headers.get("X-Model", "").strip(),
            self.fields["model"].content.decode(errors="replace").strip() if "model" in self.fields else "",
            attribute[1] if attribute else "",
        )

    @property
    def wants_explanation(self) -> bool:
        return self.headers.get("explain") == "True"

    @property
    def has_form(self) -> bool:
        return self.protocol == "grpc" or is_form(self.request.headers.media_type)

    @property
    def form_encoded(self) -> bool:
        """True for `curl -d` without a content type, whose body a frontend may take apart or drop."""
        return self.request.headers.media_type == FORM_ENCODED

    @property
    def body_was_dropped(self) -> bool:
        headers = self.request.headers
        return self.form_encoded and headers.get("content-length", "0") != "0" and not self.request.files


class Part(NamedTuple):
    """A piece of a streamed answer. An empty one says that a generation has begun, and gives its headers."""

    id: str
    answer: Answer


class Done(NamedTuple):
    """A call's last event."""

    id: str
    answer: Answer
    """The whole answer, the rest of a stream, or an error."""
    model: str | None = None
    """The name under which it is counted. None for a question about the server."""
    error_event: bytes = b""
    """An error as the last event of a stream, for a route that has such events."""


OnEvent = Callable[[Part | Done], None]
"""Called on any thread. It must not block."""


def usable_request_id(sent: str) -> str | None:
    """None unless it is printable ASCII of at most 128 characters, which is safe in a header."""
    sent = sent.strip(" \t")
    return sent if 0 < len(sent) <= 128 and sent.isascii() and sent.isprintable() else None


def is_form(media_type: str) -> bool:
    return media_type == FORM_ENCODED or media_type.startswith("multipart/")


def _form_body(fields: Mapping[str, Field], media_type: str) -> bytes:
    """The field `data` or `body`, or else the only file or field."""
    for name in BODY_FIELDS:
        if name in fields:
            return fields[name].content
    # `curl -d 'any text with an = in it'` is a form of one field too, whose value is not what was sent.
    if media_type == FORM_ENCODED:
        return b""
    candidates = [one for one in fields.values() if one.media_type] or list(fields.values())
    return candidates[0].content if len(candidates) == 1 else b""
