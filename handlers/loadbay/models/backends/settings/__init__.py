"""A model's own settings, read in the same way whether its weights are safetensors, ONNX or a trace.

The entry's keys come first, and then the files of the folders that it names. Nothing here imports torch,
other than `pooling` and `tokenizing`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from loadbay.config import ModelSpec
from loadbay.config.schema import IMAGE_KEYS
from loadbay.failures import Failure, Kind, LoadError
from loadbay.files.formats.json_file import read_json
from loadbay.files.formats.labels import labels_by_index
from loadbay.models.backends.settings.folders import TASKS_WITH_SETTINGS, named_folders
from loadbay.models.backends.settings.sentence import (
    WITHOUT_SETTINGS,
    SentenceSettings,
    read_sentence,
    unserved,
)

# By the names of torch's modules, which a cross-encoder saves.
_ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax", "Tanh": "tanh"}
_NO_LIMIT = 10**9  # transformers writes 1e30 for a limit that it does not know


@dataclass(frozen=True)
class Settings:
    sentence: SentenceSettings = field(default_factory=SentenceSettings)
    labels: list[str] | None = None
    activation: str | None = None
    """What turns logits into scores: softmax, sigmoid, tanh or none."""
    positions: int | None = None
    pad_id: int | None = None
    image_processor: Path | None = None
    """The folder that has one."""

    def max_length(self, spec: ModelSpec, tokenizer_limit: float | None) -> int | None:
        """The most tokens that the model reads, if anything tells."""
        if spec.max_length and self.positions and spec.max_length > self.positions:
            message = f"`max_length` is {spec.max_length}, but the model has {self.positions} positions."
            where = spec.where("max_length")
            raise LoadError(Failure(Kind.CONFIG_INVALID, message, hint="Lower it.", where=where))
        limits = (self.sentence.max_length or tokenizer_limit, self.positions)
        return spec.max_length or min((int(one) for one in limits if one and one < _NO_LIMIT), default=None)


def read_settings(
    spec: ModelSpec, own: Path | None = None, config: Mapping[str, Any] | None = None
) -> Settings:
    """`own` is the folder that the backend builds the model from, and `config` its config with defaults."""
    if spec.task not in TASKS_WITH_SETTINGS:
        return Settings()
    folders = named_folders(spec)
    if own and spec.folder_settings:
        folders = [own, *(folder for folder in folders if spec.tokenizer and folder.exists())]
    if config is None:
        config = _config_in(folders)
    nested = config.get("text_config")
    text_config = nested if nested and isinstance(nested, dict) else config
    settings = Settings(positions=_positions(text_config), pad_id=_count(text_config, "pad_token_id"))
    if spec.task == "image-classification":
        settings = replace(settings, image_processor=own or _image_processor_in(spec, folders))
    else:
        settings = replace(settings, sentence=read_sentence(spec, folders, config))
    if spec.task == "text-ranking":
        activation = spec.activation or _ranker_activation(spec, settings.sentence, config)
        return replace(settings, activation=activation)
    if spec.task == "text-embedding":
        return settings
    labels = _labels(config) if own or _is_classifier(config) else None
    activation = _classifier_activation(config, len(labels)) if labels else None
    return replace(settings, labels=labels, activation=spec.activation or activation)


def are_unnamed(labels: list[str]) -> bool:
    """Whether these are transformers' placeholders: LABEL_0, LABEL_1 and so on."""
    return all(label == f"LABEL_{index}" for index, label in enumerate(labels))


def _config_in(folders: list[Path]) -> Mapping[str, Any]:
    """The first config.json that transformers wrote."""
    for path in (folder / "config.json" for folder in folders):
        try:
            config = read_json(path, Kind.ARTIFACT_CORRUPT).data if path.exists() else {}
        except LoadError as error:
            hint = f"Copy it again. If it is not the model's, set {WITHOUT_SETTINGS}."
            raise LoadError(*(replace(failure, hint=hint) for failure in error.failures)) from None
        if config.keys() & {"model_type", "architectures", "id2label"}:
            return config
    return {}


