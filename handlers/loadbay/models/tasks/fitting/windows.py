"""Tags a text of any length, in overlapping windows whose logits are joined into one sequence."""

from collections.abc import Iterator
from typing import Any

import torch

# A window's margin on each side, which only gives context to the tokens within, is this part of it.
_MARGIN = 8


def read_in_windows(pipeline: Any, limit: int) -> None:
    """Replace the steps of a `token-classification` pipeline. Its own last step then groups the tokens."""
    tokenizer, forward = pipeline.tokenizer, pipeline.forward

    def encode_whole(text: str, **_: Any) -> Iterator[dict[str, Any]]:
        wanted = {"return_special_tokens_mask": True, "return_offsets_mapping": tokenizer.is_fast}
        encoded = tokenizer(text, return_tensors="pt", verbose=False, **wanted)
        yield {**encoded, "sentence": text, "is_last": True}

    def forward_in_windows(whole: dict[str, Any]) -> Any:
        tensors = {name: value for name, value in whole.items() if isinstance(value, torch.Tensor)}
        length = whole["input_ids"].shape[1]
        if length <= limit:
            return forward(whole)
        joined = None
        for positions, start, end in _windows(whole["special_tokens_mask"][0], limit):
            logits = forward(whole | {name: value[:, positions] for name, value in tensors.items()})["logits"]
            joined = logits.new_zeros(1, length, logits.shape[-1]) if joined is None else joined
            joined[:, start:end] = logits[:, (positions >= start) & (positions < end)]
        return {"offset_mapping": None, **whole, "logits": joined}

    pipeline.preprocess, pipeline.forward = encode_whole, forward_in_windows


def _windows(is_special: torch.Tensor, limit: int) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Each window's positions, with the special tokens at both ends, and the range that it answers for."""
    every = torch.arange(len(is_special), device="cpu")
    ordinary = every[is_special == 0]
    first, last = int(ordinary[0]), int(ordinary[-1]) + 1
    size = limit - (len(every) - (last - first))
    margin = size // _MARGIN
    for start in range(first, last, size - 2 * margin):
        # The last window is not filled from the left, since taggers are weakest at their last positions.
        begin = max(first, start - margin)
        positions = torch.cat([every[:first], every[begin : min(last, begin + size)], every[last:]])
        yield positions, start, min(last, start + size - 2 * margin)
