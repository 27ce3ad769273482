"""All that the ranks need to load a language model that has passed its checks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import torch


RunnerName = Literal["packed", "chunked", "stepwise", "uncached"]
"""Fastest first. All but `packed` run one sequence at a time. The model's own cache is then continued by any
number of tokens (`chunked`), by one (`stepwise`), or never (`uncached`)."""


@dataclass(frozen=True)
class Split:
    by: Literal["heads", "rows"]
    """By heads, a rank caches only its own. By rows, every rank computes all of attention."""
    experts: bool
    """Whether each rank holds only some of a layer's experts."""
    linears: frozenset[str] = frozenset()
    """The modules that are split by rows, by their names within a layer."""
    tensors: frozenset[str] = frozenset()
    """Those of which a rank holds a part, with `*` for the numbers in their names."""


@dataclass(frozen=True)
class Proof:
    """What gave the logits of `generate` on a small twin of the model."""

    runner: RunnerName = "stepwise"
    split: Split | None = None
    """None on one rank, or if no split was right."""
    has_twin: bool = True
    """If not, the model runs whole, in the steps that `generate` would take, and is proved at its load."""


@dataclass(frozen=True)
class Source:
    """Where one of the model's tensors is stored."""

    path: Path
    key: str


@dataclass(frozen=True)
class Conversion:
    """Stored tensors that transformers reshapes into the model's, as it stacks a layer's experts."""

    name: str
    """transformers' name for the conversion, which is usually that of its first result."""
    inputs: tuple[tuple[str, Source], ...]
    """In order, each with the pattern that its key matched."""
    outputs: tuple[str, ...] = ()


@dataclass(frozen=True)
class LowRankUpdate:
    """What a LoRA adapter adds to one matrix: `scale * up @ down`."""

    down: Source
    up: Source
    scale: float
    is_transposed: bool
    magnitude: Source | None
    """With DoRA, the length that each output's weights then get."""


@dataclass(frozen=True)
class LoadPlan:
    name: str
    folder: Path
    tokenizer_folder: Path
    config: Any
    """transformers' config."""
    dtype: str
    ranks: int
    """How many ranks the model is split over."""
    sources: Mapping[str, Source]
    """Each parameter and persistent buffer, by the model's own name. Tied names have the same source."""
    max_length: int
    cache_tokens: int
    runner: RunnerName
    split: Split | None
    conversions: tuple[Conversion, ...] = ()
    """They make the tensors that `sources` lacks."""
    updates: Mapping[str, LowRankUpdate] = field(default_factory=dict)
    duplicates: tuple[tuple[Source, Source], ...] = ()
    """Tied tensors that are stored twice. The first is the one that is loaded."""
    has_twin: bool = True

    @property
    def needs_whole_prompts(self) -> bool:
        """Whether a prompt must be read in one step, since its parts would be computed again or differ."""
        return self.runner in ("stepwise", "uncached")

    @property
    def torch_dtype(self) -> torch.dtype:
        import torch

        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype
