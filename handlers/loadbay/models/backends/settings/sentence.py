"""What a sentence-transformers folder says about embedding or scoring a text. The rest is refused."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError
from loadbay.files.formats.json_file import read_json
from loadbay.files.formats.sidecar import read_sidecar
from loadbay.files.huggingface.checkpoint import indexed_shards
from loadbay.files.huggingface.shard_headers import read_shard

WITHOUT_SETTINGS = "`folder_settings: false`"

# Each mode's name, by its flag in older folders. Their vectors are joined in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")
# By `transformer_task`: the output that is read, and its name for the next module.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}
# In a chat template's variables, these would be settings of the tokenizer.
_NOT_VARIABLES = {"padding", "truncation", "max_length", "return_tensors", "tokenize", "return_dict"}
_SENTENCE_KEYS = dict.fromkeys(["module_input_name", "module_output_name"], "sentence_embedding")


@dataclass(frozen=True)
class Dense:
    weights: Path
    activation: str
    """The name of a class in torch.nn."""


@dataclass(frozen=True)
class Chat:
    """How texts go into the tokenizer's chat template."""

    format: str = "auto"
    """`flat` if a message's content is a string, and `structured` if it is a list of parts."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    keeps_ending: bool = True


@dataclass(frozen=True)
class SentenceSettings:
    pooling: tuple[str, ...] = ("mean",)
    layers: tuple[Dense | None, ...] = ()
    """What follows the pooling. None scales the vector to length 1."""
    normalize: bool = True
    """The last layer, which the task applies, since a request may decline it."""
    width: int | None = None
    """The vector is cut to this after its last layer."""
    similarity: str = "cosine"
    max_length: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    """Texts to put before an input, by the name that a request gives."""
    default_prompt: str = ""
    chat: Chat | None = None
    activation: str | None = None
    """A cross-encoder's, as the import path of a module."""
    score_tokens: tuple[int, ...] = ()
    """For a language model that ranks: its token for no, if it has one, and then its token for yes."""


class _File(BaseModel, defer_build=True, protected_namespaces=()):
    pass


class _Module(_File):
    path: str
    type: str


class _Transformer(_File, extra="allow"):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, dict[str, Any]] = {}
    processing_kwargs: dict[str, dict[str, Any]] | None = None
    unpad_inputs: bool | None = None  # It changes only the speed.


class _ModelFile(_File):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    similarity_fn_name: Literal["cosine", "dot", "dot_product", "euclidean", "manhattan"] | None = None
    activation_fn: str | None = None


class _LogitScore(_File):
    true_token_id: NonNegativeInt
    false_token_id: NonNegativeInt | None = None


def read_sentence(spec: ModelSpec, folders: list[Path], config: Mapping[str, Any]) -> SentenceSettings:
    """From the first folder with a modules.json. The entry's `pooling` and `normalize` come first."""
    folder = next((one for one in folders if (one / "modules.json").exists()), None)
    try:
        settings = _read(spec, folder) if folder else _without_modules(spec, folders, config)
    except ValueError as error:
        problem = str(error)
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            problem = f"`{'.'.join(map(str, first['loc']))[:80]}`: {first['msg']}"
        message = f"The model's settings for sentence-transformers are not valid: {problem}."
        raise LoadError(Failure(Kind.ARTIFACT_CORRUPT, message, hint="Save the model again.")) from None
    if "pooling" in spec.model_fields_set:
        settings = replace(settings, pooling=(spec.pooling,))
    return replace(settings, normalize=spec.normalize) if "normalize" in spec.model_fields_set else settings


def unserved(what: str, fix: str = "") -> LoadError:
    message = f"{what}, which loadbay cannot run as sentence-transformers would."
    hint = f"To do without the folder's settings, as a `class` of your own may, set {WITHOUT_SETTINGS}."
    return LoadError(Failure(Kind.ARTIFACT_FORMAT, message, hint=fix or hint))


def _without_modules(spec: ModelSpec, folders: list[Path], config: Mapping[str, Any]) -> SentenceSettings:
    """What sentence-transformers makes of a folder that transformers wrote."""
    if spec.task == "text-ranking" and any(map(_has_template_for_pairs, folders)):
        return SentenceSettings(chat=Chat())
    # In a causal model, only the last token has seen the whole text.
    is_causal = "ForCausalLM" in str(config.get("architectures")) and config.get("is_causal", True)
    return SentenceSettings(("lasttoken",)) if is_causal and spec.folder_settings else SentenceSettings()


def _has_template_for_pairs(folder: Path) -> bool:
    path = folder / "chat_template.jinja"
    if path.exists():
        template = read_sidecar(path, None).decode(errors="replace")
    else:
        template = str(_json_if_there(folder / "tokenizer_config.json").get("chat_template"))
    return all(re.search(f"[\"']{role}[\"']", template) for role in ("query", "document"))


def _read(spec: ModelSpec, folder: Path) -> SentenceSettings:
    model_file = _ModelFile.model_validate(_json_if_there(folder / "config_sentence_transformers.json"))
    if spec.task != "text-embedding" and model_file.model_type != "CrossEncoder":
        return SentenceSettings()  # An embedder only lends its tokenizer to this model.
    listed = json.loads(read_sidecar(folder / "modules.json", spec.where("path")))
    modules = TypeAdapter(list[_Module]).validate_python(listed)
    kinds = [one.type.rpartition(".")[2] if one.type.startswith("sentence_") else one.type for one in modules]
    task = _transformer_task(spec, model_file, kinds)
    if not task or modules[0].path:
        raise unserved(f"For {spec.task}, modules.json lists {', '.join(kinds)[:200] or 'nothing'}")
    settings = _input_settings(folder, model_file, task)
    if task == "text-generation":
        score = _LogitScore.model_validate(_module_settings(folder, modules[1]))
        tokens = tuple(one for one in (score.false_token_id, score.true_token_id) if one is not None)
        return replace(settings, score_tokens=tokens)
    if task == "sequence-classification":
        return settings
    pooling = _module_settings(folder, modules[1])
    if not pooling.get("include_prompt", True) and any(settings.prompts.values()) and not settings.chat:
        raise unserved("The pooling leaves out a prompt's tokens")
    after = zip(kinds[2:], modules[2:], strict=True)
    layers = [
        _dense(spec, folder, one) if kind == "Dense" else _normalize(folder, one) for kind, one in after
    ]
    normalize = kinds[-1] == "Normalize"
    return replace(
        settings,
        pooling=_pooling_modes(pooling),
        layers=tuple(layers[:-1] if normalize else layers),
        normalize=normalize,
        width=model_file.truncate_dim,
        similarity=model_file.similarity_fn_name or "cosine",
    )


def _transformer_task(spec: ModelSpec, model_file: _ModelFile, kinds: list[str]) -> str | None:
    """What the first module has to do, if loadbay can run the list."""
    if spec.task == "text-embedding":
        pools = kinds[:2] == ["Transformer", "Pooling"] and set(kinds[2:]) <= {"Dense", "Normalize"}
        return "feature-extraction" if pools and model_file.model_type == "SentenceTransformer" else None
    if spec.task == "text-ranking" and kinds == ["Transformer", "LogitScore"]:
        return "text-generation"
    return "sequence-classification" if kinds == ["Transformer"] else None


