"""Whether a model's task can call its graph."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from loadbay.failures import Failure, Kind, LoadError, listed
from loadbay.files.formats.file_faults import fault
from loadbay.files.formats.tokenizer import find_tokenizer
from loadbay.models.backends.settings import read_settings

if TYPE_CHECKING:
    from loadbay.config import ModelSpec
    from loadbay.files.formats.onnx import Graph, Value

FLOATS = {"float16", "float32", "float64"}
NUMBERS = FLOATS | {"bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}

# What a tokenizer gives, with the names that exporters use for each.
_TEXT_FIELDS = {
    "input_ids": r"(input_|token_)?(word_)?ids|tokens",
    "attention_mask": r"(attention_|attn_|input_)?mask",
    "token_type_ids": r"(token_|input_)?type_ids|segment_ids",
    "position_ids": r"position_ids",
}
# What an exporter makes up for an input that was given no name.
_UNNAMED = re.compile(r"(onnx::\w+|inputs?|args?|[xyz])?[\d._:]*")
_WRITE_A_CLASS = "Choose another `task`, or write a `class` that calls `self.module.session` itself."


def check_fit(spec: ModelSpec, graph: Graph) -> Iterator[Failure]:
    takes_strings = spec.task == "tensor"
    unusable = [
        one
        for one in graph.inputs
        if one.type not in NUMBERS and not (takes_strings and one.type == "string")
    ]
    unreadable = [one for one in graph.outputs if one.is_tensor and one.type not in {*NUMBERS, "string"}]
    if unusable or not graph.inputs:
        fed = "numbers or strings" if takes_strings else "numbers"
        yield _misfit(spec, f"feeds tensors of {fed}, but {spec.path} takes {_all(unusable)}")
    elif unreadable:
        yield _misfit(spec, f"cannot read the types of {_all(unreadable)}, which {spec.path} returns")
    elif spec.task != "tensor" and not any(one.type in FLOATS for one in graph.outputs):
        yield _misfit(spec, f"needs a tensor of floats, but {spec.path} returns {_all(graph.outputs)}")
    elif spec.task.startswith("image"):
        yield from _check_image(spec, graph.inputs)
    elif spec.task.startswith("text"):
        yield from _check_text(spec, graph.inputs)


def text_fields(inputs: Sequence[Value]) -> dict[str, Value]:
    """The input that takes each field: by its name, or else, if it has none, by its position."""
    found: dict[str, Value] = {}
    for one in inputs:
        name = re.sub(r":\d+$", "", one.name.lower())
        found |= {field: one for field, names in _TEXT_FIELDS.items() if re.fullmatch(names, name)}
    for one, field in zip(inputs, list(_TEXT_FIELDS)[:3], strict=False):
        if _UNNAMED.fullmatch(one.name):
            found.setdefault(field, one)
    return {field: found[field] for field in _TEXT_FIELDS if field in found}


def has_channels_last(image: Value) -> bool:
    """Whether the channels are the last axis, as in models from TensorFlow."""
    return image.size(3) in (1, 3) and image.size(1) not in (1, 3)


def _check_image(spec: ModelSpec, inputs: Sequence[Value]) -> Iterator[Failure]:
    image, takes = inputs[0], f"{spec.path} takes {_all(inputs)}"
    channels, *sides = map(image.size, (3, 1, 2) if has_channels_last(image) else (1, 2, 3))
    fixed = set(filter(None, sides))
    is_batch = image.shape is None or len(image.shape) == 4
    is_image = image.type in FLOATS and channels in (None, 1, 3) and len(fixed) <= 1
    if len(inputs) > 1 or not is_batch or not is_image:
        yield _misfit(spec, f"feeds one batch of square images in floats, but {takes}")
        return
    if _has_image_processor(spec):
        return  # The warm-up shows whether its images fit.
    if fixed - {spec.size}:
        yield _misfit(
            spec, f"feeds images of `size` {spec.size}, but {takes}", f"Set `size: {max(fixed)}`.", "size"
        )
    if channels not in (None, len(spec.mean)):
        hint = f"Give `mean` and `std` {'one value' if channels == 1 else 'three values'} each."
        yield _misfit(spec, f"feeds {'RGB' if channels == 1 else 'grey'} images, but {takes}", hint, "mean")


def _check_text(spec: ModelSpec, inputs: Sequence[Value]) -> Iterator[Failure]:
    fields = text_fields(inputs)
    are_rows = all(one.shape is None or len(one.shape) == 2 for one in inputs)
    if "input_ids" not in fields or len(fields) < len(inputs) or not are_rows:
        problem = f"feeds {listed(_TEXT_FIELDS)}, each [texts, tokens], but {spec.path} takes {_all(inputs)}"
        yield _misfit(spec, problem, f"Export it with those `input_names`. {_WRITE_A_CLASS}")
    elif (length := fields["input_ids"].size(1)) and length != _max_length(spec):
        problem = f"pads texts to `max_length`, but {spec.path} takes {length} tokens exactly"
        yield _misfit(spec, problem, f"Set `max_length: {length}`.", "max_length")


def _max_length(spec: ModelSpec) -> int | None:
    try:
        return spec.max_length or read_settings(spec).max_length(spec, find_tokenizer(spec).max_length)
    except LoadError:  # The tokenizer's own check reports it.
        return None


def _has_image_processor(spec: ModelSpec) -> bool:
    try:
        return read_settings(spec).image_processor is not None
    except LoadError:  # The settings' own check reports it.
        return True


def _misfit(spec: ModelSpec, problem: str, hint: str = _WRITE_A_CLASS, key: str = "task") -> Failure:
    failure = fault(spec, Kind.CONFIG_INVALID, f"The task {spec.task} {problem}.", hint)
    return replace(failure, where=spec.where(key))


def _all(values: Sequence[Value]) -> str:
    return listed(map(str, values)) or "nothing"
