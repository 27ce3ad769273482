"""A PEFT adapter in a model's folder. LoRA is merged into the weights, and anything else is refused."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError
from loadbay.files.formats.json_file import JsonFile, read_json
from loadbay.files.huggingface.checkpoint import ADAPTER_WEIGHTS
from loadbay.files.huggingface.hub import ADAPTER_CONFIG
from loadbay.files.huggingface.shard_headers import Shard, read_shard
from loadbay.models.llm.checks.architecture import Architecture
from loadbay.models.llm.load_plan import LowRankUpdate, Source

_MERGE = "Merge it with PEFT's `merge_and_unload()`, and save the result in a folder of its own."
_APPLIED = {"peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"}
# These describe training, or choose the tensors that the adapter's file then holds.
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode", "peft_version"),
    *("target_modules", "exclude_modules", "layers_pattern", "layers_to_transform", "modules_to_save"),
    *("bias", "fan_in_fan_out", "lora_dropout", "megatron_core", "qalora_group_size", "eva_config"),
}
# Other ways to initialise an adapter, such as PiSSA, also change the weights that it is added to.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_PART = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?")


@dataclass(frozen=True)
class Adapter:
    replaced: Mapping[str, Source]
    """Tensors that were trained whole."""
    updates: Mapping[str, LowRankUpdate]


def read_adapter(spec: ModelSpec, folder: Path, architecture: Architecture) -> Adapter:
    """An empty one if the folder has none. Raises `LoadError` unless all of it can be applied."""
    if not (folder / ADAPTER_CONFIG).exists():
        return Adapter({}, {})
    file = read_json(folder / ADAPTER_CONFIG, Kind.ARTIFACT_CORRUPT)
    _check_settings(file)
    name = next((one for one in ADAPTER_WEIGHTS if (folder / one).exists()), ADAPTER_WEIGHTS[0])
    shapes = {one.key: one.shape for one in read_shard(spec, Shard(folder / name, name))}

    replaced: dict[str, Source] = {}
    parts: dict[str, dict[str, Source]] = {}
    for key in shapes:
        source, bare = Source(folder / name, key), key.removeprefix("base_model.model.")
        if match := _PART.fullmatch(bare):
            parts.setdefault(match[1], {})[match[2]] = source
            continue
        own = _own_name(architecture, bare.replace(".base_layer.", "."), key)
        _check_shape(key, shapes[key], tuple(architecture.tensors[own].shape))
        replaced[own] = source
    updates = {}
    for module, found in parts.items():
        own = _own_name(architecture, f"{module}.weight", module)
        updates[own] = _update(file, architecture, module, own, found, shapes)
    return Adapter(replaced, updates)


def _check_settings(file: JsonFile) -> None:
    for key, value in ({"peft_type": None} | file.data).items():
        if key == "peft_type":
            is_known = value == "LORA"
        elif key == "init_lora_weights":
            is_known = value in _PLAIN_STARTS
        else:
            is_known = not value or key in _APPLIED | _WITHOUT_EFFECT
        if not is_known:
            message = f"An adapter whose `{key[:80]}` is {str(value)[:80]} cannot be applied."
            raise LoadError(Failure(Kind.ARTIFACT_FORMAT, message, hint=_MERGE, where=file.where(key)))


def _own_name(architecture: Architecture, name: str, key: str) -> str:
    [(own, pattern)] = architecture.own_names([name]).values()
    tensors = architecture.tensors
    if pattern or own not in tensors:
        message = f"The adapter changes {key}, which is not one of this model's tensors."
        raise LoadError(Failure(Kind.WEIGHTS_MISMATCH, message, hint=f"If this is its base model: {_MERGE}"))
    if sum(one is tensors[own] for one in tensors.values()) > 1:
        message = f"The adapter changes {key}, which the model ties to another tensor."
        raise LoadError(Failure(Kind.ARTIFACT_FORMAT, message, hint=_MERGE))
    return own


def _update(
    file: JsonFile,
    architecture: Architecture,
    module: str,
    name: str,
    parts: Mapping[str, Source],
    shapes: Mapping[str, tuple[int, ...]],
) -> LowRankUpdate:
    import torch

    wanted = {"A", "B", "magnitude_vector"} if file.data.get("use_dora") else {"A", "B"}
    weight = architecture.tensors[name]
    if parts.keys() != wanted or weight.dim() != 2:
        message = f"The adapter's tensors for {module} are not those of a LoRA matrix with these settings."
        raise LoadError(Failure(Kind.WEIGHTS_MISMATCH, message, hint=_MERGE, where=file.where()))
    # Embeddings, and GPT-2's Conv1D, have a row for each input.
    is_linear = isinstance(architecture.model.get_submodule(name.rpartition(".")[0]), torch.nn.Linear)
    outputs, inputs = weight.shape if is_linear else reversed(weight.shape)
    rank = _number(file, "r", "rank_pattern", module)
    alpha = _number(file, "lora_alpha", "alpha_pattern", module)
    expected = {"A": (rank, inputs), "B": (outputs, rank), "magnitude_vector": (outputs,)}
    for part, source in parts.items():
        _check_shape(source.key, shapes[source.key], expected[part])
    scale = alpha / (rank**0.5 if file.data.get("use_rslora") else rank)
    return LowRankUpdate(parts["A"], parts["B"], scale, not is_linear, parts.get("magnitude_vector"))


def _number(file: JsonFile, key: str, overrides_key: str, module: str) -> Any:
    """A setting's value for one module. As in PEFT, the first pattern that ends its name overrides it."""
    try:
        overrides = (file.data.get(overrides_key) or {}).items()
        matching = (value for pattern, value in overrides if re.fullmatch(rf"(.*\.)?({pattern})", module))
        value = next(matching, file.data.get(key, 8))
    except (AttributeError, re.error):
        value = None
    if not isinstance(value, int | float) or not 0 < value < 1e9:
        message = f"`{key}` and `{overrides_key}` give {module} no number above 0."
        hint = f"Restore the {ADAPTER_CONFIG} that PEFT wrote."
        raise LoadError(Failure(Kind.ARTIFACT_CORRUPT, message, hint=hint, where=file.where(key)))
    return value


def _check_shape(key: str, stored: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if stored != expected:
        message = f"In the adapter, {key} is {list(stored)}, where the model needs {list(expected)}."
        hint = "Use the base model that it was trained on, with any tokens that were added for it."
        raise LoadError(Failure(Kind.WEIGHTS_MISMATCH, message, hint=hint))
