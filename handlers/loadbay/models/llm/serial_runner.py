"""Runs one sequence at a time, for the models that cannot be packed."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from loadbay.models.llm.imports import import_transformers
from loadbay.models.llm.load_plan import RunnerName
from loadbay.models.llm.rope import rope_settings

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass
class _Sequence:
    tokens: list[int] = field(default_factory=list)
    cache: dict[str, Any] = field(default_factory=dict)
    """The keyword argument that hands the model its cache."""

    @property
    def length(self) -> int:
        return len(self.tokens)


class SerialRunner:
    """Uses the model's own attention and cache."""

    max_sequences = 1

    def __init__(self, model: Any, device: torch.device, name: RunnerName) -> None:
        self._model, self._device, self._name = model, device, name
        self._takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        self._dynamic_ropes = [one for one in model.modules() if "dynamic" in str(vars(one).get("rope_type"))]
        self._cache_expiry = _cache_expiry(model)
        self.sequences: dict[int, _Sequence] = {}

    def tokens_to_run(self, tokens: Mapping[int, Sequence[int]]) -> int:
        """How many tokens this step will put through the model: the new ones, or else the whole sequence."""
        ((key, new),) = tokens.items()
        sequence = self.sequences.get(key, _Sequence())
        return len(new) if self._can_use_cache(sequence, len(new)) else sequence.length + len(new)

    def step(self, tokens: Mapping[int, Sequence[int]]) -> torch.Tensor:
        count = self.tokens_to_run(tokens)
        ((key, new),) = tokens.items()
        sequence = self.sequences.setdefault(key, _Sequence())
        sequence.tokens += new
        if count == sequence.length:
            sequence.cache = {}
            self._reset_dynamic_ropes()
        inputs = {"input_ids": torch.tensor([sequence.tokens[-count:]], device=self._device)}
        if self._takes_positions:
            positions = torch.arange(sequence.length - count, sequence.length, device=self._device)
            inputs["position_ids"] = positions[None]
        keeps_cache = self._name != "uncached"
        output = self._model(**inputs, logits_to_keep=1, use_cache=keeps_cache, **sequence.cache)
        if keeps_cache:
            sequence.cache = next(({name: output[name]} for name in _CACHE_NAMES if name in output), {})
        logits: torch.Tensor = output.logits[:, -1]
        return logits

    def _can_use_cache(self, sequence: _Sequence, new: int) -> bool:
        expires = sequence.length <= self._cache_expiry < sequence.length + new
        return bool(sequence.cache) and not expires and (new == 1 or self._name == "chunked")

    def _reset_dynamic_ropes(self) -> None:
        """They keep the frequencies of the longest sequence so far, until they see a short one."""
        for rope in self._dynamic_ropes:
            hidden = torch.zeros(1, 1, 1, device=self._device)
            first = torch.zeros(1, 1, dtype=torch.long, device=self._device)
            if isinstance(rope.rope_type, dict):
                for layer_type in rope.rope_type:
                    rope(hidden, first, layer_type)
            else:
                rope(hidden, first)


def _cache_expiry(model: Any) -> int:
    """The length past which `generate` computes a sequence again under LongRoPE's long factors, or 0.

    Phi-3 and its relatives do that, in a method of their own. Other models keep the keys that they have.
    """
    usual = import_transformers().GenerationMixin.prepare_inputs_for_generation
    if type(model).prepare_inputs_for_generation is usual:
        return 0
    ropes = [one for one in rope_settings(model.config) if one.get("rope_type") == "longrope"]
    return int(ropes[0]["original_max_position_embeddings"]) if ropes else 0