def _count(config: Mapping[str, Any], key: str) -> int | None:
    value = config.get(key)
    return value if isinstance(value, int) and value >= 0 else None


def _positions(config: Mapping[str, Any]) -> int | None:
    positions = _count(config, "max_position_embeddings")
    if not positions and str(config.get("model_type")).startswith("gpt"):
        positions = _count(config, "n_positions")
    return usable_positions(positions)


def usable_positions(stated: int | None) -> int | None:
    """How many tokens fit a config's `max_position_embeddings`. RoBERTa and its kin count from 2."""
    positions = max(0, stated or 0)
    return (positions - 2 if positions % 64 == 2 else positions) or None


def _labels(config: Mapping[str, Any]) -> list[str]:
    if not config.get("id2label"):
        return [f"LABEL_{index}" for index in range(min(_count(config, "num_labels") or 2, 1 << 20))]
    try:
        return labels_by_index(dict(config["id2label"]).items())
    except (ValueError, TypeError) as error:
        message = f"The `id2label` of config.json cannot be read: {error}."
        hint = "Give each index from 0 one label."
        raise LoadError(Failure(Kind.ARTIFACT_CORRUPT, message, hint=hint)) from None


def _is_classifier(config: Mapping[str, Any]) -> bool:
    """The config of a model that only lends its tokenizer says nothing about classes."""
    has_head = "Classifi" in str(config.get("architectures"))
    return has_head or bool(config.get("problem_type")) or not are_unnamed(_labels(config))


def _classifier_activation(config: Mapping[str, Any], classes: int) -> str:
    """As transformers' pipelines choose it."""
    problem = config.get("problem_type")
    if problem == "regression":
        return "none"
    return "sigmoid" if problem == "multi_label_classification" or classes == 1 else "softmax"


def _ranker_activation(spec: ModelSpec, sentence: SentenceSettings, config: Mapping[str, Any]) -> str | None:
    """As CrossEncoder chooses it, from the three places in which its releases have saved it."""
    nested = config.get("sentence_transformers")
    named = (
        sentence.activation
        or (nested.get("activation_fn") if isinstance(nested, dict) else None)
        or config.get("sbert_ce_default_activation_function")
    )
    # CrossEncoder gives the logits of two classes as they are, which is not one score.
    if not named or not spec.folder_settings or (not sentence.score_tokens and len(_labels(config)) == 2):
        return None
    known = _ACTIVATIONS.get(str(named).rpartition(".")[2])
    if known and str(named).startswith("torch."):
        return known
    raise unserved(f"The scores' activation is {str(named)[:80]}", "Set `activation`.")


def _image_processor_in(spec: ModelSpec, folders: list[Path]) -> Path | None:
    folder = next((one for one in folders if any(one.glob("*processor_config.json"))), None)
    if not folder or {"mean", "std"} <= spec.model_fields_set:
        return None
    by_keys = f"give both `mean` and `std`, or set {WITHOUT_SETTINGS}."
    if key := next((key for key in IMAGE_KEYS if key in spec.model_fields_set), None):
        message = f"The entry sets `{key}`, but the model's folder has an image processor."
        hint = f"Remove `{key}`. To prepare images by the entry's keys instead, {by_keys}"
        raise LoadError(Failure(Kind.CONFIG_INVALID, message, hint=hint, where=spec.where(key)))
    if not find_spec("transformers"):
        message = "The image processor in the model's folder needs transformers, which is not installed."
        hint = f"Run `pip install 'loadbay[hf]'`. To prepare images by the entry's keys instead, {by_keys}"
        raise LoadError(Failure(Kind.DEPENDENCY_MISSING, message, hint=hint, where=spec.where("path")))
    return folder
