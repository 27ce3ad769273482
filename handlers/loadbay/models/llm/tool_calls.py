"""Reads an answer as it grows, and tells its content from its calls of tools."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from loadbay.models.llm.grammar import call_opening

CALL_TAG = "<tool_call>"


def _format(**calls: Any) -> dict[str, Any]:
    fields = {"tool_calls": {"repeats": True, "content": "json", **calls}, "content": {"content": "text"}}
    return {"start_anchor_pattern": r"\Z", "fields": fields}


# Response templates for transformers' parser, for a model that brings none.
CALL_FORMATS = [
    # Hermes, and the many models that follow it
    _format(
        open_pattern=rf"\s*{CALL_TAG}",
        close="</tool_call>",
        transform={"type": "function", "function": "{content}"},
    ),
    # Llama 3.1 to 3.3
    _format(
        open_pattern=r"(?:<\|python_tag\|>)?"
        r'\{(?:"type": "function", )?"name": "(?P<name>[\w-]+)", "parameters": ',
        close_pattern=r"\}\s*\Z",
        transform={"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    ),
]


def has_tagged_json_calls(response_template: dict[str, Any]) -> bool:
    """Whether a call is `CALL_TAG` and then the JSON that `Vocabulary.call_grammar` describes."""
    calls = response_template["fields"]["tool_calls"]
    opening = str(calls.get("open") or calls.get("open_pattern")).removeprefix(r"\s*").removesuffix(r"\s*")
    return opening == CALL_TAG and calls.get("content") == "json"


@dataclass(frozen=True)
class Piece:
    kind: Literal["content", "reasoning_content", "name", "arguments"]
    """A `name` starts a call, and the `arguments` that follow are that call's."""
    text: str


class Reader:
    """For an answer that is all content."""

    def read(self, text: str, finish_reason: str | None) -> Iterator[Piece]:
        """Takes the text that is new since the last call."""
        yield Piece("content", text)


class ForcedCall(Reader):
    """For an answer that `Vocabulary.call_grammar` has made one call."""

    def __init__(self, names: Collection[str]) -> None:
        self._names, self._unread, self._is_named = names, "", False

    def read(self, text: str, finish_reason: str | None) -> Iterator[Piece]:
        self._unread += text
        if not self._is_named:
            name = next((one for one in self._names if self._unread.startswith(call_opening(one))), None)
            if name is None:
                return
            self._unread, self._is_named = self._unread.removeprefix(call_opening(name)), True
            yield Piece("name", name)
        # A brace at the end may close the call, and so be no part of the arguments.
        arguments = self._unread if finish_reason == "length" else self._unread.removesuffix("}")
        self._unread = self._unread[len(arguments) :]
        yield Piece("arguments", arguments)


class ParsedCalls(Reader):
    """For an answer in the model's own format. From a call that cannot be read, the rest is content."""

    def __init__(self, parser: Any) -> None:
        self._parser = parser
        self._unsent = ""
        """The text since the last piece."""

    def read(self, text: str, finish_reason: str | None) -> Iterator[Piece]:
        # The parser loses the events of a text in which it fails, so it gets one character at a time.
        for character in [*text, ""] if finish_reason else text:  # The empty one ends the answer.
            self._unsent += character
            if self._parser is None:
                continue
            try:
                events = self._parser.feed(character) if character else self._parser.finalize()[1]
                pieces = [piece for event in events for piece in _pieces(event)]
            except (ValueError, TypeError, LookupError, RecursionError):
                self._parser = None
                continue
            if pieces:
                self._unsent = _after(self._unsent, pieces[-1])
                yield from pieces
        if self._parser is None:
            yield Piece("content", self._unsent)
            self._unsent = ""


def _after(text: str, piece: Piece) -> str:
    return "" if piece.kind == "arguments" else text.partition(piece.text)[2]


def _pieces(event: dict[str, Any]) -> Iterator[Piece]:
    match event:
        case {"type": "region_chunk", "field": "content", "text": text} if text:
            yield Piece("content", text)
        case {"type": "region_chunk", "field": "reasoning_content" | "thinking", "text": text} if text:
            yield Piece("reasoning_content", text)
        case {"type": "region_close", "field": "tool_calls", "value": value}:
            for call in value if isinstance(value, list) else [value]:
                match call:
                    case {"function": {"name": str(name), "arguments": dict(arguments)}}:
                        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                        # `encode` fails on half of a surrogate pair, which JSON's escapes can spell.
                        (name + text).encode()
                    case {"function": {"name": str(name), **others}} if name.isascii() and not others:
                        text = "{}"
                    case _:
                        raise ValueError("This is not a call.")
                yield from (Piece("name", name), Piece("arguments", text))
