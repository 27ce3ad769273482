"""A folder's tokenizer, image processor and other processors, loaded as transformers loads them."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError, summary
from loadbay.host.private import using_private
from loadbay.models.backends.processing import Processing
from loadbay.models.backends.settings import Settings
from loadbay.models.backends.settings.folders import TASKS_WITH_SETTINGS
from loadbay.models.backends.settings.tokenizing import Tokenizer, from_transformers
from loadbay.models.backends.transformers.model_class import (
    cannot_build,
    pipeline_class,
    read_config,
    settings_of,
)
from loadbay.models.backends.transformers.stored_weights import load_dtype
from loadbay.models.llm.imports import import_transformers, importing

# By a pipeline's name for each: its loader, and the files of which it needs one.
_COMPONENTS = {
    "tokenizer": ("AutoTokenizer", ["tokenizer*", "vocab*", "*.model"]),
    "image_processor": ("AutoImageProcessor", ["*processor_config.json"]),
    "video_processor": ("AutoVideoProcessor", ["*processor_config.json"]),
    "feature_extractor": ("AutoFeatureExtractor", ["*processor_config.json"]),
    "processor": ("AutoProcessor", ["*processor_config.json"]),
}


def read_processing(spec: ModelSpec, folder: Path) -> Processing:
    """The settings, and the tokenizer or image processor, of a text or image task."""
    if spec.task not in TASKS_WITH_SETTINGS:
        return Processing()
    config = read_config(spec, folder)
    found = Processing(settings_of(spec, folder, config), is_built_from_settings=True)
    if spec.task == "image-classification":
        return replace(found, to_pixels=pixel_maker(spec, folder, load_dtype(spec, folder)))
    return replace(found, tokenizer=_tokenizer(spec, folder, config, found.settings))


def read_components(spec: ModelSpec, folder: Path) -> dict[str, Any]:
    """A pipeline's processors. Its class marks each as needed (True), optional (None) or unused (False)."""
    components = {}
    for name in _COMPONENTS:
        with using_private("transformers", f"Pipeline._load_{name}"):
            wanted = getattr(pipeline_class(spec.task), f"_load_{name}")
        if wanted is not False:
            with nullcontext() if wanted else suppress(LoadError):
                components[name] = read_component(spec, folder, name)
    return components


def read_component(spec: ModelSpec, folder: Path, name: str) -> Any:
    (loader, patterns), words = _COMPONENTS[name], name.replace("_", " ")
    key = "tokenizer" if spec.tokenizer and name == "tokenizer" else "path"
    hint = f"Write it with {loader}.from_pretrained(NAME).save_pretrained(FOLDER)."
    message = f"{getattr(spec, key)} holds no {words}."
    absent = LoadError(Failure(Kind.ARTIFACT_MISSING, message, hint=hint, where=spec.where(key)))
    transformers = import_transformers()
    try:
        with nullcontext() if spec.trust_remote_code else importing:
            found = getattr(transformers, loader).from_pretrained(
                str(folder), trust_remote_code=spec.trust_remote_code
            )
    except PermissionError:
        raise
    except ImportError as error:
        raise LoadError(cannot_build(error)) from None
    except Exception as error:  # `tokenizers` raises a bare Exception
        if not any(any(folder.glob(pattern)) for pattern in patterns):
            raise absent from None
        message = f"The {words} in {getattr(spec, key)} does not load."
        raise LoadError(
            Failure(Kind.ARTIFACT_CORRUPT, message, hint=hint, where=spec.where(key), cause=summary(error))
        ) from None
    # Without its files, transformers makes a tokenizer with an empty vocabulary.
    files = found.vocab_files_names.values() if name == "tokenizer" else ()
    if files and not any((folder / file).exists() for file in ("tokenizer.json", *files)):
        raise absent
    if name == "processor" and not isinstance(found, transformers.ProcessorMixin):
        raise absent
    return found


def _tokenizer(spec: ModelSpec, folder: Path, config: Any, settings: Settings) -> Tokenizer:
    if spec.tokenizer:
        folder = spec.folder / spec.tokenizer
        if folder.is_file() and folder.name != "tokenizer.json":
            message = "A Hugging Face model's `tokenizer` is a folder, or the tokenizer.json in one."
            raise LoadError(Failure(Kind.CONFIG_INVALID, message, where=spec.where("tokenizer")))
        folder = folder.parent if folder.is_file() else folder
    tokenizer, config = read_component(spec, folder, "tokenizer"), config.get_text_config()
    if tokenizer.vocab_size > getattr(config, "vocab_size", tokenizer.vocab_size):
        message = f"The tokenizer has {tokenizer.vocab_size} tokens, and the model {config.vocab_size}."
        hint = "Use the tokenizer that the model was trained with."
        raise LoadError(Failure(Kind.WEIGHTS_MISMATCH, message, hint=hint))
    return from_transformers(spec, settings, tokenizer)


def pixel_maker(spec: ModelSpec, folder: Path, dtype: str) -> Callable[[Image], torch.Tensor]:
    processor = read_component(spec, folder, "image_processor")
    torch_dtype = getattr(torch, dtype)
    return lambda image: processor(images=image, return_tensors="pt")["pixel_values"][0].to(torch_dtype)
