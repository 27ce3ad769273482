"""A folder's weights as their headers describe them, and the type in which they will be loaded."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError
from loadbay.files.formats.json_file import read_json
from loadbay.files.stamps import identity
from loadbay.models.backends.base import Estimate
from loadbay.models.llm.checks.checkpoints import indexed_shards
from loadbay.models.llm.checks.shard_headers import Stored, read_shard

_WIDTHS = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


@dataclass(frozen=True)
class Checkpoint:
    files: list[Path]
    tensors: Mapping[str, Stored]
    dtype: str
    """The entry's, or else the one that the model was saved in."""

    def estimate(self) -> Estimate:
        """transformers leaves a tensor in its mapped safetensors file, unless it has to convert it."""
        floats = [one for one in self.tensors.values() if one.is_float]
        is_mapped = self.files[0].suffix == ".safetensors" and all(one.dtype == self.dtype for one in floats)
        size = _WIDTHS[self.dtype] * sum(prod(one.shape) for one in floats)
        return Estimate(size, is_mapped, identity(self.files[0]))


def read_checkpoint(spec: ModelSpec, folder: Path) -> Checkpoint:
    """Raises `LoadError` with the faults of every shard."""
    if not (shards := indexed_shards(folder)):
        message = f"{spec.path} holds no model.safetensors or pytorch_model.bin, and no index of shards."
        hint = "Put the weights that `save_pretrained` wrote beside config.json, under their own names."
        raise LoadError(Failure(Kind.ARTIFACT_MISSING, message, hint=hint))
    tensors: dict[str, Stored] = {}
    failures: list[Failure] = []
    for shard in shards:
        try:
            tensors |= read_shard(spec, shard)
        except LoadError as error:
            failures += error.failures
    if failures:
        raise LoadError(*failures)
    config = read_json(folder / "config.json", Kind.ARTIFACT_CORRUPT).data
    dtypes = [
        spec.dtype,
        config.get("dtype"),
        config.get("torch_dtype"),
        *(t.dtype for t in tensors.values()),
    ]
    dtype = next((str(one) for one in dtypes if str(one) in _WIDTHS), "float32")
    return Checkpoint([shard.path for shard in shards], tensors, dtype)
