"""Lays out a handler's files as TorchServe would: one folder, with a manifest."""

import json
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from loadbay.config import ModelSpec
from loadbay.config.document import Document
from loadbay.config.parsing import read_document
from loadbay.failures import LoadError
from loadbay.files.formats.identify import files_under
from loadbay.files.formats.manifest import MANIFEST, has_file, model_section, read_manifest_file
from loadbay.files.formats.unpacker import Unpacker
from loadbay.files.stamps import until_changed

_ARCHIVE_SUFFIXES = (".mar", ".tar.gz", ".tgz")
_OPTIONS_FILE = "loadbay-options.yaml"


def is_archive(path: Path) -> bool:
    """Whether it is a packed or unpacked archive. A file counts by its name, even if damaged or missing."""
    return path.name.lower().endswith(_ARCHIVE_SUFFIXES) or os.path.lexists(top_of(path) / "MAR-INF")


def top_of(folder: Path) -> Path:
    """TorchServe looks inside a folder whose only entry is a folder."""
    with suppress(OSError):
        entries = list(islice(folder.iterdir(), 2))
        if len(entries) == 1 and entries[0].name != "MAR-INF" and (entries[0] / "MAR-INF").is_dir():
            return entries[0]
    return folder


def is_packed(spec: ModelSpec) -> bool:
    """Whether `path` is an archive file. With a `handler`, a file of another name holds the weights."""
    return bool(spec.file and spec.file.is_file() and (is_archive(spec.file) or not spec.handler))


def fill_folder(spec: ModelSpec, folder: Path, *, weights: bool = True) -> set[Path]:
    """Fill an empty folder. Without `weights`, gives the files whose content was left out."""
    hollow: set[Path] = set()
    if spec.file and is_packed(spec) and weights:
        Unpacker(spec.file, folder, is_inner=True).unpack(weights=True)
    elif spec.file and is_packed(spec):
        hollow = Unpacker(spec.file, folder, is_inner=True).unpack_small_files()
    elif spec.file and spec.file.is_dir():
        _link_all(top_of(spec.file), folder)
    if spec.handler or spec.model_file or spec.options:
        _apply_entry(spec, folder)
    return hollow


class Described(NamedTuple):
    """What an archive says of itself. The check reports one that cannot be read."""

    name: str
    version: str = "1.0"
    timeout: int = 0
    """Its own `responseTimeout`."""
    workers: int = 0
    """Its own `minWorkers`."""
    size: int = 0
    """Of its files, unpacked."""


def describe_archive(path: Path) -> Described:
    try:
        return _describe_folder(top_of(path)) if path.is_dir() else _describe_packed(path)
    except (LoadError, OSError):
        return Described(path.name.partition(".")[0])


def describe_entry(spec: ModelSpec) -> Described:
    """The entry's archive, with its `options` applied. Loose files count as an archive of version 1.0."""
    if spec.file and (is_packed(spec) or is_archive(spec.file)):
        described = describe_archive(spec.file)
    else:
        described = Described(spec.name, size=_size(spec.file) if spec.file else 0)
    workers = spec.options.get("minWorkers")
    return described._replace(workers=workers) if type(workers) is int else described


@until_changed
def _describe_packed(archive: Path) -> Described:
    with tempfile.TemporaryDirectory(prefix="loadbay-") as scratch:
        Unpacker(archive, Path(scratch), is_inner=True).unpack_small_files()
        return _describe_folder(Path(scratch), archive.name)


def _describe_folder(folder: Path, file_name: str = "") -> Described:
    described = model_section(read_manifest_file(folder))
    settings = read_settings(folder, described)
    return Described(
        described.get("modelName") or (file_name or folder.name).partition(".")[0],
        described.get("modelVersion", "1.0"),
        max(0, settings.top_level("responseTimeout", 0)),
        settings.top_level("minWorkers", 0),
        _size(folder),
    )


def _size(path: Path) -> int:
    files = files_under(path) if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files if file.exists())


def read_settings(folder: Path, described: Mapping[str, str]) -> Document:
    """The handler's own YAML file."""
    name = described.get("configFile")
    if name and has_file(folder, name):
        return read_document(folder / name)
    return Document(folder / _OPTIONS_FILE)


def _apply_entry(spec: ModelSpec, folder: Path) -> None:
    """Do with the entry's keys what torch-model-archiver does with its flags."""
    manifest: dict[str, Any] = {"runtime": "python", "model": {"modelName": spec.name, "modelVersion": "1.0"}}
    is_loose = spec.handler and not os.path.lexists(folder / MANIFEST)
    manifest = manifest if is_loose else read_manifest_file(folder)
    described, files = manifest["model"], spec.handler_files
    if is_loose and spec.file and spec.file.is_file() and not is_packed(spec):
        described["serializedFile"] = _link(spec.file, folder)
        files = {"path": spec.file, **files}
    if spec.handler:
        name, colon, function = spec.handler.partition(":")
        linked = _link(files["handler"], folder) if "handler" in files else name
        described["handler"] = linked + colon + function
    if spec.model_file:
        model_file = files.get("model_file")
        described["modelFile"] = _link(model_file, folder) if model_file else spec.model_file
    for file in files.values() if is_loose else ():  # What lies beside them stands for --extra-files.
        _link_all(file.parent, folder, skipped="MAR-INF")
    if spec.options:
        own = read_settings(folder, model_section(manifest)).data
        _write(folder / _OPTIONS_FILE, yaml.safe_dump((own if isinstance(own, dict) else {}) | spec.options))
        described["configFile"] = _OPTIONS_FILE
    if (folder / "MAR-INF").is_symlink():
        (folder / "MAR-INF").unlink()
    (folder / "MAR-INF").mkdir(exist_ok=True)
    _write(folder / MANIFEST, json.dumps(manifest))


def _link_all(source: Path, folder: Path, skipped: str = "") -> None:
    for path in source.resolve().iterdir():
        if path.name not in (skipped, "__pycache__") and not os.path.lexists(folder / path.name):
            (folder / path.name).symlink_to(path)


def _link(file: Path, folder: Path) -> str:
    (folder / file.name).unlink(missing_ok=True)
    (folder / file.name).symlink_to(file.resolve())
    return file.name


def _write(path: Path, text: str) -> None:
    """Remove any link first, so that the user's own file is not overwritten."""
    path.unlink(missing_ok=True)
    path.write_text(text, encoding="utf-8")
