"""Checks a Hugging Face folder from its settings and its weights' headers. None of its code is run."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from loadbay.config import ModelSpec
from loadbay.config.pipeline_tasks import PIPELINE_TASKS
from loadbay.failures import Failure, Kind, LoadError, errors
from loadbay.files.formats.json_file import JsonFile, read_json
from loadbay.files.huggingface.hub import hub_name, lacks_task
from loadbay.files.huggingface.model_folder import find_folder
from loadbay.models.backends.transformers.model_class import model_class, read_config, settings_of
from loadbay.models.backends.transformers.stored_weights import stored_tensors
from loadbay.models.backends.transformers.task_fit import check_fit

_READ_BY_TRANSFORMERS = re.compile(r"(tokenizer_|generation_|\w*processor_)?config|tokenizer|vocab")
_KERNEL_KEYS = ("attn_implementation", "experts_implementation")


def check_model(spec: ModelSpec) -> list[Failure]:
    failures: list[Failure] = []
    try:
        if lacks_task(spec) and hub_name(spec):  # Say so before its weights are downloaded.
            raise LoadError(_no_task(spec))
        _check(spec, find_folder(spec), failures)
    except LoadError as error:
        failures += error.failures
    return [replace(one, model=spec.name, where=one.where or spec.where("path")) for one in failures]


def _check(spec: ModelSpec, folder: Path, failures: list[Failure]) -> None:
    """Adds to `failures` what is wrong, and raises only when nothing more can be checked."""
    from loadbay.models.backends.transformers import processors  # It imports torch.

    file = read_json(folder / "config.json", Kind.ARTIFACT_CORRUPT)
    failures += [*_byte_order_marks(folder), *_unserved_settings(spec, file)]
    is_refused, stored = bool(errors(failures)), None
    try:
        stored = stored_tensors(spec, folder)
    except LoadError as error:
        failures += error.failures
    if is_refused:
        return
    own_code = _file_with_auto_map(spec, file)
    if spec.trust_remote_code and own_code:
        failures += [_no_task(spec)] if lacks_task(spec) else []
        return  # The load checks what only that code can tell.
    config = read_config(spec, folder)
    if lacks_task(spec):
        raise LoadError(_no_task(spec))
    if own_code and "trust_remote_code" not in spec.model_fields_set:
        message = f"{own_code.path.name} names code of the model's own, which may change its answers."
        hint = "Set `trust_remote_code` to true to run that code, or to false to use transformers' own."
        failures.append(Failure(Kind.CONFIG_INVALID, message, hint=hint, where=own_code.where("auto_map")))
    cls = model_class(spec, config, settings_of(spec, folder, config))
    if stored is not None:
        failures += check_fit(spec, cls, config, stored)
        read = processors.read_components if spec.task in PIPELINE_TASKS else processors.read_processing
        read(spec, folder)


def _no_task(spec: ModelSpec) -> Failure:
    message = f"The config.json of {spec.path} does not tell which task it is for."
    hint = "Set `task`. If transformers has no pipeline for the model, as for translation, write a `class`."
    return Failure(Kind.CONFIG_INVALID, message, hint=hint, where=spec.where())


def _byte_order_marks(folder: Path) -> Iterator[Failure]:
    for path in sorted(folder.glob("*.json")):
        if _READ_BY_TRANSFORMERS.fullmatch(path.stem) and path.is_file():
            with path.open("rb") as file:
                if json.detect_encoding(file.read(4)) in ("utf-8-sig", "utf-16", "utf-32"):
                    message = f"{path.name} starts with a byte order mark, which transformers cannot read."
                    yield Failure(Kind.ARTIFACT_CORRUPT, message, hint="Save it as UTF-8 without a BOM.")


def _file_with_auto_map(spec: ModelSpec, config: JsonFile) -> JsonFile | None:
    """The first file in which the model, its tokenizer or a processor names a class of its own."""
    paths = sorted(config.path.parent.glob("*_config.json"))
    if spec.tokenizer:
        named = spec.folder / spec.tokenizer
        paths += (named.parent if named.is_file() else named).glob("tokenizer_config.json")
    others = (read_json(path, Kind.ARTIFACT_CORRUPT) for path in paths)
    return next((file for file in (config, *others) if file.data.get("auto_map")), None)


def _unserved_settings(spec: ModelSpec, file: JsonFile) -> Iterator[Failure]:
    folder, use_class = file.path.parent, "load it in a `class` of your own"
    if file.data.get("quantization_config"):
        hint, where = f"Use the unquantised model, or {use_class}.", file.where("quantization_config")
        yield Failure(Kind.ARTIFACT_FORMAT, "The weights are quantised.", hint=hint, where=where)
    if (folder / "adapter_config.json").exists():
        hint = f"Save the result of `merge_and_unload()` in a folder of its own, or {use_class}."
        yield Failure(Kind.ARTIFACT_FORMAT, f"{spec.path} holds a PEFT adapter.", hint=hint)
    if spec.task in (file.data.get("custom_pipelines") or ()):
        message = f"The model has a pipeline of its own for {spec.task}, which loadbay does not run."
        hint, where = f"Remove `custom_pipelines`, or {use_class}.", file.where("custom_pipelines")
        yield Failure(Kind.ARTIFACT_FORMAT, message, hint=hint, where=where)
    has_language_model = spec.folder_settings and (folder / "alphabet.json").exists()
    if spec.task == "automatic-speech-recognition" and has_language_model:
        message = "The model comes with an n-gram language model, which loadbay does not decode speech with."
        hint = f"Set `folder_settings: false` to do without it, or {use_class}."
        yield Failure(Kind.ARTIFACT_FORMAT, message, hint=hint)
    for key, value in file.data.items():
        if any(name in key for name in _KERNEL_KEYS) and "/" in str(value) and not spec.trust_remote_code:
            message = f"`{key[:80]}` names a kernel on the hub, which is remote code."
            hint = "Remove it, or set `trust_remote_code: true`."
            yield Failure(Kind.CONFIG_INVALID, message, hint=hint, where=file.where(key))
