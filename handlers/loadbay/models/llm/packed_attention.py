"""Attention for a step whose sequences lie end to end in one row of tokens."""

from collections.abc import Hashable, Sequence

import torch
from torch.nn.functional import scaled_dot_product_attention

from loadbay.models.llm.kv_cache import KeyValueCache


class Pack:
    """One step's sequences, and how many new tokens each has."""

    def __init__(self, sequences: Sequence[KeyValueCache], counts: list[int]) -> None:
        self._sequences, self._counts = sequences, counts
        self._masks: dict[tuple[int, int, int | None], torch.Tensor] = {}
        self.layers: list[Hashable] = []
        """The layers that have run their attention so far."""

    def attend(
        self,
        layer: Hashable,
        query: torch.Tensor,
        pairs: torch.Tensor,
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        """Store the keys and values, and return [1, tokens, heads, width].

        `query` is [1, heads, tokens, width], and `pairs` is [2, 1, key-value heads, tokens, width].
        """
        self.layers.append(layer)
        if len(self._sequences) == 1:
            return self._attend_one(self._sequences[0], layer, query, pairs, scale, window)
        queries, news = query.split_with_sizes(self._counts, 2), pairs.split_with_sizes(self._counts, 3)
        parts = zip(self._sequences, queries, news, strict=True)
        return torch.cat([self._attend_one(one, layer, q, new, scale, window) for one, q, new in parts], 1)

    def _attend_one(
        self,
        sequence: KeyValueCache,
        layer: Hashable,
        query: torch.Tensor,
        new: torch.Tensor,
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        _, heads, count, width = query.shape
        first = max(0, sequence.length + 1 - window) if window else 0
        seen = sequence.length + count - first
        keys, values = sequence.write(layer, new).narrow(3, first, seen).unbind()
        if count == 1:
            # The heads that share keys go in as one head's queries, so that those keys are read once.
            grouped = query.view(1, new.shape[2], -1, width)
            output = scaled_dot_product_attention(grouped, keys, values, scale=scale)
            return output.reshape(1, 1, heads, width)
        is_causal = count == seen <= (window or seen)
        mask = None if is_causal else self._mask(query, seen, window)
        return scaled_dot_product_attention(
            query, keys, values, mask, is_causal=is_causal, scale=scale, enable_gqa=True
        ).transpose(1, 2)

    def _mask(self, query: torch.Tensor, seen: int, window: int | None) -> torch.Tensor:
        """Which of the `seen` tokens each of the last ones may look at."""
        count = query.shape[2]
        if (mask := self._masks.get((count, seen, window))) is None:
            mask = torch.ones(count, seen, dtype=torch.bool, device=query.device).tril_(seen - count)
            if window:
                mask.triu_(seen - count - window + 1)
            self._masks[count, seen, window] = mask
        return mask
