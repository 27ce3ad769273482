"""What a client gets: bytes with a media type, a status and headers."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import orjson

from loadbay.model import Response

TOKENS_HEADER = "X-Prompt-Tokens"
TRUNCATED_HEADER = "X-Truncated"
_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_SET_BY_FRONTEND = {"ts_stream_next", "content-length", "transfer-encoding"}


@dataclass(frozen=True)
class Answer:
    body: bytes
    media_type: str = "application/json"
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    """Users' text passes through `checked` first: a newline in a header kills the worker."""
    phrase: str = ""
    """The status's reason phrase, where it is not the usual one."""

    @property
    def is_error(self) -> bool:
        return self.status >= 400

    def with_headers(self, headers: Mapping[str, str]) -> "Answer":
        return Answer(self.body, self.media_type, self.status, {**self.headers, **headers}, self.phrase)

    def all_headers(self) -> Mapping[str, str]:
        if not self.media_type or any(name.lower() == "content-type" for name in self.headers):
            return self.headers
        return {"Content-Type": self.media_type, **self.headers}


class Counted(list[Any]):
    """The results for a list of texts, with the number of tokens that the model read for them."""

    def __init__(self, results: Iterable[Any] = (), tokens: int = 0) -> None:
        super().__init__(results)
        self.tokens = tokens


class CutText(str):
    """A generated text that reached its limit before the model had finished."""


def marked_truncated(answer: Answer) -> Answer:
    return answer.with_headers({TRUNCATED_HEADER: "true"})


def joined(parts: Sequence[Answer], last: Answer) -> Answer:
    """A stream as one answer, with the status and headers of its first error, or else of its first part."""
    first = next((part for part in parts if part.is_error), None)
    if not parts or (last.is_error and not first):
        return last
    return replace(first or parts[0], body=b"".join(part.body for part in [*parts, last]))


def encode(result: Any) -> Answer:
    """Bytes and text stay as they are. The rest is JSON, with tensors as nested lists and NaN as null."""
    if isinstance(result, Answer):
        return result
    if isinstance(result, bytes | bytearray | memoryview):
        return Answer(bytes(result), "application/octet-stream")
    if isinstance(result, str):
        return Answer(result.encode(), "text/plain; charset=utf-8")
    try:
        options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
        headers = {TOKENS_HEADER: str(result.tokens)} if isinstance(result, Counted) else {}
        return Answer(orjson.dumps(result, default=_plain, option=options), headers=headers)
    except orjson.JSONEncodeError as error:
        raise TypeError(
            f"The result cannot be sent as JSON ({error}). Convert it in `postprocess`."
        ) from None


def encode_parts(parts: Iterator[Any], around: Response) -> Iterator[Answer]:
    """Each part of a stream, with data as one line of JSON. `around` has the stream's status and headers."""
    for part in parts:
        response, content = (part, part.body) if isinstance(part, Response) else (around, part)
        answer = encode(content)
        if answer.media_type == "application/json":
            answer = Answer(answer.body + b"\n", "application/x-ndjson")
        yield as_response_says(answer, response)


def as_response_says(answer: Answer, response: Response) -> Answer:
    """The answer, with the status, headers and media type that a class has chosen."""
    headers = {**answer.headers, **{str(name): str(value) for name, value in response.headers.items()}}
    typed = [headers.pop(name) for name in list(headers) if name.lower() == "content-type"]
    media_type = response.media_type or next(iter(typed), answer.media_type)
    return checked(Answer(answer.body, media_type, response.status, headers))


def checked(answer: Answer) -> Answer:
    """Raises `ValueError` for a status or a header that would make TorchServe end the worker."""
    if not is_status(answer.status):
        raise ValueError(f"A response's status is a number from 200 to 599, not {answer.status!r}.")
    for name, value in [*answer.headers.items(), ("Content-Type", answer.media_type)]:
        if not _NAME.fullmatch(name) or _CONTROL.search(value):
            raise ValueError(f"The response header {name[:80]!r} holds a character that HTTP forbids.")
    if not answer.media_type.isascii() or not (answer.phrase.isascii() and answer.phrase.isprintable()):
        raise ValueError("A response's media type and reason phrase must be printable ASCII.")
    headers = {
        _as_str(name): _as_str(value)
        for name, value in answer.headers.items()
        if name.lower() not in _SET_BY_FRONTEND
    }
    return Answer(
        answer.body, _as_str(answer.media_type), int(answer.status), headers, _as_str(answer.phrase)
    )


def _as_str(text: str) -> str:
    """The frontend could not unpickle a user's subclass, such as an enum. Half a surrogate pair raises."""
    return text.encode().decode()


def is_status(value: object) -> bool:
    return isinstance(value, int) and 200 <= value <= 599


def error_answer(
    code: int, type_: str, message: str, headers: Mapping[str, str] | None = None, **more: Any
) -> Answer:
    """In TorchServe's envelope."""
    text = message[:4000].encode(errors="backslashreplace").decode()
    content = orjson.dumps({"code": code, "type": type_, "message": text, **more})
    return Answer(content, status=code, headers=headers or {})


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, tuple) else value.tolist()
