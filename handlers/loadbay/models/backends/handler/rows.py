"""A request in the form that TorchServe gives to a handler."""

import json
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from loadbay.answer import Answer
from loadbay.model import Request


class Message(NamedTuple):
    """What TorchServe's frontend sends to a worker for one request."""

    id: str
    headers: Mapping[str, str]
    """In the client's letter case."""
    fields: Mapping[str, tuple[bytes, str]]
    """Each field's bytes and content type."""
    decodes: bool

    def as_read(self) -> dict[str, Any]:
        """The dict that TorchServe's worker would read from its socket."""
        return {
            "requestId": self.id.encode(),
            "headers": [
                {"name": name.encode(), "value": value.encode()} for name, value in self.headers.items()
            ],
            "parameters": [
                {"name": name, "contentType": media_type, "value": self._decoded(content, media_type)}
                for name, (content, media_type) in self.fields.items()
            ],
        }

    def _decoded(self, content: bytes, media_type: str) -> Any:
        with suppress(ValueError, RecursionError):
            if self.decodes and media_type == "application/json":
                return json.loads(content.decode())
            if self.decodes and media_type.startswith("text"):
                return content.decode()
        return bytearray(content)


class Row(Request):
    def __init__(
        self,
        fields: Mapping[str, tuple[bytes, str]],
        headers: Mapping[str, str],
        request_id: str | None = None,
        *,
        decodes: bool = True,
        body: bytes = b"",
    ) -> None:
        super().__init__(body, headers)
        self.message = Message(request_id or str(uuid.uuid4()), headers, fields, decodes)
        self.send_part: Callable[[Answer], object] | None = None
        """Takes each part of a streamed answer. Without it, the answer comes whole."""
        self.is_pinned = False
        """Its queue takes care that it reaches the replica with its state."""
        self.goes_on = False
        """Under `continuousBatching`: its last answer was only a part, and it is to be sent again."""
        self.answered_with: Mapping[str, str] = {}
        """The headers of its last answer."""

    @classmethod
    def of(cls, request: Request) -> "Row":
        """Makes a row of a request that comes from a pipeline or a warm-up."""
        if isinstance(request, Row):
            return request
        fields = {name: (content, "") for name, content in request.files.items()}
        return cls(fields or {"body": (request.body, request.headers.media_type)}, dict(request.headers))

    @property
    def wants_explanation(self) -> bool:
        return self.message.headers.get("explain") == "True"

    @property
    def wants_description(self) -> bool:
        return self.message.headers.get("describe") == "True"
