"""What a gRPC service is written with. A method raises `Refusal` or `BadRequest`, as an HTTP route does."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import DecodeError

from loadbay.answer import Answer, error_answer
from loadbay.api.call import Call, Done, Part
from loadbay.frontends.server.http import Guard, Refusal
from loadbay.frontends.server.http_request import HttpRequest
from loadbay.frontends.server.limits import Limits
from loadbay.frontends.server.ticket import Ticket
from loadbay.model import BadRequest

_METADATA_NAME = re.compile(r"x-[a-z0-9_.-]{1,100}(?<!-bin)|retry-after")
_METADATA_VALUE = re.compile(r"[ -~]{0,200}")
_MOST_METADATA = 8


class Aborted(Exception):
    """Raise this to end a call with exactly this status and these details."""

    def __init__(self, status: Any, details: str, http_status: int) -> None:
        """The access log has `http_status`."""
        self.status, self.details, self.http_status = status, details, http_status


class Rpc:
    """One gRPC call."""

    def __init__(
        self, context: Any, request: HttpRequest, guard: Guard, limits: Limits, stopping: asyncio.Event
    ) -> None:
        self.headers, self.limits, self.sent_bytes = request.sent_headers, limits, 0
        self.answer_headers: Mapping[str, str] = {}
        self._context, self._request, self._guard, self._stopping = context, request, guard, stopping
        self._has_made_a_call = False

    def admit(self) -> None:
        self._guard(self._request)

    def own(self, call: Call) -> Call:
        """Gives the call this one's client and request id."""
        request = self._request
        call.allowed_models, call.client = request.allowed_models, request.client
        if self._has_made_a_call:  # Each message of a stream keeps an id of its own.
            call.headers = {**call.headers, "x-request-id": request.request_id}
        else:
            call.id, self._has_made_a_call = request.id, True
        return call

    def question(self) -> Call:
        """For a method that runs no model."""
        return self.own(Call("", headers=self.headers))

    def trailing_metadata(self) -> tuple[tuple[str, str], ...]:
        return (("x-request-id", self._request.request_id), *_metadata_of(self.answer_headers))

    async def read(self, message_class: Any) -> Any:
        """The one message of a call that has one."""
        message = _parsed(message_class, await _within(self.limits.body_seconds, self._context.read()))
        if message is None:
            raise BadRequest("The call has no message.")
        return message

    async def read_each(self, message_class: Any) -> AsyncIterator[Any]:
        """Until the client closes its side. A client that is silent does not hold up the server's stop.

        Each message counts towards its client's rate, and none is taken once the key has been removed.
        """
        is_first = True
        while not self._stopping.is_set():
            tasks = [asyncio.ensure_future(one) for one in (self._context.read(), self._stopping.wait())]
            try:
                await _within(self.limits.body_seconds, asyncio.wait(tasks, return_when="FIRST_COMPLETED"))
            finally:
                for task in tasks:
                    task.cancel()
            if not tasks[0].done():
                break
            message = _parsed(message_class, tasks[0].result())
            if message is None:
                return
            if not is_first:
                self.admit()
            is_first = False
            yield message
        raise Refusal(error_answer(503, "ServiceUnavailableException", "The server is stopping."))

    async def write(self, message: Any) -> None:
        data = message.SerializeToString()
        await _within(self.limits.write_seconds, self._context.write(data))
        self.sent_bytes += len(data)

    async def follow(
        self, result: Answer | Ticket, on_part: Callable[[Answer], Awaitable[None]] | None = None
    ) -> Answer:
        """The call's last answer, unless it is an error. A deadline or a cancellation ends the call."""
        answer = await self.last_answer(result, on_part)
        if answer.is_error:
            raise Refusal(answer)
        self.answer_headers = answer.headers
        return answer

    async def last_answer(
        self, result: Answer | Ticket, on_part: Callable[[Answer], Awaitable[None]] | None
    ) -> Answer:
        """It may be an error."""
        if isinstance(result, Answer):
            return result
        self._request.model = result.model
        try:
            event: Part | Done = await result.next_event()
            while isinstance(event, Part):
                if on_part:
                    await on_part(event.answer)
                event = await result.next_event()
            self._request.model = event.model
            return event.answer
        finally:
            result.cancel()


class Method(NamedTuple):
    run: Callable[[Rpc], Awaitable[Any]]
    """Gives the answer's message, or writes any number of them if it `streams`."""
    streams: bool = False
    is_probe: bool = False
    """It needs no key, so it may tell nothing but yes or no."""


Methods = Mapping[str, Method]
"""By path: /PACKAGE.SERVICE/METHOD."""


def _metadata_of(headers: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    """Headers such as `X-Model` and `X-Truncated`. Clients take only some 8 KiB of metadata."""
    pairs = ((name.lower(), value) for name, value in headers.items() if name.lower() != "x-request-id")
    valid = [
        pair for pair in pairs if _METADATA_NAME.fullmatch(pair[0]) and _METADATA_VALUE.fullmatch(pair[1])
    ]
    valid.sort(key=lambda pair: not pair[0].startswith(("x-model", "x-truncated")))
    return tuple(valid[:_MOST_METADATA])


def _parsed(message_class: Any, data: Any) -> Any:
    try:
        return None if data is grpc.aio.EOF else message_class.FromString(data)
    except (DecodeError, UnicodeError):
        raise BadRequest("The message is not this method's request.") from None


async def _within(seconds: float, waiting: Awaitable[Any]) -> Any:
    try:
        return await asyncio.wait_for(waiting, seconds)
    except asyncio.TimeoutError:
        raise Refusal(
            error_answer(408, "RequestTimeout", f"The client was silent for {seconds:g} s.")
        ) from None
