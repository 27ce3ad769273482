"""Reads the messages that TorchServe's worker writes for its frontend."""

import struct
from dataclasses import dataclass
from io import BytesIO

from loadbay.answer import Answer, checked

_END_OF_LIST = -1


@dataclass(frozen=True)
class Reply:
    """One message. A `status` other than 200 fails its whole batch."""

    status: int
    message: str
    answers: dict[str, Answer]
    """By request id."""
    unfinished: set[str]
    """The requests whose stopping criterion has not been met."""


def read_reply(content: bytes) -> Reply:
    stream = BytesIO(content)

    def number() -> int:
        return int(struct.unpack("!i", stream.read(4))[0])

    def text() -> str:
        return stream.read(number()).decode()

    reply = Reply(number(), text(), {}, set())
    while (length := number()) != _END_OF_LIST:
        request_id = stream.read(length).decode()
        media_type, status, phrase = text(), number(), text()
        headers = {text(): text() for _ in range(number())}
        if headers.get("ts_stream_next") == "true":
            reply.unfinished.add(request_id)
        body = stream.read(number())
        reply.answers[request_id] = checked(Answer(body, media_type, status, headers, phrase))
    return reply
