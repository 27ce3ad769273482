"""Finds a model's Hugging Face folder: in the archive, in the hub's cache, or by downloading it."""

from dataclasses import dataclass
from pathlib import Path

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError
from loadbay.files.formats.file_faults import fault
from loadbay.files.formats.identify import Format, identify
from loadbay.files.formats.json_file import JsonFile, read_json
from loadbay.files.huggingface.download import cached_folder, download_model
from loadbay.files.huggingface.hub import ADAPTER_CONFIG, hub_name, is_hub_name

BASE_MODEL = "base_model_name_or_path"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
SMALL_FILES = {
    *TOKENIZER_FILES,
    *("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "merges.txt", "chat_template.jinja"),
}


@dataclass(frozen=True)
class Folders:
    """They are the same folder, unless a PEFT adapter lies apart from its base model."""

    model: Path
    adapter: Path

    @property
    def tokenizer(self) -> Path:
        return self.adapter if any((self.adapter / name).exists() for name in TOKENIZER_FILES) else self.model


def find_folders(spec: ModelSpec, *, download: bool = False) -> Folders:
    """As `find_folder`, but `path` may also hold an adapter alone."""
    folder = spec.folder / (spec.path or "")
    if not (file := lone_adapter_config(folder)):
        found = find_folder(spec, download=download)
        return Folders(found, found)
    base, revision = file.data.get(BASE_MODEL), file.data.get("revision")
    if isinstance(base, str) and 0 < len(base) < 256 and base.isprintable():
        for place in (spec.folder, folder):
            if (place / base / "config.json").exists():
                return Folders(place / base, folder)
        name = f"{base}@{revision}" if revision else base
        if is_hub_name(spec.folder, name):
            return Folders(find_folder(spec.model_copy(update={"path": name}), download=download), folder)
    message = f"{spec.path} holds a PEFT adapter, whose base model {str(base)[:200]} cannot be found."
    hint = "Set `base_model_name_or_path` to a folder or a hub name, or copy the model beside the adapter."
    raise LoadError(Failure(Kind.ARTIFACT_MISSING, message, hint=hint, where=file.where(BASE_MODEL)))


def lone_adapter_config(folder: Path) -> JsonFile | None:
    """The config of a PEFT adapter, if the folder holds one without its base model."""
    if (folder / "config.json").exists() or not (folder / ADAPTER_CONFIG).exists():
        return None
    return read_json(folder / ADAPTER_CONFIG, Kind.ARTIFACT_CORRUPT)


def local_base_files(spec: ModelSpec) -> list[Path]:
    """For an adapter that lies apart from its base model: the base's files, unless that is on the hub."""
    if spec.file and (file := lone_adapter_config(spec.file)):
        for folder in (place / str(file.data.get(BASE_MODEL)) for place in (spec.folder, spec.file)):
            if (folder / "config.json").exists():
                return sorted(filter(Path.is_file, folder.iterdir()))
    return []


def find_folder(spec: ModelSpec, *, download: bool = False) -> Path:
    """Raises `LoadError`, which holds only a warning for a model that is yet to be downloaded."""
    if hub_name(spec):
        if download:
            download_model(spec)
        return cached_folder(spec)
    folder = spec.folder / (spec.path or "")
    if (folder / "config.json").exists():
        return folder
    hint = "Give `path` the folder that `save_pretrained` wrote, or a hub name."
    if inner := next(folder.glob("snapshots/*/config.json"), None):
        hint = f"This is a hub cache. Give `path` its snapshot, {inner.parent}."
    if gguf := next(filter(_is_gguf, [folder, *sorted(folder.glob("*.gguf"))]), None):
        message = f"{gguf.name} is a GGUF file, which only the backend llamacpp reads."
        hint = "Give `path` the file itself, and set `backend: llamacpp`."
        raise LoadError(fault(spec, Kind.ARTIFACT_FORMAT, message, hint))
    if folder.is_file():
        raise LoadError(fault(spec, Kind.ARTIFACT_FORMAT, f"{spec.path} is a file, not a folder.", hint))
    raise LoadError(fault(spec, Kind.ARTIFACT_MISSING, f"{spec.path} holds no config.json.", hint))


def _is_gguf(path: Path) -> bool:
    return path.is_file() and identify(path) is Format.GGUF
