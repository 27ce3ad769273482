"""The task that a folder's config.json and modules.json tell."""

import os
from pathlib import Path
from typing import Any

from loadbay.config.pipeline_tasks import PIPELINE_TASKS
from loadbay.files.formats.json_file import read_json
from loadbay.files.huggingface.hub import is_causal_lm
from loadbay.models.backends.transformers.model_class import auto_classes
from loadbay.models.llm.imports import import_transformers, importing

_WITHOUT_A_HEAD = ("feature-extraction", "image-feature-extraction", "zero-shot-audio-classification")
# Where tasks share a class, the first has it.
_WITH_A_HEAD = [
    "text-classification",
    "image-classification",
    *(task for task in PIPELINE_TASKS if task not in (*_WITHOUT_A_HEAD, "decision")),
    "decision",
]
_BY_MAIN_INPUT = {"input_ids": "text-embedding", "pixel_values": "image-feature-extraction"}
_CROSS_ENCODER_KEYS = {"sbert_ce_default_activation_function", "sentence_transformers"}


def infer_task(folder: Path) -> str | None:
    has_modules = os.path.isfile(folder / "modules.json")  # noqa: PTH113 (pathlib may raise)
    if is_causal_lm(folder) and not has_modules:
        return None
    try:
        config = read_json(folder / "config.json").data
        modules = (folder / "modules.json").read_bytes() if has_modules else b""
        if b"LogitScore" in modules:
            return "text-ranking"
        if b"Pooling" in modules:
            return "text-embedding"
        with importing:
            task = _task_of_head(config)
            if task == "text-classification":
                is_cross_encoder = has_modules or _CROSS_ENCODER_KEYS & config.keys()
                return "text-ranking" if is_cross_encoder and len(config.get("id2label", ())) == 1 else task
            return "text-embedding" if has_modules else task or _task_of_bare_model(config)
    except Exception:  # The model's check says what is wrong with the file, or with transformers.
        return None


def _task_of_head(config: dict[str, Any]) -> str | None:
    if "pretrained_cfg" in config:  # as timm saves its classifiers
        return "image-classification"
    saved = (config.get("architectures") or [""])[0]
    own_code = {auto for auto, code in config.get("auto_map", {}).items() if str(code).endswith(f".{saved}")}
    for task in _WITH_A_HEAD:
        # BART's summarisers are listed as masked language models too.
        if task != "fill-mask" or not saved.endswith("ForConditionalGeneration"):
            for auto in auto_classes(task):
                if auto.__name__ in own_code or saved in _class_names(auto, config.get("model_type")):
                    return task
    return None


def _task_of_bare_model(config: dict[str, Any]) -> str | None:
    saved = config["architectures"][0]
    if config.get("model_type") == "clap":
        return "zero-shot-audio-classification"
    if not any(saved in _class_names(auto, config["model_type"]) for auto in auto_classes("text-embedding")):
        return None
    return _BY_MAIN_INPUT.get(getattr(import_transformers(), saved).main_input_name)


def _class_names(auto: Any, family: str | None) -> tuple[str, ...]:
    """From transformers' table of names, which imports no model."""
    names = auto._model_mapping._model_mapping.get(family, ())
    return (names,) if isinstance(names, str) else tuple(names)
