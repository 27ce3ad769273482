"""Which files of a Hugging Face folder hold its weights."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError
from loadbay.files.formats.json_file import read_json
from loadbay.files.huggingface.shard_headers import Shard, ShardTensor, read_shard

WEIGHT_FORMATS = ("model.safetensors", "pytorch_model.bin")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_NOT_WEIGHTS = re.compile(r"\.|adapter_model|training_args|optimizer|scheduler|rng_")


@dataclass(frozen=True)
class Checkpoint:
    shards: tuple[Shard, ...]
    where: str | None = None
    """The line of the user's list. None if the shards were found without one."""
    failures: tuple[Failure, ...] = ()
    mismatch_causes: tuple[Failure, ...] = ()
    """Reported first if the shards turn out not to fit the model."""

    def read_tensors(self, spec: ModelSpec) -> tuple[list[ShardTensor], list[Failure]]:
        """The tensors of the shards that can be read, and the faults of the others."""
        tensors: list[ShardTensor] = []
        failures: list[Failure] = []
        for shard in self.shards:
            try:
                tensors += read_shard(spec, shard)
            except LoadError as error:
                failures += error.failures
        return tensors, failures


def indexed_shards(folder: Path) -> list[Shard]:
    """The files that `from_pretrained` would read."""
    for name in WEIGHT_FORMATS:
        if os.path.lexists(folder / name):
            return [Shard(folder / name, name)]
        if (folder / f"{name}.index.json").exists():
            index = read_json(folder / f"{name}.index.json", Kind.ARTIFACT_CORRUPT)
            files = index.data.get("weight_map")
            if not isinstance(files, dict) or not are_file_names(list(files.values())):
                message = f"{index.path.name} has no `weight_map` from tensors to files."
                hint = "Copy it again, or delete it: the shards are found without it."
                raise LoadError(Failure(Kind.ARTIFACT_CORRUPT, message, hint=hint, where=index.where()))
            return [Shard(folder / file, file, index.where(file)) for file in sorted(set(files.values()))]
    return []


def weight_files(folder: Path) -> Iterator[list[Path]]:
    """The folder's files that may hold weights, a list for each format."""
    for patterns in (["*.safetensors"], ["*.bin"], ["*.pt", "*.pth"]):
        paths = (path for pattern in patterns for path in folder.glob(pattern))
        yield sorted(path for path in paths if not _NOT_WEIGHTS.match(path.name))


def derive_checkpoint(folder: Path) -> Checkpoint:
    found = indexed_shards(folder) or [Shard(p, p.name) for p in next(filter(None, weight_files(folder)), [])]
    if not found:
        message = f"{folder.name} holds no .safetensors or .bin file, so every weight would be left unset."
        raise LoadError(Failure(Kind.META_TENSOR, message, hint="Copy the weights beside config.json."))
    return Checkpoint(tuple(found))


def are_file_names(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(name, str) and 0 < len(name) < 4096 and name.isprintable() for name in value
    )
