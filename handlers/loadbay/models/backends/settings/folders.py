"""The folders that an entry names, in which its model's own settings may be."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from loadbay.config import ModelSpec
from loadbay.config.schema import TEXT_TASKS

TASKS_WITH_SETTINGS = (*TEXT_TASKS, "image-classification")
_SETTINGS_FILE = re.compile(
    r"(config|modules|config_sentence_transformers|tokenizer_config|(sentence_|\w*processor).*)\.json"
    r"|chat_template\.\w+"
)


def named_folders(spec: ModelSpec) -> list[Path]:
    """The folders of the entry's weights, its tokenizer and a config.json given as `labels`, in order."""
    if spec.task not in TASKS_WITH_SETTINGS or not spec.folder_settings:
        return []
    folders = _folders_at(spec.file) if spec.file else []
    if other_entries(spec):  # What lies beside the config may be any model's.
        folders = [folder for folder in folders if folder != spec.folder]
    if spec.tokenizer:
        folders += _folders_at(spec.folder / spec.tokenizer)
    if isinstance(spec.labels, str) and Path(spec.labels).name == "config.json":
        folders += _folders_at(spec.folder / spec.labels)
    return list(dict.fromkeys(folders))


def settings_files(spec: ModelSpec) -> Iterator[Path]:
    """The files of those folders that can change an answer. Never raises."""
    for folder in named_folders(spec):
        with suppress(OSError):
            yield from sorted(path for path in folder.iterdir() if _SETTINGS_FILE.fullmatch(path.name))
            if (folder / "modules.json").exists():
                yield from sorted(folder.glob("[0-9]*_*/*"))


def other_entries(spec: ModelSpec) -> list[Mapping[str, Any]]:
    """The config's other models that have files, as they are written."""
    data = spec.document.data
    models = data.get("models") if isinstance(data, dict) else None
    entries = models.items() if isinstance(models, dict) else ()
    return [
        entry
        for name, entry in entries
        if str(name) != spec.name and isinstance(entry, dict) and (entry.get("path") or entry.get("handler"))
    ]


def _folders_at(path: Path) -> list[Path]:
    """Exporters put a graph, and often a copy of the tokenizer, in `onnx` inside the model's folder."""
    folder = path if os.path.isdir(path) else path.parent  # noqa: PTH112 (pathlib may raise)
    return [folder, folder.parent] if folder.name.lower() == "onnx" else [folder]
