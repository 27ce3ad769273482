"""A request as a port receives it. A gRPC call has one too."""

import itertools
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl

from loadbay.api.call import REQUEST_ID, usable_request_id
from loadbay.model import Headers

_ID_PREFIX, _ids = str(uuid.uuid4())[:24], itertools.count()


def new_call_id() -> str:
    """It has the form of a UUID, and takes a tenth of the time."""
    return f"{_ID_PREFIX}{next(_ids):012x}"


@dataclass
class HttpRequest:
    method: str
    path: list[str]
    """Its segments."""
    query_string: bytes
    sent_headers: dict[str, str]
    """In the client's letter case."""
    headers: Headers
    body: bytes = b""
    client: str | None = None
    """The name of the key that it came with."""
    allowed_models: frozenset[str] | None = None
    may_manage: bool = True
    model: str | None = None
    """The one that has answered it."""
    is_recorded: bool = False
    arrived: float = field(default_factory=time.monotonic)
    id: str = field(default_factory=new_call_id)
    """Its call's, which no client can choose."""
    request_id: str = field(init=False)

    def __post_init__(self) -> None:
        sent = self.headers.get(REQUEST_ID)
        self.request_id = (sent and usable_request_id(sent)) or self.id

    @cached_property
    def query(self) -> Mapping[str, str]:
        return dict(parse_qsl(self.query_string.decode("latin-1"), keep_blank_values=True))


def request_of(scope: dict[str, Any]) -> HttpRequest:
    """The same one each time. It lacks whatever part of its head has not arrived."""
    if "request" not in scope:
        sent, path = scope.get("sent_headers", {}), scope.get("path", "").strip("/").split("/")
        method, query = scope.get("method", ""), scope.get("query_string", b"")
        scope["request"] = HttpRequest(method, path, query, sent, Headers(sent))
    request: HttpRequest = scope["request"]
    return request
