"""Gives each rank some of a layer's experts. AutoTP would leave all of them on every rank."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from loadbay.models.ranks.all_reduce import all_reduce
from loadbay.models.ranks.rank_group import Place


def expert_modules(module: torch.nn.Module) -> Iterator[Any]:
    """The modules that stack their experts' weights, and can skip the experts that another rank holds."""
    return (one for one in module.modules() if hasattr(one, "_is_expert_parallel"))


def split_experts(layer: torch.nn.Module, place: Place) -> None:
    for experts in expert_modules(layer):
        own = place.part_of(experts.num_experts)
        for name, whole in list(experts.named_parameters(recurse=False)):
            setattr(experts, name, torch.nn.Parameter(whole[own], False))
        experts.num_experts, experts._is_expert_parallel = own.stop - own.start, True
        experts.register_forward_pre_hook(partial(_route_to_own, own))
        experts.register_forward_hook(_sum_over_ranks)


def _route_to_own(own: slice, experts: Any, arguments: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """transformers skips the number after the last expert."""
    hidden, chosen, weights = arguments
    elsewhere = (chosen < own.start) | (chosen >= own.stop)
    chosen = (chosen - own.start).masked_fill(elsewhere, experts.num_experts)
    return hidden, chosen, weights.masked_fill(elsewhere, 0)


def _sum_over_ranks(experts: Any, arguments: object, output: torch.Tensor) -> torch.Tensor:
    output = output.contiguous()
    all_reduce(output)
    return output
