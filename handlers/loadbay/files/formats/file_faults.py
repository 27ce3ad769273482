"""The faults that a model's file can have, whatever reads it."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from loadbay.failures import Failure, Kind, LoadError
from loadbay.files.formats.identify import COPY_AGAIN, FAILED_TRANSFERS, Format, identify

if TYPE_CHECKING:  # A handler's process imports this, and may have another pydantic.
    from loadbay.config import ModelSpec

_CORRUPT = {**FAILED_TRANSFERS, Format.TRUNCATED: COPY_AGAIN, Format.TRUNCATED_SAFETENSORS: COPY_AGAIN}
_PAGE_SUFFIXES = {".html", ".htm", ".xml", ".json", ".txt"}


def sound_format(spec: ModelSpec, path: Path, name: str | None) -> Format:
    """The format of the file that messages call `name`, or a `LoadError` if nothing could load it."""
    try:
        found = identify(path)
    except PermissionError as error:
        hint = "Give the server's user read access to it."
        raise LoadError(fault(spec, Kind.PERMISSION_DENIED, f"{name} may not be read.", hint)) from error
    if found is Format.ERROR_PAGE and path.suffix.lower() in _PAGE_SUFFIXES:
        return Format.OTHER
    if found in _CORRUPT:
        raise LoadError(fault(spec, Kind.ARTIFACT_CORRUPT, f"{name} is {found.value}.", _CORRUPT[found]))
    return found


def fault(spec: ModelSpec, kind: Kind, message: str, hint: str, **details: object) -> Failure:
    """A failure at the model's `path`."""
    return Failure(kind, message, hint=hint, model=spec.name, where=spec.where("path"), details=details)
