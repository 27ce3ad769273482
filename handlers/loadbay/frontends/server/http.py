"""An ASGI application around a function from a request to its answer."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, cast

from loadbay.answer import Answer, error_answer
from loadbay.api.call import Done, Part
from loadbay.api.pending import EVENT_STREAM
from loadbay.api.responses import bad_request
from loadbay.failures import human_bytes, traceback_text
from loadbay.frontends.server.access_log import AccessLog
from loadbay.frontends.server.http_request import HttpRequest, request_of
from loadbay.frontends.server.limits import Limits
from loadbay.frontends.server.ticket import Ticket
from loadbay.model import BadRequest

log = logging.getLogger("loadbay")

Send = Callable[[dict[str, Any]], Awaitable[None]]
Receive = Callable[[], Awaitable[dict[str, Any]]]
RawHeaders = list[tuple[bytes, bytes]]

CLIENT_LEFT = 499
_JOINED_BYTES = 64 << 10
_WITHOUT_BODY = (204, 304)
_TOO_MANY_CONNECTIONS = error_answer(
    503, "ServerBusy", "The server has too many connections.", {"Connection": "close", "Retry-After": "1"}
)


class Refusal(Exception):
    """Raise this to answer a request at once."""

    def __init__(self, answer: Answer) -> None:
        self.answer = answer


Guard = Callable[[HttpRequest], None]
"""Sees a request before its body is read, and may raise `Refusal`."""
Routes = Callable[[HttpRequest], Awaitable[Answer | Ticket]]


class Application:
    def __init__(self, guard: Guard, routes: Routes, limits: Limits, access_log: AccessLog) -> None:
        self._guard, self._routes, self._limits, self.access_log = guard, routes, limits, access_log
        self._uploading = 0

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        request, connection = request_of(scope), scope["connection"]
        result = _TOO_MANY_CONNECTIONS if connection.is_one_too_many else await self._route(request, receive)
        if isinstance(result, Answer):
            await self._send_whole(request, result, send)
            return
        connection.on_lost, request.model = result.cancel, result.model
        try:
            if connection.transport.is_closing():
                self.access_log.record(request, CLIENT_LEFT, 0)
                return
            event = await result.next_event()
            if isinstance(event, Done):
                request.model = event.model
                await self._send_whole(request, event.answer, send)
            elif not await self._send_stream(request, event, result, send):
                connection.transport.close()  # Only the lack of a last chunk can tell the client now.
                connection.cycle.disconnected = True
        finally:
            connection.on_lost = None
            result.cancel()

    async def _send_whole(self, request: HttpRequest, answer: Answer, send: Send) -> None:
        body = b"" if answer.status in _WITHOUT_BODY else answer.body
        if len(body) <= _JOINED_BYTES and request.method != "HEAD":
            cycle = cast(Any, send).__self__
            cycle.transport = _OneWrite(cycle.transport)
        await send(_head(answer, [*self._headers(request, answer), (b"content-length", b"%d" % len(body))]))
        await send({"type": "http.response.body", "body": body})
        self.access_log.record(request, answer.status, 0 if request.method == "HEAD" else len(body))

    async def _send_stream(self, request: HttpRequest, first: Part, ticket: Ticket, send: Send) -> bool:
        """False if the stream has failed, and has no way of its own to say so."""
        await send(_head(first.answer, self._headers(request, first.answer)))
        event: Part | Done = first
        size = 0
        while isinstance(event, Part):
            await send({"type": "http.response.body", "body": event.answer.body, "more_body": True})
            size += len(event.answer.body)
            event = await ticket.next_event()
        has_failed, request.model = event.answer.is_error, event.model
        can_end = not has_failed or bool(
            event.error_event and first.answer.media_type.startswith(EVENT_STREAM)
        )
        if can_end:
            rest = event.error_event or event.answer.body
            await send({"type": "http.response.body", "body": rest})
            size += len(rest)
        self.access_log.record(request, (event if has_failed else first).answer.status, size)
        return can_end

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
        given = answer.all_headers().items()
        headers = [(name.encode(), value.encode()) for name, value in given if name.lower() != "x-request-id"]
        headers.append((b"x-request-id", request.request_id.encode()))
        return headers

    async def _read_body(self, request: HttpRequest, receive: Receive) -> bytes:
        self._refuse_if_too_large(int(request.headers.get("content-length", 0)))
        chunks, size = [], 0
        try:
            while True:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise Refusal(error_answer(CLIENT_LEFT, "ClientLeft", "The client has left."))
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


class _OneWrite:
    """uvicorn writes a response's head and body apart, which costs two packets and wakes the client twice."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""
        self.close, self.is_closing = transport.close, transport.is_closing

    def write(self, data: bytes) -> None:
        if self._head:
            self._transport.write(self._head + data)
        else:
            self._head = data


def _head(answer: Answer, headers: RawHeaders) -> dict[str, Any]:
    return {"type": "http.response.start", "status": answer.status, "headers": headers}
