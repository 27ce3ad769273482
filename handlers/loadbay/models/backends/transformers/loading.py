"""Loads a checked folder as the module that its task calls: a model, a sentence encoder or a pipeline."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from loadbay.config import ModelSpec
from loadbay.config.pipeline_tasks import PIPELINE_TASKS
from loadbay.config.schema import TEXT_TASKS
from loadbay.failures import LoadError
from loadbay.files.huggingface.model_folder import find_folder
from loadbay.models.backends.settings import Settings
from loadbay.models.backends.transformers.building import building
from loadbay.models.backends.transformers.heads import NextToken, SentenceEncoder
from loadbay.models.backends.transformers.model_class import (
    model_class,
    pipeline_class,
    read_config,
    settings_of,
)
from loadbay.models.backends.transformers.processors import read_components
from loadbay.models.backends.transformers.stored_weights import load_dtype
from loadbay.models.backends.transformers.task_fit import is_spare_pooler, misshapen, unfilled
from loadbay.models.llm.imports import import_transformers, importing


def load(spec: ModelSpec, device: torch.device) -> Any:
    folder = find_folder(spec)
    config = read_config(spec, folder)
    settings = settings_of(spec, folder, config)
    model = _pretrained(spec, folder, config, settings).to(device)
    if spec.task in TEXT_TASKS:
        # A decoder would keep every layer's keys and values.
        model.config.get_text_config().use_cache = False
    if spec.task == "text-embedding":
        return SentenceEncoder(model, settings.sentence).to(device)
    if settings.sentence.score_tokens:
        return NextToken(model)
    if spec.task not in PIPELINE_TASKS:
        return model
    components = read_components(spec, folder)
    with building():  # A pipeline may load a second model, such as a vocoder.
        pipeline = pipeline_class(spec.task)(model=model, task=spec.task, device=device, **components)
    if spec.task == "video-classification" and pipeline.video_processor is None:
        pipeline.video_processor = partial(_first_frames, pipeline.image_processor)
    return pipeline


def _first_frames(image_processor: Any, frames: Any, num_frames: int, **_: Any) -> Any:
    """What the pipeline does without a video processor, but from decoded frames and not from a path."""
    return image_processor(list(frames[:num_frames]), return_tensors="pt")


def _pretrained(spec: ModelSpec, folder: Path, config: Any, settings: Settings) -> Any:
    with importing:
        import_transformers().utils.logging.disable_progress_bar()
    with building():
        model, found = model_class(spec, config, settings).from_pretrained(
            str(folder),
            config=config,
            dtype=getattr(torch, load_dtype(spec, folder)),
            trust_remote_code=spec.trust_remote_code,
            use_kernels=False,  # They are code from the hub.
            ignore_mismatched_sizes=True,  # They are reported below.
            output_loading_info=True,
        )
    if failures := [*unfilled(spec, model, found["missing_keys"]), *misshapen(found["mismatched_keys"])]:
        raise LoadError(*failures)
    if any(is_spare_pooler(spec, name) for name in found["missing_keys"]):
        model.pooler = None
    return model.requires_grad_(False)
