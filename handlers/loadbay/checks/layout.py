"""Checks that the files which a config names are where an archive has them."""

import os
from collections.abc import Iterator
from pathlib import Path

from loadbay.checks.manifest import config_like_file
from loadbay.config import CONFIG_NAME, Config, ModelSpec
from loadbay.config.schema import FILE_KEYS
from loadbay.failures import Failure, Kind
from loadbay.models.backends.registry import backend_for


def named_files(spec: ModelSpec) -> Iterator[tuple[str, str]]:
    """Each key that names a file or folder of the archive, with that name."""
    if spec.document.label or spec.source is not spec:
        return  # Its files are in a repository or in the cache.
    for key in FILE_KEYS:
        is_remote = key in spec.urls or (key == "path" and backend_for(spec).is_remote(spec))
        name = getattr(spec, key)
        if isinstance(name, str) and not is_remote:
            yield key, name
    for key, file in spec.handler_files.items():
        yield key, str(file.relative_to(spec.folder) if file.is_relative_to(spec.folder) else file)


def check_config_name(folder: Path) -> Iterator[Failure]:
    """A folder has no manifest to name its config, so any other name would be silently ignored."""
    if (name := config_like_file(folder)) and name != CONFIG_NAME:
        message = f"{name} looks like the config, but in a folder only {CONFIG_NAME} is read."
        yield Failure(Kind.CONFIG_INVALID, message, hint=f"Rename it to {CONFIG_NAME}.", where=name)


def check_layout(config: Config) -> Iterator[Failure]:
    for spec in config.specs.values():
        for key, name in named_files(spec):
            if os.path.normpath(name).split("/")[0] == "..":
                message = f"{name} is outside the config's folder, so it is not in the archive."
                hint = "Move it into the folder, link to it from there, or give an absolute path."
            elif flat := _flattened(config.folder, key, name):
                message = f"{name} is not in the archive, but {flat} is."
                hint = (
                    "--extra-files drops a file's folder, and copies only a folder's contents; files of one "
                    "name overwrite each other. Pass their parent folder, or use `loadbay pack`."
                )
            else:
                continue
            yield Failure(Kind.ARTIFACT_MISSING, message, hint=hint, model=spec.name, where=spec.where(key))


def _flattened(folder: Path, key: str, name: str) -> str | None:
    if name.startswith("/") or os.path.lexists(folder / name):
        return None
    parts = Path(name).parts
    if key == "tokenizer" and not name.endswith(".json"):
        parts += ("tokenizer.json",)
    tails = ("/".join(parts[start:]) for start in range(1, len(parts)))
    return next((tail for tail in tails if os.path.lexists(folder / tail)), None)