def _input_settings(folder: Path, model_file: _ModelFile, task: str) -> SentenceSettings:
    """From sentence_bert_config.json. Early sentence-transformers named it after the model's family."""
    usual = folder / "sentence_bert_config.json"
    path = usual if usual.exists() else min(folder.glob("sentence_*_config.json"), default=usual)
    transformer = _Transformer.model_validate(_json_if_there(path))
    output, next_input = _OUTPUTS[task]
    others = {"transformer_task": transformer.transformer_task, **(transformer.model_extra or {})}
    _refuse_others(path.name, others, {"transformer_task": task, "module_output_name": next_input})
    for modality, call in transformer.modality_config.items():
        read = (call.get("method"), call.get("method_output_name"))
        if modality not in ("text", "message") or read != ("forward", output):
            raise unserved(f"{path.name} has its own `modality_config` for {modality[:80]}")

    arguments = dict(transformer.processing_kwargs or {})
    variables = dict(arguments.pop("chat_template", {}))
    keeps_ending = bool(variables.pop("restore_suffix", True))
    if any(arguments.values()) or variables.keys() & _NOT_VARIABLES:
        raise unserved(f"{path.name} gives the tokenizer `processing_kwargs`")
    message = transformer.modality_config.get("message")

    prompts = {name: prompt or "" for name, prompt in (model_file.prompts or {}).items()}
    if model_file.default_prompt_name and model_file.default_prompt_name not in prompts:
        raise ValueError("`default_prompt_name` names none of the `prompts`")
    return SentenceSettings(
        max_length=transformer.max_seq_length,
        lower_case=transformer.do_lower_case,
        prompts=prompts,
        default_prompt=prompts.get(model_file.default_prompt_name or "", ""),
        chat=Chat(message.get("format", "auto"), variables, keeps_ending) if message else None,
        activation=model_file.activation_fn,
    )


def _normalize(folder: Path, module: _Module) -> Dense | None:
    """Checks a Normalize module, for which early sentence-transformers saved no config."""
    settings = _json_if_there(folder / module.path / "config.json")
    _refuse_others(f"{module.path}/config.json", settings, _SENTENCE_KEYS)
    return None


def _pooling_modes(settings: dict[str, Any]) -> tuple[str, ...]:
    flags = {"pooling_mode_mean_tokens": True} | settings
    named = settings.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if flags.get(flag)]
    modes = tuple(named if isinstance(named, list) else [named])
    if not modes or not all(mode in _POOLING_FLAGS.values() for mode in modes):
        raise unserved(f"The pooling is {str(named)[:80]}")
    return modes


def _dense(spec: ModelSpec, folder: Path, module: _Module) -> Dense:
    settings = _module_settings(folder, module)
    named = str(settings.pop("activation_function", "torch.nn.Tanh"))
    activation = named.rpartition(".")[2]
    if not named.startswith("torch.nn.") or activation not in _ACTIVATIONS:
        raise unserved(f"{module.path} has the activation {named[:80]}")
    shape = (settings.pop("out_features", None), settings.pop("in_features", None))
    wanted = {"linear.weight": shape} | ({"linear.bias": shape[:1]} if settings.pop("bias", True) else {})
    _refuse_others(f"{module.path}/config.json", settings, _SENTENCE_KEYS)
    shards = indexed_shards(folder / module.path)
    if len(shards) != 1 or {one.key: one.shape for one in read_shard(spec, shards[0])} != wanted:
        message = f"{module.path} does not hold the weights that its config.json describes."
        raise LoadError(Failure(Kind.WEIGHTS_MISMATCH, message, hint="Copy the model's folder again, whole."))
    return Dense(shards[0].path, activation)


def _module_settings(folder: Path, module: _Module) -> dict[str, Any]:
    path = folder / module.path / "config.json"
    if not module.path or Path(module.path).name != module.path or module.path == "..":
        raise ValueError(f"`{module.path[:80]}` is not the name of a folder")
    if not path.exists():
        message = f"modules.json lists {module.path}, but {module.path}/config.json does not exist."
        hint = "Copy the model's folder whole. `loadbay pack` keeps the folders inside it."
        raise LoadError(Failure(Kind.ARTIFACT_MISSING, message, hint=hint))
    return _json_if_there(path)


def _json_if_there(path: Path) -> dict[str, Any]:
    return read_json(path, Kind.ARTIFACT_CORRUPT).data if path.exists() else {}


def _refuse_others(name: str, settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        if value and value != defaults.get(key):
            raise unserved(f"{name} sets `{key[:80]}`")
