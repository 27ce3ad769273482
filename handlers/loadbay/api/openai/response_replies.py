"""The answer of `v1/responses`, as one object or as numbered server-sent events."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import orjson

from loadbay.answer import Answer
from loadbay.api.job import Job
from loadbay.api.openai.parameters import BadParameter
from loadbay.api.openai.prompts import choices_for
from loadbay.api.openai.response_items import CallOutput, Event, Json, MessageOutput, Output, ReasoningOutput
from loadbay.api.openai.response_requests import ResponseRequest
from loadbay.api.pending import EVENT_STREAM, DescribeError, Pending, event
from loadbay.api.stream import Stream
from loadbay.model import Request
from loadbay.models.llm.prefix_cache import cache_scope

if TYPE_CHECKING:
    from loadbay.models.llm.tool_calls import Piece
    from loadbay.models.tasks.text_generation import TextGeneration

# This route's names for the parameters that the chat path may blame.
_OWN_NAMES = {"response_format": "text.format", "reasoning_effort": "reasoning.effort"}


class PendingResponse(Pending):
    def __init__(
        self, name: str, request: Request, asked: ResponseRequest, describe_error: DescribeError
    ) -> None:
        super().__init__(Job(name, request, self._start), describe_error)
        self._asked, self._scope = asked, cache_scope(request.headers, asked.chat.cache_salt)
        self._reply: ResponseReply | None = None

    def _start(self, task: TextGeneration) -> Stream:
        try:
            self._reply = ResponseReply(task, self._asked, self._scope)
        except BadParameter as error:
            raise BadParameter(_OWN_NAMES.get(error.param or "", error.param), error.problem) from None
        return self._reply

    def error_event(self, answer: Answer) -> bytes:
        if not (answer.is_error and self._reply and self._asked.chat.stream):
            return b""
        error = orjson.loads(answer.body)
        error = error.get("error", error)  # An answer that is too large is refused in loadbay's own shape.
        fields = {"code": str(error["code"]), "message": error["message"], "param": error.get("param")}
        # The event's type has these fields at the top, but the `openai` package raises only for `error`.
        return self._reply.written([("error", {**fields, "error": error})])


class ResponseReply(Stream):
    def __init__(self, task: TextGeneration, asked: ResponseRequest, scope: bytes) -> None:
        choices = choices_for(task, asked.chat)
        [prompt], self._reader = choices.prompts, choices.new_reader()
        super().__init__(task, [replace(prompt, cache_scope=scope)])
        self._chat = asked.chat
        if asked.chat.stream:
            self.media_type = f"{EVENT_STREAM}; charset=utf-8"
        self._heading = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": task.spec.name,
            "temperature": prompt.sampling.temperature,
            "top_p": prompt.sampling.top_p,
            "store": False,
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            **asked.repeated,
        }
        self._items: list[Output] = []
        self._read_characters = self._sent_events = self._calls = 0
        self._blank = ""
        """Held back until text follows, since the space around calls is no message."""

    def unsent(self) -> bytes:
        return self.written(self._new_events(None)) if self._chat.stream else b""

    def ending(self) -> Answer:
        reason = self.generations[0].finish_reason
        status = "incomplete" if reason == "length" else "completed"
        events = [*self._new_events(reason), *self._last_events(status)]
        response = self._response(status) | {"usage": self._usage()}
        if reason == "length":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if not self._chat.stream:
            return Answer(orjson.dumps(response))
        return Answer(
            self.written([*events, (f"response.{status}", {"response": response})]), self.media_type
        )

    def written(self, events: Iterable[Event]) -> bytes:
        lines = []
        for kind, fields in events:
            data = orjson.dumps({"type": kind, "sequence_number": self._sent_events, **fields})
            lines.append(f"event: {kind}\n".encode() + event(data))
            self._sent_events += 1
        return b"".join(lines)

    def _new_events(self, reason: str | None) -> Iterator[Event]:
        if not self._sent_events:
            yield "response.created", {"response": self._response("in_progress")}
            yield "response.in_progress", {"response": self._response("in_progress")}
        text = self.generations[0].text[self._read_characters :]
        self._read_characters += len(text)
        for piece in self._reader.read(text, reason):
            if piece.text:
                yield from self._events_of(piece)

    def _events_of(self, piece: Piece) -> Iterator[Event]:
        if piece.kind == "name":
            self._calls, self._blank = self._calls + 1, ""
        if piece.kind in ("name", "arguments"):
            if self._calls > 1 and not self._chat.parallel_tool_calls:
                return
            if piece.kind == "name":
                yield from self._begin(CallOutput(len(self._items), piece.text))
            else:
                yield from self._items[-1].add(piece.text)
            return
        kind = MessageOutput if piece.kind == "content" else ReasoningOutput
        if not (self._items and isinstance(self._items[-1], kind)):
            if kind is MessageOutput and piece.text.isspace():
                self._blank += piece.text
                return
            yield from self._begin(kind(len(self._items)))
        text = self._blank + piece.text if kind is MessageOutput else piece.text
        self._blank = ""
        yield from self._items[-1].add(text)

    def _begin(self, item: Output) -> Iterator[Event]:
        if self._items:
            yield from self._items[-1].close("completed")
        self._items.append(item)
        yield from item.open()

    def _last_events(self, status: str) -> Iterator[Event]:
        if not self._items:
            yield from self._begin(MessageOutput(0))
            if self._blank:
                yield from self._items[0].add(self._blank)
        yield from self._items[-1].close(status)

    def _response(self, status: str) -> Json:
        return {**self._heading, "status": status, "output": [item.whole() for item in self._items]}

    def _usage(self) -> Json:
        read, written = self.prompt_tokens, self.new_tokens
        # The reader works on text, so the reasoning's tokens are counted anew.
        thoughts = [item.text for item in self._items if isinstance(item, ReasoningOutput)]
        reasoning = sum(len(self.task.encode(text, special_tokens=False)) for text in thoughts)
        return {
            "input_tokens": read,
            "input_tokens_details": {
                "cached_tokens": self.generations[0].cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": min(reasoning, written)},
            "total_tokens": read + written,
        }
