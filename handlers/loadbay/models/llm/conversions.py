"""Reshapes stored tensors into the model's own, with the converters that `from_pretrained` uses."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch

from loadbay.host.private import using_private
from loadbay.models.llm.load_plan import Conversion, Source

_INTERFACE = "conversion_mapping and core_model_loading"


class Converters:
    def __init__(self, model: Any) -> None:
        self._model = model
        with using_private("transformers", _INTERFACE):
            from transformers.conversion_mapping import get_model_conversion_mapping
            from transformers.core_model_loading import WeightConverter

            steps = [one for one in get_model_conversion_mapping(model) if isinstance(one, WeightConverter)]
            self._by_pattern = {pattern: step for step in steps for pattern in step.source_patterns}

    def run(self, conversion: Conversion, read: Callable[[Source], torch.Tensor]) -> dict[str, torch.Tensor]:
        """The model's tensors by name. On meta tensors, this finds their names and shapes."""
        tensors = [(pattern, source.key, read(source)) for pattern, source in conversion.inputs]
        with using_private("transformers", _INTERFACE):
            converter: Any = deepcopy(self._by_pattern[tensors[0][0]])
            for pattern, key, tensor in tensors:
                converter.add_tensor(conversion.name, key, pattern, tensor)
            results = converter.convert(conversion.name, model=self._model, config=self._model.config)
        return {name: one[0] if isinstance(one, list) else one for name, one in results.items()}
