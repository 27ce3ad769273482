"""uvicorn's HTTP connection, with limits for slow clients, and with headers in the client's letter case."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from loadbay.answer import error_answer
from loadbay.frontends.server.access_log import AccessLog
from loadbay.frontends.server.http_request import request_of
from loadbay.frontends.server.limits import Limits

_REFUSAL_HEAD = (
    b"content-type: application/json\r\ncontent-length: %d\r\nx-request-id: %b\r\nconnection: close\r\n\r\n"
)


class Connection(HttpToolsProtocol):
    """A request's scope has it as `connection`, and its headers as `sent_headers`."""

    def __init__(self, limits: Limits, access_log: AccessLog, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limits, self._own_log = limits, access_log
        self.on_lost: Callable[[], None] | None = None
        self._read_by = time.monotonic() + limits.read_seconds
        self._body_by = self._write_by = math.inf
        self._head_bytes: int | None = 0
        """None while a body arrives."""

    @property
    def is_one_too_many(self) -> bool:
        return len(self.connections) > self._limits.connections

    def enforce_deadlines(self, now: float) -> None:
        if now > self._write_by:
            self.transport.abort()
        elif self.flow.read_paused:  # The client waits for us.
            self._read_by = max(self._read_by, now + self._limits.read_seconds)
        elif now > min(self._read_by, self._body_by):
            self._refuse(408, "RequestTimeout", "The request arrived too slowly.")

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > self._limits.head_bytes:
            self._refuse_head()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._sent_headers: dict[str, str] = {}
        self.scope.update(connection=self, sent_headers=self._sent_headers)  # type: ignore[call-arg]
        self._read_by, self._whole_head_bytes = time.monotonic() + self._limits.read_seconds, 0

    def on_header(self, name: bytes, value: bytes) -> None:
        super().on_header(name, value)
        self._whole_head_bytes += len(name) + len(value) + 4
        self._sent_headers[name.decode("latin-1")] = value.decode("latin-1").rstrip(" \t")

    def on_headers_complete(self) -> None:
        if self._whole_head_bytes + len(self.url) > self._limits.head_bytes:
            self._refuse_head()
            raise ValueError("The head is too large.")  # This stops the parser.
        now = time.monotonic()
        self._read_by, self._body_by = now + self._limits.read_seconds, now + self._limits.body_seconds
        self._head_bytes = None
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._read_by = time.monotonic() + self._limits.read_seconds
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._read_by = self._body_by = math.inf
        self._head_bytes = 0
        super().on_message_complete()

    def pause_writing(self) -> None:
        self._write_by = time.monotonic() + self._limits.write_seconds
        super().pause_writing()

    def resume_writing(self) -> None:
        self._write_by = math.inf
        super().resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        if self.on_lost:
            self.on_lost()

    def send_400_response(self, message: str) -> None:
        self._refuse(400, "BadRequest", "The request is not valid HTTP.")

    def _refuse_head(self) -> None:
        message = f"The URL and the headers may have {self._limits.head_bytes:,} bytes."
        self._refuse(431, "HeadersTooLarge", message)

    def _refuse(self, status: int, type_: str, message: str) -> None:
        """Before the request has reached the application, or while that waits for its body."""
        if self.transport.is_closing():
            return
        is_answering = self.cycle and self.cycle.response_started and not self.cycle.response_complete
        if not is_answering:
            body = error_answer(status, type_, message).body
            scope: Any = self.scope or {}
            request = request_of(scope)
            head = _REFUSAL_HEAD % (len(body), request.request_id.encode())
            self.transport.write(STATUS_LINE[status] + head + body)
            self._own_log.record(request, status, len(body))
        self.transport.close()


async def enforce_deadlines(connections: set[Any], limits: Limits) -> None:
    while True:
        await asyncio.sleep(min(1, limits.read_seconds / 4))
        now = time.monotonic()
        for connection in list(connections):
            connection.enforce_deadlines(now)
