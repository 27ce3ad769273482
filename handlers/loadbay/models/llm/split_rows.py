"""Linear layers split by rows. Every rank gets the whole output, so the model's own code needs no change."""

from collections.abc import Collection
from typing import Any

import torch
from torch.nn import functional

from loadbay.models.ranks.all_reduce import all_reduce
from loadbay.models.ranks.rank_group import Place


class SplitLinear(torch.nn.Module):
    """One rank's rows of a linear layer. An output layer that is tied to the embedding stays tied."""

    def __init__(self, whole: torch.nn.Linear, place: Place, is_tied: bool = False) -> None:
        super().__init__()
        self.in_features, self.out_features = whole.in_features, whole.out_features
        self.rows = place.part_of(self.out_features)
        self.own_rows = self.rows if is_tied else slice(None)
        self.weight = whole.weight if is_tied else torch.nn.Parameter(whole.weight[self.rows], False)
        self.bias = None if whole.bias is None else torch.nn.Parameter(whole.bias[self.rows], False)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        output = hidden.new_zeros(*hidden.shape[:-1], self.out_features)
        output[..., self.rows] = functional.linear(hidden, self.weight[self.own_rows], self.bias)
        all_reduce(output)
        return output


def split_head(model: Any, place: Place) -> None:
    head = model.get_output_embeddings()
    if type(head) is torch.nn.Linear:
        is_tied = head.weight is model.get_input_embeddings().weight
        for name in [name for name, module in model.named_modules() if module is head]:
            model.set_submodule(name, SplitLinear(head, place, is_tied))


def split_rows(layer: torch.nn.Module, linears: Collection[str], place: Place) -> None:
    """Split those of a model layer's linear modules that are named."""
    for name, module in list(layer.named_modules()):
        if name in linears and isinstance(module, torch.nn.Linear):
            layer.set_submodule(name, SplitLinear(module, place))
