"""Identifies a model file by its content, and finds the servable ones in a folder."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from enum import Enum
from itertools import chain, count
from pathlib import Path
from typing import BinaryIO

from loadbay.files.formats.exported import FLAT_GRAPH
from loadbay.files.formats.safetensors import read_header
from loadbay.files.formats.zips import ZIP_ERRORS, OverLimit, open_zip
from loadbay.files.stamps import until_changed


class Format(Enum):
    """Each value completes the sentence "This file is ..."."""

    TORCHSCRIPT = "TorchScript"
    CHECKPOINT = "a torch.save checkpoint"
    EXPORTED = "a torch.export program"
    SAFETENSORS = "a safetensors file"
    ONNX = "an ONNX model"
    GGUF = "a GGUF model"
    ZIP = "a zip of other files"
    FOLDER = "a folder"
    OTHER = "in an unknown format"
    EMPTY = "empty"
    TRUNCATED = "a truncated or damaged zip"
    LFS_POINTER = "a Git LFS pointer"
    TRUNCATED_SAFETENSORS = "a truncated or damaged safetensors file"
    ERROR_PAGE = "a web page or a server's error message, saved in place of the model"
    OVERSIZED = "a zip with too large a directory"


SERVABLE = (Format.TORCHSCRIPT, Format.EXPORTED, Format.ONNX)
"""The formats that hold their own code, and so need no class."""

COPY_AGAIN = "Copy or export the file again, and compare its size with the original's."
# What a failed transfer leaves in place of a model or an archive, and the fix.
FAILED_TRANSFERS = {
    Format.EMPTY: COPY_AGAIN,
    Format.LFS_POINTER: "Run `git lfs pull` to fetch the file itself.",
    Format.ERROR_PAGE: "Read it for the server's reason, then download the model again with `curl -fL`.",
}

_PROLOGUE = rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?(<!--((?!-->).)*-->\s*)*"
# The first match wins: a safetensors file starts with a length, which can look like any later row.
_BY_FIRST_BYTES = (
    (Format.EMPTY, rb"\Z"),
    (Format.ZIP, rb"PK\x03\x04|PK\x05\x06|P(K\x03?)?\Z"),
    (Format.SAFETENSORS, rb".{4}\x00{4}\{"),
    (Format.CHECKPOINT, rb"\x80[\x02-\x05]"),
    (Format.LFS_POINTER, rb"version https://git-lfs"),
    (Format.GGUF, rb"GGUF"),
    (Format.ONNX, rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]"),
    (Format.ERROR_PAGE, rb"(?i)" + _PROLOGUE + rb"<(!doctype html|html|head|body|error)\b"),
    (Format.ERROR_PAGE, rb'(?i)\s*\{\s*"(errors?|message|detail|code|status(_?code)?)"\s*:[^\0]{0,1000}\Z'),
    (Format.ERROR_PAGE, rb"(?i)([45]\d\d:? [a-z ]+|(\w+ )?not found|invalid username or password)\.?\s*\Z"),
)
_BY_RECORD = (
    (Format.TORCHSCRIPT, "constants.pkl"),
    (Format.EXPORTED, "archive_format"),
    (Format.CHECKPOINT, "data.pkl"),
)

_DAMAGED = {*FAILED_TRANSFERS, Format.OVERSIZED, Format.TRUNCATED, Format.OTHER}
_TORCH_FORMATS = {Format.TORCHSCRIPT, Format.EXPORTED}
_TORCH_SUFFIXES = {".pt", ".pt2", ".torchscript"}
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_RESERVED_NAMES = {"v1"}


@until_changed
def identify(path: Path) -> Format:
    """What is at `path`, whatever its name. Raises `OSError` where it cannot be read."""
    if not path.is_file() and path.exists():
        return Format.FOLDER if path.is_dir() else Format.OTHER
    with path.open("rb") as file:
        found = by_first_bytes(file)
        if found is Format.SAFETENSORS and read_header(path) is None:
            return Format.TRUNCATED_SAFETENSORS
        if found is not Format.ZIP:
            return found
        try:
            archive = open_zip(file)
        except OverLimit:
            return Format.OVERSIZED
        except ZIP_ERRORS:
            return Format.TRUNCATED
    # A .pt2 holds its sample inputs as an inner zip. If the file is truncated, `zipfile` finds that one.
    if min((entry.header_offset for entry in archive.infolist()), default=0):
        return Format.TRUNCATED
    names = archive.namelist()
    if FLAT_GRAPH in names:
        return Format.EXPORTED
    records = {name.partition("/")[2] for name in names}
    if "data.pkl" in records and any(name.startswith("code/") for name in records):
        return Format.TORCHSCRIPT  # even if constants.pkl is missing, which its check reports
    return next((form for form, record in _BY_RECORD if record in records), Format.ZIP)


def by_first_bytes(file: BinaryIO) -> Format:
    head = file.read(2048)
    return next((form for form, start in _BY_FIRST_BYTES if re.match(start, head, re.S)), Format.OTHER)


def discover(folder: Path) -> dict[str, str]:
    """The servable files under `folder`, as relative paths by model name.

    ONNX files count only where there is no other, since one beside a torch file is often the same model.
    """
    files = list(files_under(folder))
    found = [path for path in files if _is_model(path, _TORCH_FORMATS, _TORCH_SUFFIXES)]
    found = found or [path for path in files if _is_model(path, {Format.ONNX}, {".onnx"})]
    paths = [path.relative_to(folder) for path in found]
    stems = Counter(path.stem for path in paths)
    models: dict[str, str] = {}
    # Files whose stems are unique and valid names go first, so that no generated name takes theirs.
    paths.sort(key=lambda path: (stems[path.stem] > 1 or _as_name(path.stem) != path.stem, path))
    for path in paths:
        wanted = _as_name(path.stem if stems[path.stem] == 1 else path.with_suffix("").as_posix())
        names = chain([wanted], (f"{wanted}-{number}" for number in count(2)))
        name = next(name for name in names if name not in models and name not in _RESERVED_NAMES)
        models[name] = path.as_posix()
    return dict(sorted(models.items()))


def files_under(folder: Path) -> Iterator[Path]:
    """Every file but hidden ones and those of Python environments."""
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "." and not _is_environment(Path(parent, name))]
        yield from (Path(parent, name) for name in files if name[0] != ".")


def _is_environment(folder: Path) -> bool:
    return any(os.path.lexists(folder / mark) for mark in _ENVIRONMENT_MARKS)


def _is_model(path: Path, formats: set[Format], suffixes: set[str]) -> bool:
    """A damaged file that is named like a model counts, so that it is reported instead of skipped."""
    try:
        found = identify(path)
    except OSError:
        found = Format.OTHER
    return found in formats or (found in _DAMAGED and path.suffix.lower() in suffixes)


def _as_name(text: str) -> str:
    return "-".join(re.findall(r"[A-Za-z0-9_.-]+", text)).lstrip("_.-") or "model"
