"""The names and shapes of the tensors in one shard, from its header."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from pickle import UnpicklingError
from pickletools import genops

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError, did_you_mean, summary
from loadbay.files.formats.file_faults import sound_format
from loadbay.files.formats.identify import COPY_AGAIN, Format
from loadbay.files.formats.safetensors import Header, read_header
from loadbay.files.stamps import until_changed

_FLOATS = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}


@dataclass(frozen=True)
class Shard:
    path: Path
    name: str
    where: str | None = None


@dataclass(frozen=True)
class ShardTensor:
    shard: Shard
    key: str
    shape: tuple[int, ...]
    dtype: str | None
    """torch's name for it, or None unless it is one of the ordinary floating-point types."""


def read_shard(spec: ModelSpec, shard: Shard) -> list[ShardTensor]:
    """Raises `LoadError`, at the line that lists the shard."""
    try:
        header = _read(spec, shard)
    except LoadError as error:
        raise LoadError(*(replace(f, where=shard.where or f.where) for f in error.failures)) from None
    return [ShardTensor(shard, key, shape, _FLOATS.get(dtype)) for key, (shape, dtype) in header.items()]


def _read(spec: ModelSpec, shard: Shard) -> Header:
    if not os.path.exists(shard.path):  # noqa: PTH110 (pathlib raises for a name that is too long)
        # Numbered shards have similar names, so suggest only one that differs in letter case or suffix.
        beside = os.listdir(shard.path.parent) if os.path.isdir(shard.path.parent) else []  # noqa: PTH112, PTH208
        alike = [name for name in beside if Path(name).stem.lower() == shard.path.stem.lower()]
        near = did_you_mean(shard.path.name, set(alike) - {shard.path.name})
        message = f"{shard.name} is listed, but is not in {shard.path.parent}.{near}"
        raise LoadError(Failure(Kind.ARTIFACT_MISSING, message, hint="Copy it there, or correct the list."))
    found = sound_format(spec, shard.path, shard.name)
    if found is Format.SAFETENSORS:
        return read_header(shard.path) or {}
    if found is not Format.CHECKPOINT:
        message = f"{shard.name} is {found.value}, not safetensors or a torch.save checkpoint."
        raise LoadError(Failure(Kind.ARTIFACT_FORMAT, message, hint="Save the model with `save_pretrained`."))
    try:
        return _pickled_header(shard.path)
    except Exception as error:  # a damaged pickle raises whatever it stumbles on
        if isinstance(error, TypeError) or (isinstance(error, UnpicklingError) and "GLOBAL" in str(error)):
            message = f"{shard.name} holds more than named tensors, and a shard's code is never run."
            hint = "Save its `state_dict()` alone, or use `save_pretrained`."
            raise LoadError(Failure(Kind.ARTIFACT_FORMAT, message, hint=hint)) from None
        message, cause = f"{shard.name} is truncated or damaged.", summary(error)
        raise LoadError(Failure(Kind.ARTIFACT_CORRUPT, message, hint=COPY_AGAIN, cause=cause)) from None


@until_changed
def _pickled_header(path: Path) -> Header:
    import torch

    with torch.serialization.skip_data():
        state = torch.load(path, map_location="meta", weights_only=True)
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise TypeError
    _refuse_truncated(path, [value.untyped_storage().nbytes() for value in state.values()])
    floats = {getattr(torch, name): code for code, name in _FLOATS.items()}
    return {str(key): (tuple(value.shape), floats.get(value.dtype, "")) for key, value in state.items()}


def _refuse_truncated(path: Path, sizes: list[int]) -> None:
    """Find truncation in the format from before torch 1.6, which is not a zip.

    It holds five pickles, the last of which lists the storages, then each storage after its 8-byte length.
    Which tensors share a storage is lost on meta, so the smallest are counted.
    """
    with path.open("rb") as file:
        if file.read(2) == b"PK":
            return
        file.seek(0)
        *_, keys = ([step.name for step, _, _ in genops(file)] for _ in range(5))
        storages = sorted(sizes)[: sum("UNICODE" in name for name in keys)]
        if path.stat().st_size < file.tell() + sum(8 + size for size in storages):
            raise EOFError("the file ends before its last tensor does")
