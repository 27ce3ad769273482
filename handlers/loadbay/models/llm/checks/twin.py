"""A model's twin: the same code, heads and kinds of layer, but small, and with seeded random weights."""

import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch

from loadbay.models.llm.checks.architecture import Architecture
from loadbay.models.llm.empty_model import compute_buffers, empty_model
from loadbay.models.llm.imports import import_transformers
from loadbay.models.llm.splitting import layers_of

Settings = dict[str, Any]

MOST_PARAMETERS = 100_000_000
_SMALL = 2_000_000
_HEAD_SIZE = 16
_VOCABULARY = 256
_WINDOW = 5
_GRAIN = 64  # AutoTP deals out a matrix's rows in groups of this many.

_DEPTH = "num_hidden_layers"
_WINDOWS = re.compile(r"sliding_window|window_size|attention_chunk_size|attention_window_size|floor_scale")
_INNER_SIZES = re.compile(r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|n_inner|dff|d_ff|d_inner")
_HEAD_SIZES = re.compile(r"(.*_)?head_dim|rotary_dim|kv_channels")
_EXPERTS = re.compile(r"(num|n|moe_num)(_local|_routed)?_experts")


def twin_configs(architecture: Architecture, ranks: int) -> Iterator[Any]:
    """Configs to try in turn, since a family may reject some of the changes. The last is the model's own."""
    config = architecture.config
    is_small = sum(tensor.numel() for tensor in architecture.tensors.values()) <= _SMALL
    depth, layers = architecture.number(_DEPTH), _layers_needed(architecture)
    tries = [(layers, True), (depth, True), (layers, False), (depth, False)]
    for kept, narrows_heads in dict.fromkeys([(layers, False)] if is_small else tries):
        twin = deepcopy(config)
        text = twin.get_text_config()
        overrides = _take_overrides(text, kept)
        if (depth_key := text.attribute_map.get(_DEPTH, _DEPTH)) in vars(text):
            vars(text)[depth_key] = kept
        for settings in (vars(text), *overrides.values()):
            _shorten(settings, depth, kept)
            if not is_small:
                _shrink(settings, ranks)
            if narrows_heads:
                _narrow_heads(settings, architecture)
        if overrides:
            text.per_layer_config = overrides
        if text is not twin and not is_small:
            _shrink_encoders(twin)
        yield twin
    yield config


def random_model(config: Any) -> Any:
    """None if it would be too large. Its weights are drawn so that each of them sways the output."""
    model = empty_model(config, torch.float32)
    if sum(one.numel() for one in model.parameters()) > MOST_PARAMETERS:
        return None
    compute_buffers(model, saved_too=True)
    generator = torch.Generator().manual_seed(0)
    drawn: dict[torch.Tensor, torch.nn.Parameter] = {}
    for name, empty in list(model.named_parameters(remove_duplicate=False)):
        if empty not in drawn:
            values = torch.randn(empty.shape, generator=generator, dtype=torch.float32, device="cpu")
            if empty.dim() > 1:
                values /= max(1, empty.shape[-1]) ** 0.5
            else:
                mean = 1 if name.endswith("weight") else 0  # A norm's scale is near 1, and a bias near 0.
                values = values * 0.3 + mean
            drawn[empty] = torch.nn.Parameter(values.to(empty.dtype), False)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, drawn[empty])
    return model


def copy_of(model: Any) -> Any:
    """A copy that can be split without changing the original, though it shares the weights' memory."""
    return deepcopy(model, {id(one): torch.nn.Parameter(one.data, False) for one in model.parameters()})


def _layers_needed(architecture: Architecture) -> int:
    """The fewest leading layers that include one of each kind, and at least two."""
    depth = architecture.number(_DEPTH)
    lists = [one for one in vars(architecture.config.get_text_config()).values() if _has_length(one, depth)]
    lists = [one for one in lists if list(one) != list(range(depth))]  # not those of layers' numbers
    first_of_kind: dict[str, int] = {}
    for number, (_, layer) in enumerate(list(layers_of(architecture.model.get_decoder()))[:depth]):
        shapes = [(name, one.shape) for name, one in layer.named_parameters()]
        first_of_kind.setdefault(str((shapes, [one[number] for one in lists])), number)
    return min(depth, max([1, *first_of_kind.values()]) + 1)


def _has_length(value: object, length: int) -> bool:
    return isinstance(value, list | tuple) and len(value) == length


def _take_overrides(config: Any, layers: int) -> dict[int, Settings]:
    """Remove the settings that differ from layer to layer, and return those of the first layers."""
    overrides = config.to_dict().get("per_layer_config") or {}
    if overrides:
        config.per_layer_config = None
    return {int(number): settings for number, settings in overrides.items() if int(number) < layers}


def _shrink_encoders(config: Any) -> None:
    """Leave one small layer of each encoder of images or sound, since no text passes through them."""
    for part in vars(config).values():
        if isinstance(part, import_transformers().PreTrainedConfig) and part is not config.get_text_config():
            settings = vars(part)
            settings |= dict.fromkeys(settings.keys() & {_DEPTH, "depth"}, 1)
            _shrink(settings, 1)


def _shorten(settings: Settings, depth: int, layers: int) -> None:
    """Keep the first layers' settings, and make windows so short that a few tokens outgrow them."""
    for key, value in settings.items():
        if _has_length(value, depth) and key != "architectures":
            settings[key] = value[:layers]
        elif _WINDOWS.fullmatch(key) and type(value) is int:
            settings[key] = min(value, _WINDOW)


def _shrink(settings: Settings, ranks: int) -> None:
    """Reduce the vocabulary, the feed-forward layers and the number of experts."""
    chosen = max([1, *(v for k, v in settings.items() if "experts_per_tok" in k and type(v) is int)])
    groups = settings.get("n_group") or 1
    for key, value in settings.items():
        if key.endswith("token_id") and isinstance(value, list):
            settings[key] = None
        elif type(value) is not int:
            continue
        elif "vocab_size" in key:
            settings[key] = min(value, _VOCABULARY)
        elif key.endswith("token_id"):
            settings[key] = min(value, _VOCABULARY - 1)
        elif _INNER_SIZES.fullmatch(key):
            settings[key] = min(value, _GRAIN * ranks + value % _GRAIN)
        elif key.endswith("lora_rank"):
            settings[key] = min(value, _GRAIN)
        elif _EXPERTS.fullmatch(key):
            settings[key] = min(value, max(chosen, ranks, 2 * groups) * 2)


def _narrow_heads(settings: Settings, architecture: Architecture) -> None:
    """Keep the number of heads, on which a split depends, and reduce their size."""
    width = architecture.number("hidden_size")
    head_size = architecture.number("head_dim") or width // architecture.heads
    if head_size <= _HEAD_SIZE:
        return
    for key, value in settings.items():
        if type(value) is not int or "vocab_size" in key or re.search("pos|len|ctx|token", key):
            continue
        if _HEAD_SIZES.fullmatch(key):
            settings[key] = min(value, max(2, value * _HEAD_SIZE // head_size // 2 * 2))
        elif value == width:
            settings[key] = architecture.heads * _HEAD_SIZE
    rope = settings.get("rope_parameters") or {}
    for key in {"short_factor", "long_factor"} & rope.keys():
        rope[key] = rope[key][: len(rope[key]) * _HEAD_SIZE // head_size]
