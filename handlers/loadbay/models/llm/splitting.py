"""Cuts a model down to one rank's part, a layer at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from loadbay.models.llm.load_plan import Split
from loadbay.models.llm.split_experts import split_experts
from loadbay.models.llm.split_rows import split_rows
from loadbay.models.ranks.rank_group import Place

SplitLayer = Callable[[torch.nn.Module], None]
SplitByHeads = Callable[[Any, Place], SplitLayer]
"""Given the whole model, returns what cuts one of its layers down to a rank's attention heads."""


def layers_of(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, torch.nn.Module]]:
    """The members of the model's outermost lists of modules, each with the prefix of its tensors' names."""
    for name, child in module.named_children():
        if isinstance(module, torch.nn.ModuleList):
            yield f"{prefix}{name}.", child
        else:
            yield from layers_of(child, f"{prefix}{name}.")


def layer_splitter(model: Any, split: Split, place: Place, by_heads: SplitByHeads) -> SplitLayer:
    split_heads = by_heads(model, place) if split.by == "heads" else None

    def split_layer(layer: torch.nn.Module) -> None:
        if split_heads:
            split_heads(layer)
        else:
            split_rows(layer, split.linears, place)
        if split.experts:
            split_experts(layer, place)

    return split_layer
