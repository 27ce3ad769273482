"""What config.json says the model is made of."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError, summary
from loadbay.files.formats.json_file import read_json
from loadbay.files.stamps import until_changed
from loadbay.host.private import using_private
from loadbay.host.versions import installed
from loadbay.models.llm.imports import import_transformers

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Architecture:
    config: Any
    model: Any
    """Wholly on the meta device. It is inspected, and never run."""
    tensors: Mapping[str, torch.Tensor]
    """Each parameter and persistent buffer. Tied names give the same object."""

    def number(self, *names: str) -> int:
        """The first of these that the config has, or 0. Where layers differ in it, the largest."""
        text = self.config.get_text_config()
        layers = list(text.per_layer_config) if getattr(text, "is_heterogeneous", False) else [text]
        for name in names:
            values = (getattr(layer, name, None) for layer in layers)
            if found := [value for value in values if type(value) is int and value > 0]:
                return max(found)
        return 0

    @property
    def heads(self) -> int:
        return self.number("num_attention_heads") or 1

    @property
    def kv_heads(self) -> int:
        is_multi_query = getattr(self.config, "multi_query", False)
        if is_multi_query and not getattr(self.config, "new_decoder_architecture", False):
            return 1
        return self.number("num_key_value_heads", "num_kv_heads") or self.heads

    @property
    def context(self) -> int:
        return self.number("max_position_embeddings", "max_seq_len", "seq_length")

    def own_names(self, keys: list[str]) -> dict[str, tuple[str, str | None]]:
        """Each stored key's name in the model, and the pattern by which transformers reshapes it, if any."""
        with using_private("transformers", "conversion_mapping and core_model_loading"):
            from transformers.conversion_mapping import get_model_conversion_mapping
            from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

            steps = get_model_conversion_mapping(self.model)
            renamings = [step for step in steps if isinstance(step, WeightRenaming)]
            converters = [step for step in steps if isinstance(step, WeightConverter)]
            prefix, tensors = self.model.base_model_prefix, dict(self.tensors)
            renamed = {key: rename_source_key(key, renamings, converters, prefix, tensors) for key in keys}
        # As in `from_pretrained`, a key that the model has is not renamed to one that it lacks.
        kept = [key for key, (name, _) in renamed.items() if key in tensors and name not in tensors]
        return renamed | {key: (key, None) for key in kept}


def without_numbers(name: str) -> str:
    """A tensor's name with `*` for its layer's number."""
    return re.sub(r"\.\d+(?=\.)", ".*", name)


def check_custom_code(spec: ModelSpec, folder: Path, tokenizer: Path) -> Iterator[Failure]:
    """A folder's own code is never run, so the entry must accept that transformers' runs in its place."""
    if "trust_remote_code" in spec.model_fields_set:
        return
    found: dict[str | None, str] = {}
    for path in (folder / "config.json", tokenizer / "tokenizer_config.json"):
        file = read_json(path, Kind.ARTIFACT_CORRUPT) if path.exists() else None
        if file and (code := file.data.get("auto_map")):
            named = code.get("AutoModelForCausalLM", code) if isinstance(code, dict) else code
            found[file.where("auto_map")] = f"`auto_map` names the code {named!s:.120}"
    if (folder / "custom_generate" / "generate.py").exists():
        found[spec.where("path")] = "The model generates with custom_generate/generate.py"
    for where, words in found.items():
        yield Failure(
            Kind.CONFIG_INVALID,
            f"{words}, which is never run. transformers' own code may give other text.",
            hint="To use transformers' own, set `trust_remote_code: false`. Otherwise load it in a `class`.",
            where=where,
        )


@until_changed
def read_architecture(path: Path) -> Architecture:
    """From a config.json. No code of the folder's is run."""
    file = read_json(path, Kind.ARTIFACT_CORRUPT)

    from loadbay.models.llm.empty_model import meta_model  # It imports torch.

    transformers = import_transformers()
    configs, causal = transformers.CONFIG_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING

    def refusal(kind: Kind, key: str, message: str, hint: str, cause: str | None = None) -> LoadError:
        return LoadError(Failure(kind, message, hint=hint, where=file.where(key), cause=cause))

    family = str(file.data.get("model_type"))[:80]
    if family not in configs:
        message = f"transformers {installed('transformers')} does not know the `model_type` {family}."
        hint = "Upgrade transformers. Code in a model's folder is never run: load such a model in a `class`."
        raise refusal(Kind.VERSION_MISMATCH, "model_type", message, hint)
    if configs[family] not in causal or file.data.get("is_encoder_decoder"):
        message = f"A {family} model is not a causal language model."
        raise refusal(Kind.ARTIFACT_FORMAT, "model_type", message, "Load it in a `class` of your own.")
    if file.data.get("quantization_config"):
        message = "The weights are quantised, and would be read as plain numbers."
        raise refusal(Kind.ARTIFACT_FORMAT, "quantization_config", message, "Use the unquantised model.")
    try:
        config = transformers.AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
        # config.json may name kernels on the hub. They are code, and compute what torch's own do.
        config._attn_implementation = config._experts_implementation = None
        model = meta_model(config)
    except Exception as error:  # each architecture validates in its own way
        message = f"transformers cannot build a {family} model from config.json."
        raise refusal(Kind.CONFIG_INVALID, "", message, "Restore the model's own.", summary(error)) from None
    return Architecture(config, model, model.state_dict(keep_vars=True))
