"""A JSON file that people edit, with the line of each key."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from re import finditer
from typing import Any

from loadbay.failures import Failure, Kind, LoadError, human_bytes

MAX_BYTES = 16 << 20


@dataclass(frozen=True)
class JsonFile:
    path: Path
    text: str
    data: dict[str, Any]

    def where(self, word: str = "", repeat: int = 0) -> str:
        """`file:line` of a key or a string value, or of a later repeat of it."""
        lines = self._lines.get(word, [1])
        return f"{self.path.name}:{lines[min(repeat, len(lines) - 1)]}"

    @cached_property
    def _lines(self) -> dict[str, list[int]]:
        lines: dict[str, list[int]] = {}
        for number, line in enumerate(self.text.splitlines(), 1):
            for string in finditer(r'"((?:[^"\\]|\\.)*)"', line):
                lines.setdefault(string[1].replace("\\/", "/"), []).append(number)
        return lines


def read_json(path: Path, kind: Kind = Kind.CONFIG_INVALID) -> JsonFile:
    """Raises a `LoadError` of this kind unless the file holds one object."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is not a file of up to {human_bytes(MAX_BYTES)}")
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        data = json.loads(text, object_pairs_hook=unique_keys)
        if not isinstance(data, dict):
            raise ValueError("it should be one object, in braces")
    except (ValueError, RecursionError) as error:
        message = f"Cannot read {path.name} as JSON: {_reason(error)}."
        hint = "JSON is UTF-8 with double quotes, and has no comments or trailing commas."
        where = f"{path.name}:{getattr(error, 'lineno', 1)}"
        raise LoadError(Failure(kind, message, hint=hint, where=where)) from None
    return JsonFile(path, text, data)


def json_or_empty(path: Path, kind: type) -> Any:
    """The file's list or dict. It is empty for an absent or damaged file, which a later check reports."""
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file() and path.stat().st_size <= MAX_BYTES:
            data = json.loads(path.read_bytes())
            return data if isinstance(data, kind) else kind()
    return kind()


def _reason(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    if not error.doc.strip():
        return "it is empty"
    found = error.doc[error.pos : error.pos + 40].partition("\n")[0].strip()
    return f"{error.msg}, at `{found}`" if found else f"{error.msg}, where it ends"


def unique_keys(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"the key `{str(key)[:80]}` has two values")
        found[key] = value
    return found
