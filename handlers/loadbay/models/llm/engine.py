"""What a language model's backend gives the text-generation task."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


class Engine(ABC):
    """Runs sequences of tokens on every rank, and keeps their keys and values. It lives on rank 0.

    Only its scheduler calls `reserve`, `step` and `free`, one call at a time.
    """

    folder: Path
    """Holds the model's config."""
    tokenizer_folder: Path
    vocabulary: int
    end_tokens: frozenset[int]
    """Those of config.json."""
    max_length: int
    """The most tokens in one sequence."""
    cache_tokens: int
    """The most in all sequences together; at least `max_length`."""
    max_sequences: int
    max_step_tokens: int
    """The most in one step."""
    weight_bytes: int
    """Of the weights that rank 0 holds."""
    shares_prefixes: bool
    """Whether a sequence may begin with another's keys and values.

    It may not where those depend on the sequence's length, or where a layer has a recurrent state.
    """

    @abstractmethod
    def reserve(self, key: int, capacity: int, source: int | None = None, shared: int = 0) -> None:
        """Start a sequence with room for `capacity` tokens, from the first `shared` tokens of `source`.

        `source` may be `key` itself. Call it only if `shares_prefixes`. It fails as `step` does.
        """

    @abstractmethod
    def step(self, tokens: Mapping[int, Sequence[int]]) -> torch.Tensor:
        """Append tokens to these sequences; a new key starts one. Returns each one's next-token logits.

        The logits are float32, on the CPU. When any rank fails, these sequences are gone from every rank, and
        `LoadError` names that rank.
        """

    @abstractmethod
    def free(self, keys: Collection[int]) -> None:
        """Drop these sequences on every rank. Unknown keys are ignored."""

    @abstractmethod
    def held(self) -> list[int]:
        """How many tokens each rank's cache holds."""

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """What the report says of it, such as its ranks and how they communicate."""

    @abstractmethod
    def close(self) -> None:
        """Drop the model on every rank."""
