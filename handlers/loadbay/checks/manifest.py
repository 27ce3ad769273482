"""Checks the manifest of loadbay's own archive, and finds its config."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from loadbay.config import CONFIG_NAME
from loadbay.failures import Failure, Kind, LoadError
from loadbay.files.formats.manifest import (
    MANIFEST,
    PYTHON_RUNTIMES,
    has_file,
    manifest_problems,
    model_section,
    read_manifest_file,
    small_text,
)


@dataclass(frozen=True)
class Manifest:
    failures: tuple[Failure, ...] = ()
    handler: str | None = None
    config_name: str | None = None
    """The config that the manifest names, or else one that was packed without `--config-file`."""


def read_manifest(folder: Path) -> Manifest:
    try:
        data = read_manifest_file(folder)
        model = model_section(data)
    except LoadError as error:
        return Manifest(tuple(error.failures))
    failures = list(manifest_problems(folder, model))
    if data.get("runtime", "python") not in PYTHON_RUNTIMES:
        message = "The manifest's `runtime` is not python."
        failures.append(_invalid(message, "Leave out the archiver's --runtime."))
    config_name = model.get("configFile")
    if not config_name and (config_name := config_like_file(folder)):
        message = f"{config_name} is in the archive, but is not its config, so TorchServe ignores it."
        failures.append(_invalid(message, "Pass it with --config-file, not --extra-files."))
    return Manifest(
        tuple(failures), model.get("handler"), config_name if has_file(folder, config_name) else None
    )


def config_like_file(folder: Path) -> str | None:
    """A file at the folder's top that reads like a config."""
    if has_file(folder, CONFIG_NAME):
        return CONFIG_NAME
    for path in sorted([*folder.glob("*.yaml"), *folder.glob("*.yml")]):
        with suppress(OSError, ValueError):
            if re.search(r"^\ufeff?(models|loadbay|minWorkers|batchSize):", small_text(path), re.MULTILINE):
                return path.name
    return None


def _invalid(message: str, hint: str) -> Failure:
    return Failure(Kind.CONFIG_INVALID, message, hint=hint, where=MANIFEST)
