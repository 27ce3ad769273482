"""The pooling and the layers that make one vector of a text's token states."""

from collections.abc import Callable

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from loadbay.models.backends.settings.sentence import Dense, SentenceSettings


def _sum(states: Tensor, weights: Tensor) -> Tensor:
    return (states.masked_fill(weights == 0, 0) * weights).sum(1)


def _mean(states: Tensor, weights: Tensor) -> Tensor:
    return _sum(states, weights) / weights.sum(1)


# Each takes [texts, tokens, width], and a mask of [texts, tokens, 1] whose padding is on the right.
_POOLING: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": _mean,
    "mean_sqrt_len_tokens": lambda states, mask: _sum(states, mask) / mask.sum(1).sqrt(),
    "weightedmean": lambda states, mask: _mean(states, mask * mask.cumsum(1)),
    "lasttoken": lambda states, mask: states.take_along_dim(mask.sum(1, keepdim=True) - 1, 1)[:, 0],
}


class Pooling(nn.Module):
    def __init__(self, settings: SentenceSettings) -> None:
        super().__init__()
        self._modes = settings.pooling
        self.layers = nn.Sequential(*(_dense(one) if one else _Normalize() for one in settings.layers))

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        pooled = [_POOLING[mode](states.float(), mask[..., None]) for mode in self._modes]
        vectors: Tensor = self.layers(torch.cat(pooled, 1))
        return vectors


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=1)


class _Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.float(), requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias.float(), requires_grad=False)

    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.linear(vectors, self.weight, self.bias)


def _dense(dense: Dense) -> nn.Module:
    path = dense.weights
    state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    return nn.Sequential(
        _Linear(state["linear.weight"], state.get("linear.bias")), getattr(nn, dense.activation)()
    )
