"""Gives an embedder or a ranker that transformers has no class for the outputs that its task reads."""

from typing import Any

import torch
from torch import Tensor, nn

from loadbay.models.backends.settings.pooling import Pooling
from loadbay.models.backends.settings.sentence import SentenceSettings


class SentenceEncoder(nn.Module):
    def __init__(self, model: Any, settings: SentenceSettings) -> None:
        super().__init__()
        self.model, self.pooling = model, Pooling(settings)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Any:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        states = self.model(input_ids=input_ids, attention_mask=attention_mask, **types)[0]
        return self.pooling(states, attention_mask)


class NextToken(nn.Module):
    """A language model's logits for the token after each text, and for no other position."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        # The padding moves to the left, so that every text ends in the last column.
        width, lengths = input_ids.shape[1], attention_mask.sum(1, keepdim=True)
        positions = (torch.arange(width, device=input_ids.device) + lengths) % width
        return self.model(
            input_ids=input_ids.gather(1, positions),
            attention_mask=attention_mask.gather(1, positions),
            position_ids=positions,
            logits_to_keep=1,
        ).logits[:, -1]
