"""Finds the archive that a registration names, and lays it out in a folder. All of it blocks."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loadbay.config.document import Document
from loadbay.failures import LoadError
from loadbay.files.formats.manifest import MANIFEST, model_section, read_manifest_file
from loadbay.files.formats.python_source import handler_module, read_source
from loadbay.files.formats.unpacker import Unpacker
from loadbay.frontends.server.deployment.errors import ApiError
from loadbay.frontends.server.deployment.fetching import file_name, is_url, require_allowed
from loadbay.frontends.server.deployment.properties import Settings
from loadbay.frontends.server.deployment.registration import RUNTIMES, Registration
from loadbay.models.backends.handler.checks import runs_loadbay
from loadbay.models.backends.handler.folder import read_settings


@dataclass(frozen=True)
class Archive:
    folder: Path
    name: str
    version: str
    runtime: str
    config: Document
    """Its own YAML file."""
    is_loadbay: bool

    def gpu_ids(self, gpus: int) -> list[int]:
        """Its `deviceIds`. TorchServe ignores a list that names a GPU that the host lacks."""
        listed: list[int] = self.config.top_level("deviceIds", [])
        return listed if all(isinstance(one, int) and 0 <= one < gpus for one in listed) else []


def check_url(url: str) -> None:
    if not url:
        raise ApiError(404, "ModelNotFoundException", "empty url")
    if ".." in url:
        raise ApiError(404, "ModelNotFoundException", f"Relative path is not allowed in url: {url}")


def locate(url: str, settings: Settings, *, is_trusted: bool) -> Path:
    """A file in the store, or a folder. A client may name one outside the store only by `allowed_urls`."""
    stored = settings.model_store / file_name(url)
    if os.path.isfile(stored):  # noqa: PTH113 (pathlib raises for a name that is too long)
        return stored
    is_stored = bool(file_name(url)) and os.path.isdir(stored)  # noqa: PTH112
    if not is_url(url) and os.path.isdir(url):  # noqa: PTH112
        folder = Path(url).resolve()
        if is_trusted or folder.is_relative_to(settings.model_store):
            return folder
        if not is_stored:
            require_allowed(f"file://{folder}", settings.text("allowed_urls"))
            return folder
    if is_stored:
        return stored
    raise ApiError(404, "ModelNotFoundException", f"Model not found at: {url}")


def lay_out(
    source: Path, folder: Path, asked: Registration, settings: Settings, *, weights: bool = True
) -> Archive:
    """Fills an empty folder, and never writes to `source`. Raises `ApiError`."""
    try:
        if source.is_dir():
            _link_all(source, folder)
        elif weights:
            Unpacker(source, folder, is_inner=True).unpack(weights=True)
        else:
            Unpacker(source, folder, is_inner=True).unpack_small_files()
        return _read(folder, asked, settings)
    except LoadError as error:
        failures = [failure.to_dict() for failure in error.failures]
        raise ApiError(400, "InvalidModelException", "The archive cannot be read.", failures) from None
    except OSError as error:
        message = f"Failed to save model: {asked.url} ({error.strerror})"
        raise ApiError(500, "InternalServerException", message) from None


def _link_all(source: Path, folder: Path) -> None:
    """TorchServe looks inside a folder whose only entry is a folder."""
    entries = list(source.iterdir())
    if len(entries) == 1 and entries[0].is_dir() and entries[0].name != "MAR-INF":
        entries = list(entries[0].iterdir())
    for entry in entries:
        if entry.name != "__pycache__":
            (folder / entry.name).symlink_to(entry.absolute())


def _read(folder: Path, asked: Registration, settings: Settings) -> Archive:
    has_manifest = asked.url is not None and (folder / MANIFEST).exists()
    manifest: dict[str, Any] = read_manifest_file(folder) if has_manifest else {"model": {}}
    described = model_section(manifest)
    name = asked.model_name or described.get("modelName") or asked.fallback_name
    runtime = asked.runtime or manifest.get("runtime", "python")
    if not name:
        raise ApiError(400, "InvalidModelException", "Model name is not defined.")
    if runtime not in RUNTIMES:
        raise ApiError(400, "InvalidModelException", "Runtime is not defined or invalid.")
    handler = asked.handler or described.get("handler") or settings.text("default_service_handler")
    if asked.url is None:
        handler = Path(handler).name
    if not has_manifest or handler != described.get("handler") or runtime != manifest.get("runtime", runtime):
        _write_manifest(
            folder, {**manifest, "runtime": runtime, "model": {**manifest["model"], "handler": handler}}
        )
    config = read_settings(folder, {})
    with suppress(LoadError):  # TorchServe registers it too. Its load then says what is wrong.
        config = read_settings(folder, described)
    version = described.get("modelVersion", "1.0")
    return Archive(folder, name, version, runtime, config, _is_loadbay(folder, handler))


def _write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    if (folder / "MAR-INF").is_symlink():
        (folder / "MAR-INF").unlink()
    (folder / "MAR-INF").mkdir(exist_ok=True)
    (folder / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")


def _is_loadbay(folder: Path, handler: str) -> bool:
    module = handler_module(handler)
    with suppress(LoadError, OSError):
        source = read_source(module, folder) if (folder / f"{module}.py").is_file() else None
        return bool(source and runs_loadbay(module, source, folder))
    return False
