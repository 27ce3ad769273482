"""Reads `MAR-INF/MANIFEST.json`, which makes a folder a TorchServe archive."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from loadbay.config.limits import MOST_BYTES
from loadbay.failures import Failure, Kind, LoadError

MANIFEST = "MAR-INF/MANIFEST.json"
PYTHON_RUNTIMES = ("python", "python3")
_REPACK = "Make the archive with `loadbay pack`, or with torch-model-archiver."
_REQUIRED = {"modelName": "--model-name", "modelVersion": "--version", "handler": "--handler"}
_FILES = ("configFile", "serializedFile", "modelFile", "requirementsFile")


def read_manifest_file(folder: Path) -> dict[str, Any]:
    """Raises `LoadError`."""
    try:
        data = json.loads(small_text(folder / MANIFEST))
        if not isinstance(data, dict) or not isinstance(data.setdefault("model", {}), dict):
            raise ValueError("it has no `model` object")
    except (FileNotFoundError, NotADirectoryError):
        hint = f"{_REPACK} A .mar has MAR-INF at its top, and a .tar.gz has it inside one folder."
        failure = Failure(Kind.ARTIFACT_MISSING, f"There is no {MANIFEST}.", hint=hint, where=MANIFEST)
        raise LoadError(failure) from None
    except (OSError, ValueError, RecursionError) as error:
        kind = Kind.PERMISSION_DENIED if isinstance(error, PermissionError) else Kind.ARTIFACT_CORRUPT
        message = f"Cannot read the manifest: {getattr(error, 'strerror', None) or error}."
        where = f"{MANIFEST}:{getattr(error, 'lineno', 1)}"
        raise LoadError(Failure(kind, message, hint=_REPACK, where=where)) from None
    return data


def model_section(manifest: Mapping[str, Any]) -> dict[str, str]:
    return {
        key: str(value) for key, value in manifest["model"].items() if isinstance(value, str | int | float)
    }


def manifest_problems(folder: Path, described: Mapping[str, str]) -> Iterator[Failure]:
    """For loadbay's own archive. `described` is the manifest's model section."""
    for key, flag in _REQUIRED.items():
        if not described.get(key):
            message = f"The manifest has no `{key}`."
            yield Failure(Kind.CONFIG_INVALID, message, hint=f"Give the archiver {flag}.", where=MANIFEST)
    for key in _FILES:
        if key in described and not has_file(folder, described[key]):
            message = f"The manifest's `{key}`, {described[key]}, is not in the archive."
            yield Failure(Kind.ARTIFACT_MISSING, message, hint=_REPACK, where=MANIFEST)


def has_file(folder: Path, name: str | None) -> bool:
    if not name or name.startswith("/") or ".." in name.split("/"):
        return False
    return os.path.isfile(folder / name)  # noqa: PTH113 (pathlib raises for a name that is too long)


def small_text(path: Path) -> str:
    if path.stat().st_size > MOST_BYTES or not path.is_file():
        raise ValueError(f"it is not a file of up to {MOST_BYTES >> 20} MiB")
    return path.read_text(encoding="utf-8")
