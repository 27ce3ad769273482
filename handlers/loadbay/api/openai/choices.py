"""One choice of a reply, in OpenAI's shape: whole, or as the chunks of a stream."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from loadbay.models.llm.generation import Generation, Logprob
    from loadbay.models.llm.tool_calls import Reader

Json = dict[str, Any]


class Choice(ABC):
    _empty_content: ClassVar[Json]

    def __init__(self, index: int, generation: Generation, bytes_of: Callable[[int], bytes]) -> None:
        self._index, self._generation, self._bytes_of = index, generation, bytes_of
        self._sent_characters = self._sent_logprobs = 0
        self._is_closed = False

    @abstractmethod
    def whole(self) -> Json: ...

    def chunks(self) -> Iterator[Json]:
        if self._is_closed:
            return
        reason = self._generation.finish_reason  # Read first: the text is complete once there is a reason.
        text = self._generation.text[self._sent_characters :]
        self._sent_characters += len(text)
        if content := self._new_content(text, reason):
            yield self._choice(content, None)
        if reason:
            self._is_closed = True
            yield self._choice(self._empty_content, reason)

    @abstractmethod
    def _new_content(self, text: str, reason: str | None) -> Json | None: ...

    @abstractmethod
    def _logprobs(self, logprobs: Sequence[Logprob]) -> Json: ...

    def _choice(self, content: Json, reason: str | None) -> Json:
        unsent = self._generation.logprobs[self._sent_logprobs :]
        self._sent_logprobs += len(unsent)
        logprobs = None if self._generation.prompt.sampling.logprobs is None else self._logprobs(unsent)
        return {"index": self._index, **content, "logprobs": logprobs, "finish_reason": reason}


class TextChoice(Choice):
    _empty_content: ClassVar = {"text": ""}
    _offset = 0

    def whole(self) -> Json:
        return self._choice({"text": self._generation.text}, self._generation.finish_reason)

    def _new_content(self, text: str, reason: str | None) -> Json | None:
        return {"text": text} if text else None

    def _logprobs(self, logprobs: Sequence[Logprob]) -> Json:
        offsets = []
        for one in logprobs:
            offsets.append(self._offset)
            # A character is counted at its first byte.
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._bytes_of(one.token))
        return {
            "tokens": [self._token_text(one.token) for one in logprobs],
            "token_logprobs": [one.value for one in logprobs],
            "top_logprobs": [
                {
                    self._token_text(token): value
                    for token, value in [*one.likeliest.items(), (one.token, one.value)]
                }
                for one in logprobs
            ],
            "text_offset": offsets,
        }

    def _token_text(self, token: int) -> str:
        """OpenAI's spelling, which keeps apart the tokens that hold a part of a character."""
        try:
            return self._bytes_of(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes_of(token))


class ChatChoice(Choice):
    _empty_content: ClassVar = {"delta": {}}

    def __init__(
        self,
        index: int,
        generation: Generation,
        bytes_of: Callable[[int], bytes],
        reader: Reader,
        *,
        several_calls: bool,
    ) -> None:
        super().__init__(index, generation, bytes_of)
        self._reader, self._several_calls = reader, several_calls
        self._calls = 0
        self._has_begun = False

    def whole(self) -> Json:
        reason = self._generation.finish_reason
        message = {"role": "assistant", "content": "", **self._delta(self._generation.text, reason)}
        for call in message.get("tool_calls", ()):
            del call["index"]
        if self._calls and not message["content"].strip():
            message["content"] = None
        return self._choice({"message": message}, reason)

    def chunks(self) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            delta = {"role": "assistant", "content": ""}
            yield {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": None}
        yield from super().chunks()

    def _new_content(self, text: str, reason: str | None) -> Json | None:
        delta = self._delta(text, reason)
        return {"delta": delta} if delta else None

    def _delta(self, text: str, reason: str | None) -> Json:
        delta: Json = {}
        calls: dict[int, Json] = {}
        for piece in self._reader.read(text, reason):
            if piece.kind == "name":
                # Mistral's templates take back only an id of nine letters and digits.
                function = {"name": piece.text, "arguments": ""}
                calls[self._calls] = {"id": uuid.uuid4().hex[:9], "type": "function", "function": function}
                self._calls += 1
            elif piece.text and piece.kind == "arguments":
                call = calls.setdefault(self._calls - 1, {"function": {"arguments": ""}})
                call["function"]["arguments"] += piece.text
            elif piece.text:
                delta[piece.kind] = delta.get(piece.kind, "") + piece.text
        kept = [{"index": index, **call} for index, call in calls.items() if self._several_calls or not index]
        return delta | {"tool_calls": kept} if kept else delta

    def _choice(self, content: Json, reason: str | None) -> Json:
        return super()._choice(content, "tool_calls" if reason == "stop" and self._calls else reason)

    def _logprobs(self, logprobs: Sequence[Logprob]) -> Json:
        content = [
            self._entry(one.token, one.value)
            | {"top_logprobs": [self._entry(*other) for other in one.likeliest.items()]}
            for one in logprobs
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, value: float) -> Json:
        spelt = self._bytes_of(token)
        return {"token": spelt.decode(errors="replace"), "logprob": value, "bytes": list(spelt)}
