"""What a gRPC service is written with. A method raises `Refusal` or `BadRequest`, as an HTTP route does."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import DecodeError

from loadbay.answer import Answer, error_answer
from loadbay.api.call import Done, Part
from loadbay.frontends.server.http import Refusal
from loadbay.frontends.server.limits import Limits
from loadbay.frontends.server.ticket import Ticket
from loadbay.model import BadRequest

_METADATA_NAME = re.compile(r"x-[a-z0-9_.-]{1,100}(?<!-bin)|retry-after")
_METADATA_VALUE = re.compile(r"[ -~]{0,200}")
_MOST_METADATA = 8


class Aborted(Exception):
    """Raise this to end a call with exactly this status and these details."""

    def __init__(self, status: Any, details: str) -> None:
        self.status, self.details = status, details


class Rpc:
    """One gRPC call."""

    def __init__(
        self, context: Any, headers: dict[str, str], limits: Limits, stopping: asyncio.Event
    ) -> None:
        self.headers, self.limits = headers, limits
        self._context, self._stopping = context, stopping

    async def read(self, message_class: Any) -> Any:
        """The one message of a call that has one."""
        message = _parsed(message_class, await _within(self.limits.body_seconds, self._context.read()))
        if message is None:
            raise BadRequest("The call has no message.")
        return message

    async def read_each(self, message_class: Any) -> AsyncIterator[Any]:
        """Until the client closes its side. A client that is silent does not hold up the server's stop."""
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
            yield message
        raise Refusal(error_answer(503, "ServiceUnavailableException", "The server is stopping."))

    async def write(self, message: Any) -> None:
        await _within(self.limits.write_seconds, self._context.write(message.SerializeToString()))

    async def follow(
        self, result: Answer | Ticket, on_part: Callable[[Answer], Awaitable[None]] | None = None
    ) -> Answer:
        """The call's last answer, unless it is an error. A deadline or a cancellation ends the call."""
        answer = await self.last_answer(result, on_part)
        if answer.is_error:
            raise Refusal(answer)
        self._context.set_trailing_metadata(metadata_of(answer))
        return answer

    async def last_answer(
        self, result: Answer | Ticket, on_part: Callable[[Answer], Awaitable[None]] | None
    ) -> Answer:
        """It may be an error."""
        if isinstance(result, Answer):
            return result
        try:
            event: Part | Done = await result.next_event()
            while isinstance(event, Part):
                if on_part:
                    await on_part(event.answer)
                event = await result.next_event()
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


def metadata_of(answer: Answer) -> tuple[tuple[str, str], ...]:
    """Headers such as `X-Model` and `X-Truncated`. Clients take only some 8 KiB of metadata."""
    pairs = ((name.lower(), value) for name, value in answer.headers.items())
    valid = [
        pair for pair in pairs if _METADATA_NAME.fullmatch(pair[0]) and _METADATA_VALUE.fullmatch(pair[1])
    ]
    valid.sort(key=lambda pair: not pair[0].startswith(("x-model", "x-truncated", "x-request-id")))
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
