"""What prepares a model's inputs and reads its outputs, as its own settings say."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

from loadbay.config.schema import TEXT_TASKS
from loadbay.files.formats.tokenizer import find_tokenizer
from loadbay.models.backends.settings import Settings, read_settings
from loadbay.models.backends.settings.sentence import unserved

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image

    from loadbay.config import ModelSpec
    from loadbay.models.backends.settings.tokenizing import Tokenizer


@dataclass(frozen=True)
class Processing:
    """A task uses what is here. For the rest it follows the entry's keys."""

    settings: Settings = field(default_factory=Settings)
    tokenizer: Tokenizer | None = None
    to_pixels: Callable[[Image], torch.Tensor] | None = None
    """An RGB image as the module's input, without the batch dimension."""
    is_built_from_settings: bool = False
    """The module is the one that the settings describe, so a classifier is known to give logits."""


def read_processing(spec: ModelSpec) -> Processing:
    """Read the settings beside a model file. Image processors and chat templates need transformers."""
    from loadbay.models.backends.settings import tokenizing

    found = Processing(read_settings(spec))
    settings = found.settings
    if settings.image_processor:
        from loadbay.models.backends.transformers.processors import pixel_maker

        return replace(found, to_pixels=pixel_maker(spec, settings.image_processor, "float32"))
    if spec.task not in TEXT_TASKS:
        return found
    if not settings.sentence.chat:
        return replace(found, tokenizer=tokenizing.from_file(spec, settings))
    if not find_spec("transformers"):
        raise unserved("The model has a chat template", "Run `pip install 'loadbay[hf]'`.")
    from loadbay.models.backends.transformers.processors import read_component

    tokenizer = read_component(spec, find_tokenizer(spec).path.parent, "tokenizer")
    return replace(found, tokenizer=tokenizing.from_transformers(spec, settings, tokenizer))
