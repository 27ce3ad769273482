"""Matches a checkpoint's tensors with a model's, under the names that `from_pretrained` would give them."""

import re
from collections import defaultdict
from collections.abc import Sequence

from loadbay.files.huggingface.shard_headers import ShardTensor
from loadbay.host.private import using_private
from loadbay.models.llm.checks.architecture import Architecture

USE_OWN_CONFIG = "Use the config.json that was saved with these weights."
USE_ALL_WEIGHTS = "Use the weights that were saved with this config.json, and all of them."


class Coverage:
    def __init__(self, architecture: Architecture, stored: Sequence[ShardTensor]) -> None:
        self.held: dict[str, list[ShardTensor]] = defaultdict(list)
        """The tensors that are loaded as they are stored, by their names in the model."""
        self.to_convert: dict[str, list[tuple[str, ShardTensor]]] = defaultdict(list)
        """The tensors that transformers splits or joins, each with the pattern that its key matched."""
        names = architecture.own_names([tensor.key for tensor in stored])
        for tensor in stored:
            name, pattern = names[tensor.key]
            if pattern:
                self.to_convert[name].append((pattern, tensor))
            else:
                self.held[name].append(tensor)
        self.tied: dict[int, list[str]] = defaultdict(list)
        """The names of each of the model's tensors. One that is tied to another has several."""
        for name, parameter in architecture.tensors.items():
            self.tied[id(parameter)].append(name)
        with using_private("transformers", "PreTrainedModel._keys_to_ignore_on_load_missing and _unexpected"):
            self._optional = architecture.model._keys_to_ignore_on_load_missing or ()
            self._ignored = architecture.model._keys_to_ignore_on_load_unexpected or ()

    def missing(self) -> list[list[str]]:
        """The names of each of the model's tensors that is not in `held`."""
        return [names for names in self.tied.values() if self.held.keys().isdisjoint(names)]

    def is_optional(self, name: str) -> bool:
        """Whether the model's class declares that a checkpoint may lack this tensor."""
        return any(re.search(pattern, name) for pattern in self._optional)

    def is_ignored(self, name: str) -> bool:
        """Whether the model's class declares that it has no use for this stored tensor."""
        return any(re.search(pattern, name) for pattern in self._ignored)
