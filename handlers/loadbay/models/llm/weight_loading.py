"""Fills an empty model from its shards, so that a rank only ever copies its own part of a tensor."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from loadbay.failures import Failure, Kind, LoadError, listed
from loadbay.models.llm.conversions import Converters
from loadbay.models.llm.load_plan import LoadPlan, LowRankUpdate, Source


def map_weights(model: torch.nn.Module, plan: LoadPlan) -> None:
    """Point each tensor of the model at its bytes in a mapped shard. No weight is read yet."""
    shards = {path: _mapped(path) for path in {source.path for source in plan.sources.values()}}
    filled: dict[torch.Tensor, torch.Tensor] = {}  # keyed by the empty tensor, so that ties are kept
    tensors = dict(_tensors(model))
    for name, source in plan.sources.items():
        empty, stored = tensors[name], shards[source.path](source.key)
        if stored.shape != empty.shape:
            message = f"{source.key} in {source.path.name} is {list(stored.shape)}, not {list(empty.shape)}."
            raise LoadError(Failure(Kind.WEIGHTS_MISMATCH, message, hint="Use the shards' own config.json."))
        filled.setdefault(empty, _like(empty, stored))
    _fill(model, filled)

    # Checked before the split, which would replace any meta tensor with uninitialised memory.
    converted = {tensors[name] for conversion in plan.conversions for name in conversion.outputs}
    real = {*filled.values(), *converted}
    unfilled = [name for name, one in model.named_parameters() if one not in real]
    unfilled += [
        name for name, one in _tensors(model) if one.is_meta and one not in real and name not in unfilled
    ]
    if unfilled:
        message = f"No shard holds {len(unfilled)} of the model's tensors: {listed(unfilled, 5)}."
        hint = "List every shard of this model in its checkpoint."
        raise LoadError(Failure(Kind.META_TENSOR, message, hint=hint, details={"tensors": len(unfilled)}))


def compare_duplicates(plan: LoadPlan) -> None:
    """Where tied tensors are stored with different values, transformers keeps both."""
    shard = cache(_mapped)
    for one, other in plan.duplicates:
        if not torch.equal(shard(one.path)(one.key), shard(other.path)(other.key)):
            message = f"config.json ties {other.key} to {one.key}, but their stored values differ."
            hint = 'Set `"tie_word_embeddings": false` in config.json.'
            raise LoadError(Failure(Kind.WEIGHTS_MISMATCH, message, hint=hint))


def compute_weights(model: Any, plan: LoadPlan, wanted: Callable[[str], bool]) -> bool:
    """Make the wanted tensors that are not stored as the model needs them. Returns whether there were any.

    They are whole and take memory, so the caller asks for one layer's at a time, and then splits it.
    """
    conversions = [one for one in plan.conversions if wanted(one.name)]
    updates = {name: update for name, update in plan.updates.items() if wanted(name)}
    if not conversions and not updates:
        return False
    shard, tensors = cache(_mapped), dict(_tensors(model))

    def read(source: Source) -> torch.Tensor:
        return shard(source.path)(source.key)

    for conversion in conversions:
        results = Converters(model).run(conversion, read)
        _fill(model, {tensors[name]: _like(tensors[name], results[name]) for name in conversion.outputs})
    for name, update in updates.items():
        weight = model.get_parameter(name)
        weight.data = _merged(weight.data, update, read).to(plan.torch_dtype)
    return True


def _merged(
    weight: torch.Tensor, update: LowRankUpdate, read: Callable[[Source], torch.Tensor]
) -> torch.Tensor:
    merged = (weight.T if update.is_transposed else weight).to(torch.float32, copy=True)
    merged.addmm_(read(update.up).float(), read(update.down).float(), alpha=update.scale)
    if update.magnitude:
        merged *= (read(update.magnitude).float() / merged.norm(dim=1))[:, None]
    return merged.T if update.is_transposed else merged


def copy_tensor(tensor: torch.Tensor, plan: LoadPlan, device: torch.device) -> None:
    """Give a view its own memory, so that the larger tensor or the file behind it can go."""
    is_weight = isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point()
    dtype = plan.torch_dtype if is_weight else tensor.dtype
    tensor.data = tensor.data.to(device, dtype, copy=True, memory_format=torch.contiguous_format)


def copy_weights(model: torch.nn.Module, plan: LoadPlan, device: torch.device) -> Iterator[tuple[int, int]]:
    """Copy this rank's slices, and yield after each shard how many of all the shards are done.

    A shard is unmapped when its last tensor has been copied.
    """
    files = {one: plan.sources[name].path for name, one in _tensors(model) if name in plan.sources}
    by_shard: dict[Path, list[torch.Tensor]] = defaultdict(list)
    for tensor in dict.fromkeys(tensor for _, tensor in _tensors(model)):
        # A tensor that is in no file was computed by the model, or made by the split.
        by_shard[files.get(tensor) or min(source.path for source in plan.sources.values())].append(tensor)
    for done, path in enumerate(sorted(by_shard), 1):
        for tensor in by_shard[path]:
            copy_tensor(tensor, plan, device)
        yield done, len(by_shard)


def _like(empty: torch.Tensor, stored: torch.Tensor) -> torch.Tensor:
    if isinstance(empty, torch.nn.Parameter):
        return torch.nn.Parameter(stored, False)
    return stored.to(empty.dtype)


def _fill(model: torch.nn.Module, filled: Mapping[torch.Tensor, torch.Tensor]) -> None:
    for name, empty in list(_tensors(model)):
        if empty in filled:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, filled[empty])


def _mapped(path: Path) -> Callable[[str], torch.Tensor]:
    if path.suffix.lower() == ".safetensors":
        return safe_open(path, "pt").get_tensor
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"  # What torch wrote before 1.6 is not, and cannot be mapped.
    state: Mapping[str, torch.Tensor] = torch.load(path, "cpu", weights_only=True, mmap=is_zip)
    return state.__getitem__


def _tensors(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    return chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
