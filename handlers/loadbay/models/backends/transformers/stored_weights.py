"""A folder's weights as their headers describe them, and the type in which they will be loaded."""

from math import prod
from pathlib import Path

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError
from loadbay.files.formats.json_file import read_json
from loadbay.files.huggingface.checkpoint import Checkpoint, indexed_shards
from loadbay.files.huggingface.shard_headers import ShardTensor
from loadbay.files.stamps import identity
from loadbay.models.backends.base import Estimate

_WIDTHS = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


def stored_tensors(spec: ModelSpec, folder: Path) -> list[ShardTensor]:
    """Raises `LoadError` with the faults of every shard."""
    if not (shards := indexed_shards(folder)):
        message = f"{spec.path} holds no model.safetensors or pytorch_model.bin, and no index of shards."
        hint = "Put the weights that `save_pretrained` wrote beside config.json, under their own names."
        raise LoadError(Failure(Kind.ARTIFACT_MISSING, message, hint=hint))
    tensors, failures = Checkpoint(tuple(shards)).read_tensors(spec)
    if failures:
        raise LoadError(*failures)
    return list({tensor.key: tensor for tensor in tensors}.values())  # A later shard's replaces an earlier's.


def load_dtype(spec: ModelSpec, folder: Path) -> str:
    """The entry's `dtype`, or else the one that the model was saved in."""
    stored = [tensor.dtype for tensor in stored_tensors(spec, folder)]
    config = read_json(folder / "config.json", Kind.ARTIFACT_CORRUPT).data
    dtypes = [spec.dtype, config.get("dtype"), config.get("torch_dtype"), *stored]
    return next((str(one) for one in dtypes if str(one) in _WIDTHS), "float32")


def estimate_weights(spec: ModelSpec, folder: Path) -> Estimate:
    """transformers leaves a tensor in its mapped safetensors file, unless it has to convert it."""
    floats = [tensor for tensor in stored_tensors(spec, folder) if tensor.dtype]
    dtype, first_file = load_dtype(spec, folder), indexed_shards(folder)[0].path
    is_mapped = first_file.suffix == ".safetensors" and all(one.dtype == dtype for one in floats)
    return Estimate(_WIDTHS[dtype] * sum(prod(one.shape) for one in floats), is_mapped, identity(first_file))
