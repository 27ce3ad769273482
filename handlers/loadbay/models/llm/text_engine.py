"""What a backend gives the text-generation task if its runtime tokenises, batches and samples by itself."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from loadbay.models.llm.generation import Generation, Prompt
from loadbay.models.llm.sampling import Sampling


class TextEngine(ABC):
    """It is its own scheduler. Any thread may call any method."""

    vocabulary: int
    max_length: int
    end_tokens: frozenset[int]
    settings: Mapping[str, Any]
    """The model's own defaults, under the names of generation_config.json."""
    template_tokenizer: Any
    """A tokenizer of transformers that can render chats and parse answers, but has no vocabulary."""

    @abstractmethod
    def encode(self, text: str, *, special_tokens: bool) -> list[int]: ...

    @abstractmethod
    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool) -> str: ...

    @abstractmethod
    def check(self, sampling: Sampling) -> None:
        """Raises `BadRequest` for a setting that it cannot honour."""

    @abstractmethod
    def start(self, prompt: Prompt, end_tokens: Collection[int]) -> Generation: ...

    @abstractmethod
    def step(self) -> None:
        """Wait until a generation has moved on."""

    @abstractmethod
    def drop(self, generations: Collection[Generation]) -> None: ...

    def finish(self, generations: Collection[Generation]) -> None:
        """Wait until these generations are done. If the caller is interrupted, they are dropped."""
        try:
            while not all(generation.done for generation in generations):
                self.step()
        except BaseException:
            self.drop(generations)
            raise
