"""Reads config.json, and chooses the class that gives its model the head that a task needs."""

from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError, diagnose, summary
from loadbay.files.formats.json_file import read_json
from loadbay.host.private import private, using_private
from loadbay.host.versions import installed
from loadbay.models.backends.settings import Settings, read_settings
from loadbay.models.llm.imports import import_transformers, importing

_OWN_TASKS = {
    # The first gives an encoder-decoder model's encoder alone.
    "text-embedding": ("AutoModelForTextEncoding", "AutoModel"),
    "text-ranking": ("AutoModelForSequenceClassification",),
}


def read_config(spec: ModelSpec, folder: Path) -> Any:
    """With `trust_remote_code`, this may run the folder's code."""
    transformers = import_transformers()
    file = read_json(folder / "config.json", Kind.ARTIFACT_CORRUPT)
    family = str(file.data.get("model_type"))[:80]
    try:
        if spec.trust_remote_code:  # Its code may never return, so it must not hold up other models.
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
        with importing:
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each architecture validates in its own way
        if spec.trust_remote_code:
            raise
        if family in transformers.CONFIG_MAPPING or isinstance(error, ImportError):
            raise LoadError(cannot_build(error)) from None
        if file.data.get("auto_map"):
            message = f"The `model_type` {family} is defined by code that comes with the model."
            hint = "If you have read that code and trust it, set `trust_remote_code: true`."
            raise LoadError(Failure(Kind.CONFIG_INVALID, message, hint=hint)) from None
        message = f"transformers {installed('transformers')} does not know the `model_type` {family}."
        where, hint = file.where("model_type"), "Upgrade transformers, or restore the model's config.json."
        raise LoadError(Failure(Kind.VERSION_MISMATCH, message, hint=hint, where=where)) from None


def settings_of(spec: ModelSpec, folder: Path, config: Any) -> Settings:
    """A family may have names of its own for these keys, which its config's attributes translate."""
    text_config = config.get_text_config()
    lengths = {key: getattr(text_config, key, None) for key in ("max_position_embeddings", "pad_token_id")}
    return read_settings(spec, folder, {**config.to_dict(), "text_config": lengths})


def cannot_build(error: Exception) -> Failure:
    if isinstance(error, ImportError):
        return replace(diagnose(error)[0], stage="check")
    message = "transformers cannot build the model from config.json."
    return Failure(Kind.CONFIG_INVALID, message, hint="Restore the model's own.", cause=summary(error))


def model_class(spec: ModelSpec, config: Any, settings: Settings) -> Any:
    """An `AutoModel` class for the folder's own code, and otherwise the class itself."""
    transformers = import_transformers()
    saved = [name for name in config.architectures or () if isinstance(name, str)]
    own_code = getattr(config, "auto_map", {}) if spec.trust_remote_code else {}
    with importing:
        is_causal = bool(settings.sentence.score_tokens)
        autos = [transformers.AutoModelForCausalLM] if is_causal else auto_classes(spec.task)
        if spec.task == "tensor":
            names = [name for name, code in own_code.items() if str(code).rpartition(".")[2] in saved]
            if found := [getattr(transformers, one) for one in names + saved if hasattr(transformers, one)]:
                return found[0]
        if auto := next((auto for auto in autos if auto.__name__ in own_code), None):
            return auto
        with using_private("transformers", "AutoModel._model_mapping"):
            for auto in autos:
                if type(config) in auto._model_mapping:
                    found = auto._model_mapping[type(config)]
                    choices = found if isinstance(found, tuple | list) else [found]
                    return next((one for one in choices if one.__name__ in saved), choices[0])
    message = f"transformers has no {config.model_type} model for the task {spec.task}."
    hint = "Remove `task`, or name one that the model was trained for."
    raise LoadError(Failure(Kind.CONFIG_INVALID, message, hint=hint, where=spec.where("task")))


def auto_classes(task: str) -> list[Any]:
    if task in _OWN_TASKS:
        return [getattr(import_transformers(), name) for name in _OWN_TASKS[task]]
    return list(_pipeline_tasks().get(task, {}).get("pt", ()))


def pipeline_class(task: str) -> Any:
    with importing:
        found = _pipeline_tasks()[task]["impl"]
        return resolve_name(found) if isinstance(found, str) else found


def _pipeline_tasks() -> Any:
    import_transformers()
    return private("transformers", "pipelines.SUPPORTED_TASKS")
