"""Completions and chats as one object, or as server-sent events."""

import time
import uuid
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import orjson

from loadbay.answer import Answer
from loadbay.api.openai.choices import ChatChoice, TextChoice
from loadbay.api.openai.parameters import Chat, Completion
from loadbay.api.openai.prompts import choices_for
from loadbay.api.pending import event
from loadbay.api.stream import Stream

if TYPE_CHECKING:
    from loadbay.models.tasks.text_generation import TextGeneration


class Whole(Stream):
    streams = False

    def __init__(self, task: "TextGeneration", asked: Completion | Chat, cache_scope: bytes) -> None:
        choices = choices_for(task, asked)
        readers = [choices.new_reader() for _ in choices.prompts]
        super().__init__(task, [replace(prompt, cache_scope=cache_scope) for prompt in choices.prompts])
        self._asked = asked
        self._choices = [
            ChatChoice(index, one, self._bytes_of, readers[index], several_calls=asked.parallel_tool_calls)
            if isinstance(asked, Chat)
            else TextChoice(index, one, self._bytes_of)
            for index, one in enumerate(self.generations)
        ]
        is_chat = isinstance(asked, Chat)
        chat_object = "chat.completion.chunk" if self.streams else "chat.completion"
        self._heading = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if is_chat else "text_completion",
            "created": int(time.time()),
            "model": task.spec.name,
        }

    def ending(self) -> Answer:
        choices = [choice.whole() for choice in self._choices]
        return Answer(orjson.dumps({**self._heading, "choices": choices, "usage": self._usage()}))

    def _bytes_of(self, token: int) -> bytes:
        return self.task.vocabulary.bytes_of(token)

    @property
    def prompt_tokens(self) -> int:
        """A prompt counts once, however many choices it has."""
        return super().prompt_tokens // self._asked.n

    def _usage(self) -> dict[str, Any]:
        read, written = self.prompt_tokens, self.new_tokens
        cached = sum(generation.cached_tokens for generation in self.generations[:: self._asked.n])
        counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


class Streamed(Whole):
    media_type = "text/event-stream; charset=utf-8"
    streams = True

    def unsent(self) -> bytes:
        return self._events(is_last=False)

    def ending(self) -> Answer:
        return Answer(self._events(is_last=True) + event(b"[DONE]"), self.media_type)

    def _events(self, *, is_last: bool) -> bytes:
        with_usage = self._asked.stream_options and self._asked.stream_options.include_usage
        heading = {**self._heading, "usage": None} if with_usage else self._heading
        chunks = [{**heading, "choices": [chunk]} for choice in self._choices for chunk in choice.chunks()]
        if is_last and with_usage:
            chunks.append({**heading, "choices": [], "usage": self._usage()})
        return b"".join(event(orjson.dumps(chunk)) for chunk in chunks)
