"""The output items of `v1/responses`. Each gives the events that open it, add to it and close it."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

Json = dict[str, Any]
Event = tuple[str, Json]
"""Its type, and its fields."""


class Output(ABC):
    _prefix: ClassVar[str]

    def __init__(self, index: int) -> None:
        self.text, self.status = "", "in_progress"
        self._index, self._id = index, f"{self._prefix}_{uuid.uuid4().hex}"
        self._place = {"item_id": self._id, "output_index": index}

    def whole(self) -> Json:
        return {"id": self._id, "status": self.status, **self._fields()}

    def open(self) -> Iterator[Event]:
        yield "response.output_item.added", {"output_index": self._index, "item": self.whole()}

    @abstractmethod
    def add(self, text: str) -> Iterator[Event]: ...

    def close(self, status: str) -> Iterator[Event]:
        self.status = status
        yield "response.output_item.done", {"output_index": self._index, "item": self.whole()}

    @abstractmethod
    def _fields(self) -> Json: ...


class CallOutput(Output):
    _prefix = "fc"

    def __init__(self, index: int, name: str) -> None:
        super().__init__(index)
        # Mistral's templates take back only an id of nine letters and digits.
        self._name, self._call_id = name, uuid.uuid4().hex[:9]

    def add(self, text: str) -> Iterator[Event]:
        self.text += text
        yield "response.function_call_arguments.delta", {**self._place, "delta": text}

    def close(self, status: str) -> Iterator[Event]:
        fields = {**self._place, "name": self._name, "arguments": self.text}
        yield "response.function_call_arguments.done", fields
        yield from super().close(status)

    def _fields(self) -> Json:
        return {"type": "function_call", "call_id": self._call_id, "name": self._name, "arguments": self.text}


class TextOutput(Output):
    """An item whose content is one part of text."""

    _item_fields: ClassVar[Json]
    _part_type: ClassVar[str]
    _part_fields: ClassVar[Json] = {}
    _event_fields: ClassVar[Json] = {}

    def open(self) -> Iterator[Event]:
        yield from super().open()
        yield self._event("content_part.added", part=self._part())

    def add(self, text: str) -> Iterator[Event]:
        self.text += text
        yield self._event(f"{self._part_type}.delta", delta=text, **self._event_fields)

    def close(self, status: str) -> Iterator[Event]:
        yield self._event(f"{self._part_type}.done", text=self.text, **self._event_fields)
        yield self._event("content_part.done", part=self._part())
        yield from super().close(status)

    def _fields(self) -> Json:
        return {**self._item_fields, "content": [] if self.status == "in_progress" else [self._part()]}

    def _part(self) -> Json:
        return {"type": self._part_type, "text": self.text, **self._part_fields}

    def _event(self, name: str, **fields: Any) -> Event:
        return f"response.{name}", {**self._place, "content_index": 0, **fields}


class MessageOutput(TextOutput):
    _prefix, _part_type = "msg", "output_text"
    _item_fields: ClassVar = {"type": "message", "role": "assistant"}
    _part_fields: ClassVar = {"annotations": [], "logprobs": []}
    _event_fields: ClassVar = {"logprobs": []}


class ReasoningOutput(TextOutput):
    _prefix, _part_type = "rs", "reasoning_text"
    _item_fields: ClassVar = {"type": "reasoning", "summary": []}
