"""An ASGI application around a function from a request to its answer."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl

from loadbay.answer import Answer, error_answer
from loadbay.api.call import Done, Part
from loadbay.api.pending import EVENT_STREAM
from loadbay.api.responses import bad_request
from loadbay.failures import human_bytes, traceback_text
from loadbay.frontends.server.limits import Limits
from loadbay.frontends.server.ticket import Ticket
from loadbay.model import BadRequest, Headers

log = logging.getLogger("loadbay")

Send = Callable[[dict[str, Any]], Awaitable[None]]
Receive = Callable[[], Awaitable[dict[str, Any]]]
RawHeaders = list[tuple[bytes, bytes]]

_WITHOUT_BODY = (204, 304)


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
    id: str = ""
    """Set where the reply names it."""

    @cached_property
    def query(self) -> Mapping[str, str]:
        return dict(parse_qsl(self.query_string.decode("latin-1"), keep_blank_values=True))


class Refusal(Exception):
    """Raise this to answer a request at once."""

    def __init__(self, answer: Answer) -> None:
        self.answer = answer


Guard = Callable[[HttpRequest], None]
"""Sees a request before its body is read, and may raise `Refusal`."""
Routes = Callable[[HttpRequest], Awaitable[Answer | Ticket]]


class Application:
    def __init__(self, guard: Guard, routes: Routes, limits: Limits) -> None:
        self._guard, self._routes, self._limits = guard, routes, limits
        self._uploading = 0

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        sent, path = scope["sent_headers"], scope["path"].strip("/").split("/")
        request = HttpRequest(scope["method"], path, scope["query_string"], sent, Headers(sent))
        result = await self._route(request, receive)
        if isinstance(result, Answer):
            await _send_whole(result, self._headers(request, result), send)
            return
        connection = scope["connection"]
        connection.on_lost = result.cancel
        try:
            if connection.transport.is_closing():
                return
            event = await result.next_event()
            headers = self._headers(request, event.answer)
            if isinstance(event, Done):
                await _send_whole(event.answer, headers, send)
            elif not await _send_stream(event, headers, result, send):
                connection.transport.close()  # Only the lack of a last chunk can tell the client now.
                connection.cycle.disconnected = True
        finally:
            connection.on_lost = None
            result.cancel()

    async def _route(self, request: HttpRequest, receive: Receive) -> Answer | Ticket:
        try:
            self._guard(request)
            request.body = await self._read_body(request, receive)
            return await self._routes(request)
        except Refusal as refusal:
            return refusal.answer
        except BadRequest as error:
            return bad_request(str(error))
        except Exception as error:
            log.error("loadbay: the frontend failed on a request%s", traceback_text(error))
            return error_answer(500, "InternalServerException", "The frontend failed. Its log says why.")

    def _headers(self, request: HttpRequest, answer: Answer) -> RawHeaders:
        """Called once for each reply, as it starts."""
        return [(name.encode(), value.encode()) for name, value in answer.all_headers().items()]

    async def _read_body(self, request: HttpRequest, receive: Receive) -> bytes:
        self._refuse_if_too_large(int(request.headers.get("content-length", 0)))
        chunks, size = [], 0
        try:
            while True:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise BadRequest("The client has left.")
                chunks.append(message["body"])
                size += len(message["body"])
                self._uploading += len(message["body"])
                self._refuse_if_too_large(size)
                if not message["more_body"]:
                    return b"".join(chunks)
                if self._uploading > self._limits.upload_bytes:
                    busy = "Too many large requests are arriving at once."
                    raise Refusal(error_answer(429, "ServerBusy", busy, {"Retry-After": "1"}))
        finally:
            self._uploading -= size

    def _refuse_if_too_large(self, size: int) -> None:
        if size > self._limits.request_bytes:
            message = f"A request may have {human_bytes(self._limits.request_bytes)}."
            raise Refusal(error_answer(413, "RequestTooLarge", message))


def _head(answer: Answer, headers: RawHeaders) -> dict[str, Any]:
    return {"type": "http.response.start", "status": answer.status, "headers": headers}


async def _send_whole(answer: Answer, headers: RawHeaders, send: Send) -> None:
    body = b"" if answer.status in _WITHOUT_BODY else answer.body
    await send(_head(answer, [*headers, (b"content-length", b"%d" % len(body))]))
    await send({"type": "http.response.body", "body": body})


async def _send_stream(first: Part, headers: RawHeaders, ticket: Ticket, send: Send) -> bool:
    """False if the stream has failed, and has no way of its own to say so."""
    await send(_head(first.answer, headers))
    event: Part | Done = first
    while isinstance(event, Part):
        await send({"type": "http.response.body", "body": event.answer.body, "more_body": True})
        event = await ticket.next_event()
    if event.answer.is_error and not (event.error_event and first.answer.media_type.startswith(EVENT_STREAM)):
        return False
    await send({"type": "http.response.body", "body": event.error_event or event.answer.body})
    return True
