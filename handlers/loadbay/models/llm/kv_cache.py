"""The keys and values that attention keeps for one sequence.

Each layer's lie in one tensor with room for the whole answer, so a step writes only its own tokens, and
attention reads the rest where they are. A paged cache would have to gather its pages at every token, since
torch has no attention over pages on a CPU.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch


@dataclass
class KeyValueCache:
    capacity: int = 0
    """How many tokens it has room for. Without enough, it grows."""
    length: int = 0
    layers: dict[Hashable, torch.Tensor] = field(default_factory=dict)
    """For each attention layer, its keys and values: [2, 1, heads, capacity, width].

    A layer with a sliding window keeps them all too, since another sequence may continue from any token.
    """

    def copy_from(self, source: "KeyValueCache", length: int, capacity: int) -> None:
        """Hold the source's first tokens. The source may be this cache: only one layer is ever held twice."""
        if length > source.length:
            raise ValueError(f"A sequence of {source.length} tokens has no prefix of {length}.")
        for layer, old in source.layers.items():
            if source is not self or capacity != self.capacity:
                self.layers[layer] = new = _with_room(old, capacity)
                new.narrow(3, 0, length).copy_(old.narrow(3, 0, length))
        self.length, self.capacity = length, capacity

    def make_room(self, count: int) -> None:
        if self.length + count > self.capacity:
            self.copy_from(self, self.length, max(self.length + count, 2 * self.capacity))

    def write(self, layer: Hashable, new: torch.Tensor) -> torch.Tensor:
        """Put a step's keys and values after the first `length`, and return the layer's whole tensor."""
        if (held := self.layers.get(layer)) is None:
            held = self.layers[layer] = _with_room(new, self.capacity)
        held.narrow(3, self.length, new.shape[3]).copy_(new)
        return held


def _with_room(like: torch.Tensor, capacity: int) -> torch.Tensor:
    return like.new_empty(*like.shape[:3], capacity, like.shape[4])
