"""Hugging Face models: their names on the hub, their place in its cache, and language models' folders."""

import re
from pathlib import Path
from typing import Any

from loadbay.config import ModelSpec
from loadbay.files.formats.json_file import json_or_empty

ADAPTER_CONFIG = "adapter_config.json"

_NAME = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(@\w[\w.-]{0,95}(/\w[\w.-]{0,95}){0,4})?")
_FILE_NAME = re.compile(
    r".*\.(pt2?|pth|torchscript|bin|ckpt|safetensors|onnx|gguf|mar|gz|zip|npy|json)", re.I
)

_own_folders: set[Path] = set()
"""The OWNER folders that this process has seen. A name does not move to the hub when its folder goes."""


def hub_name(spec: ModelSpec) -> str | None:
    return spec.path if spec.path and is_hub_name(spec.folder, spec.path) else None


def is_hub_name(folder: Path, path: str) -> bool:
    """Whether it reads `OWNER/NAME[@REVISION]`. Not if OWNER is in `folder`, or it ends as a file does."""
    if not _NAME.fullmatch(path) or _FILE_NAME.fullmatch(path):
        return False
    owner = (folder / path.partition("/")[0]).absolute()
    try:
        owner.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return owner not in _own_folders
    except OSError:  # A disk that fails does not say that the folder is absent.
        return False
    _own_folders.add(owner)
    return False


def located(name: str) -> dict[str, Any]:
    """The arguments by which the hub's client finds this model at its revision."""
    repo_id, _, revision = name.partition("@")
    return {"repo_id": repo_id, "revision": revision or None}


def lacks_task(spec: ModelSpec) -> bool:
    """Whether neither the entry nor the model's files told what to do with a request."""
    return spec.task == "tensor" and "task" not in spec.model_fields_set and not spec.class_


def partial_snapshot(name: str) -> Path | None:
    """The model's folder in the cache, if that holds at least config.json."""
    try:
        from huggingface_hub import try_to_load_from_cache
    except ImportError:
        return None
    config = try_to_load_from_cache(filename="config.json", **located(name))
    return Path(config).parent if isinstance(config, str) else None


def is_causal_lm(folder: Path) -> bool:
    """Whether this is a Hugging Face folder of a model that generates text, or of an adapter for one."""
    try:
        if not (folder / "config.json").exists():
            return bool(json_or_empty(folder / ADAPTER_CONFIG, dict).get("task_type") == "CAUSAL_LM")
        names = json_or_empty(folder / "config.json", dict).get("architectures", ())
        return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)
    except (OSError, ValueError, TypeError, AttributeError):
        return False
