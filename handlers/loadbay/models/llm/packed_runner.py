"""Runs all of a step's sequences as one row of tokens, so that nothing is padded."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain
from typing import Any

import torch

from loadbay.models.llm.imports import import_transformers
from loadbay.models.llm.kv_cache import KeyValueCache
from loadbay.models.llm.linear import speed_up_linears
from loadbay.models.llm.load_plan import RunnerName
from loadbay.models.llm.packed_attention import Pack
from loadbay.models.llm.rope import depends_on_length
from loadbay.models.llm.serial_runner import SerialRunner

ATTENTION = "loadbay"

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_OTHER_ATTENTION = ("softcap", "s_aux", "position_bias", "alibi")


class Unpackable(Exception):
    """The model's attention does something that the packed one does not."""


def has_only_attention(model: Any) -> bool:
    """Whether attention alone carries the past, with no recurrent or convolutional layer."""
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    # Only older releases of transformers have `_is_stateful`. Newer ones list every kind of layer.
    return set(kinds) <= _ATTENTION_LAYERS and not getattr(model, "_is_stateful", False)


class PackedRunner:
    max_sequences = 64

    def __init__(self, model: Any, device: torch.device) -> None:
        config = model.config.get_text_config()
        if (
            not model.is_backend_compatible()
            or not has_only_attention(model)
            or depends_on_length(config)  # The furthest position in a call may be another sequence's.
        ):
            raise Unpackable
        model.set_attn_implementation(ATTENTION)
        speed_up_linears(model)
        self.model, self._device, self._layers = model, device, config.num_hidden_layers
        self.sequences: dict[int, KeyValueCache] = {}

    def tokens_to_run(self, tokens: Mapping[int, Sequence[int]]) -> int:
        return sum(map(len, tokens.values()))

    def reserve(self, key: int, capacity: int, source: int | None, shared: int) -> None:
        cache = self.sequences[key] if source == key else KeyValueCache()
        cache.copy_from(cache if source is None else self.sequences[source], shared, capacity)
        self.sequences[key] = cache

    def step(self, tokens: Mapping[int, Sequence[int]]) -> torch.Tensor:
        sequences = [self.sequences.setdefault(key, KeyValueCache()) for key in tokens]
        counts = [len(new) for new in tokens.values()]
        for one, count in zip(sequences, counts, strict=True):
            one.make_room(count)
        pack = Pack(sequences, counts)
        positions = [range(one.length, one.length + n) for one, n in zip(sequences, counts, strict=True)]
        inputs = (
            [list(chain(*tokens.values()))],
            [list(chain(*positions))],
            [n - 1 for n in accumulate(counts)],
        )
        logits = self._forward(pack, *(torch.tensor(one, device=self._device) for one in inputs))[0]
        if len(logits) != len(sequences) or not len(pack.layers) == len(set(pack.layers)) == self._layers:
            raise Unpackable
        for one, count in zip(sequences, counts, strict=True):
            one.length += count
        return logits

    def _forward(self, pack: Pack, *inputs: torch.Tensor) -> torch.Tensor:
        return run_model(self.model, pack, *inputs)


def make_runner(name: RunnerName, model: Any, device: torch.device) -> PackedRunner | SerialRunner:
    return PackedRunner(model, device) if name == "packed" else SerialRunner(model, device, name)


def run_model(
    model: Any, pack: Any, tokens: torch.Tensor, positions: torch.Tensor, last: torch.Tensor
) -> torch.Tensor:
    """The logits after the tokens whose places are in `last`."""
    logits: torch.Tensor = model(
        input_ids=tokens, position_ids=positions, logits_to_keep=last, use_cache=False, loadbay_pack=pack
    ).logits
    return logits


def _attend(
    layer: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    scaling: float | None = None,
    loadbay_pack: Pack | None = None,
    **settings: Any,
) -> tuple[torch.Tensor, None]:
    if (
        loadbay_pack is None
        or attention_mask is not None
        or (not torch.jit.is_tracing() and key.shape != value.shape)  # type: ignore[attr-defined]
        or any(settings.get(name) is not None for name in _OTHER_ATTENTION)
        or ("sliding_window" not in settings and vars(layer.config).get("sliding_window"))
    ):
        raise Unpackable
    pairs, window = torch.stack((key, value)), settings.get("sliding_window")
    return loadbay_pack.attend(layer, query, pairs, scaling, window).contiguous(), None


import_transformers().AttentionInterface.register(ATTENTION, _attend)
