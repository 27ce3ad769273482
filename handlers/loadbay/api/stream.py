"""An answer that takes many steps of a language model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from loadbay.answer import Answer, CutText, marked_truncated
from loadbay.model import BadRequest

if TYPE_CHECKING:
    from loadbay.model import Request
    from loadbay.models.llm.generation import Prompt
    from loadbay.models.tasks.text_generation import TextGeneration


class SkipsClass(BadRequest):
    """A route that only generates was asked for a model whose class has steps of its own."""

    @classmethod
    def of(cls, name: str) -> "SkipsClass":
        return cls(f"This route would skip the steps of {name}'s class. Call BASE/{name}.")


class Stream(ABC):
    media_type = "application/json"

    def __init__(self, task: "TextGeneration", prompts: Sequence["Prompt"]) -> None:
        self.task = task
        self.generations = task.start(prompts)

    @property
    def error(self) -> BaseException | None:
        return next((generation.error for generation in self.generations if generation.error), None)

    @property
    def is_done(self) -> bool:
        return all(generation.done for generation in self.generations)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(generation.prompt.tokens) for generation in self.generations)

    @property
    def new_tokens(self) -> int:
        return sum(generation.new_tokens for generation in self.generations)

    def unsent(self) -> bytes:
        """What can be sent before the end, which may be nothing. Another thread may be adding tokens."""
        return b""

    @abstractmethod
    def ending(self) -> Answer:
        """The rest, once every generation is done."""


class Plain(Stream):
    """The answer of `BASE/MODEL`."""

    def __init__(self, task: "TextGeneration", request: "Request", *, in_parts: bool) -> None:
        super().__init__(task, [task.preprocess(request)])
        self._request, self._in_parts, self._sent_characters = request, in_parts, 0
        if task.answers_in_json(request):
            self._in_parts = False
        else:
            self.media_type = "text/plain; charset=utf-8"

    def unsent(self) -> bytes:
        if not self._in_parts:
            return b""
        text = self.task.plain_text(self.generations[0])[self._sent_characters :]
        self._sent_characters += len(text)
        return text.encode()

    def ending(self) -> Answer:
        text = self.task.plain_text(self.generations[0])
        answer = self.task.answer(text[self._sent_characters :], self._request)
        return marked_truncated(answer) if isinstance(text, CutText) else answer
