"""Reads the requests that `compare` replays: JSON lines, or a folder whose files are bodies."""

import json
import mimetypes
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from loadbay.cli.programs import ToolError
from loadbay.failures.wording import did_you_mean

_TARGETS, _BODIES = ("model", "path", "url"), ("json", "body", "file")
_KEYS = (*_TARGETS, *_BODIES, "method", "headers")
_ROUTES = {"predictions", "explanations", "invocations", "wfpredict", "v1", "v2"}
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}
# These describe the recorded connection, or hold the key of another server.
_DROPPED_HEADERS = {"host", "content-length", "transfer-encoding", "accept-encoding", "authorization"}
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~\xa0-\xff]*")
_EXAMPLE = '{"model": "fraud", "json": [1, 2]}'


@dataclass(frozen=True)
class Recorded:
    where: str
    method: str
    target: str
    """The path and query."""
    headers: Mapping[str, str] = field(repr=False)
    body: bytes | Path = field(repr=False)

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    def content(self) -> bytes:
        return self.body.read_bytes() if isinstance(self.body, Path) else self.body


def read_requests(source: Path) -> list[Recorded]:
    """All of them, so that a mistake in the last is found before the first is sent."""
    found = list(_in_folder(source) if source.is_dir() else _in_lines(source))
    if not found:
        raise ToolError(f"{source} holds no requests.")
    return found


def _in_folder(folder: Path) -> Iterator[Recorded]:
    for file in sorted(folder.rglob("*")):
        *route, name = parts = file.relative_to(folder).parts
        if not file.is_file() or any(part.startswith(".") or part.lower() in _CLUTTER for part in parts):
            continue
        if not route:
            raise ToolError(f"{file} names no model. Move it to {folder / 'MODEL' / name}.")
        if route[0] not in _ROUTES:
            route.insert(0, "predictions")
        target = quote("/" + "/".join(route), safe="/:", errors="surrogateescape")
        yield Recorded("/".join(parts), "POST", target, {"Content-Type": _type_of(file)}, file)


def _in_lines(file: Path) -> Iterator[Recorded]:
    content = file.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise ToolError(f"{file}:{line_number} is not UTF-8. Save the file as UTF-8.") from None
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if not line.strip():
            continue
        where = f"{file.name}:{number}"
        try:
            yield _recorded(json.loads(line), where, file.parent)
        except json.JSONDecodeError as error:
            problem = f"{error.msg} at column {error.colno}. Write one request on each line: {_EXAMPLE}"
            raise ToolError(f"{where}: {problem}") from None
        except (ValueError, RecursionError) as error:
            raise ToolError(f"{where}: {error}") from None


def _recorded(entry: Any, where: str, folder: Path) -> Recorded:
    if not isinstance(entry, dict):
        raise ValueError(f"A request is an object on a line of its own: {_EXAMPLE}")
    for key, value in entry.items():
        if key not in _KEYS:
            raise ValueError(f"Unknown key `{key[:80]}`.{did_you_mean(key, _KEYS)}")
        if key not in ("json", "headers") and not isinstance(value, str):
            raise ValueError(f"`{key}` must be a string." + (" Use `json`." if key == "body" else ""))
    if len(entry.keys() & _TARGETS) != 1:
        raise ValueError("Give one of `model`, `path` and `url`.")
    if len(entry.keys() & _BODIES) > 1:
        raise ValueError("Give only one of `json`, `body` and `file`.")
    body, content_type = _body(entry, folder)
    method = entry.get("method", "POST" if content_type else "GET").upper()
    if not re.fullmatch("[A-Z]+", method):
        raise ValueError("`method` must be a word such as GET or POST.")
    headers = _headers(entry.get("headers", {}))
    if content_type and "content-type" not in map(str.lower, headers):
        headers["Content-Type"] = content_type
    return Recorded(where, method, _target(entry), headers, body)


def _target(entry: dict[str, Any]) -> str:
    """A recorded URL's host is dropped: requests go only to the two servers."""
    if "model" in entry:
        return quote(f"/predictions/{entry['model']}")
    parts = urlsplit(entry.get("path", entry.get("url", "")))
    if not parts.path.startswith("/"):
        raise ValueError("A `path` begins with /, and a `url` with http:// or https://.")
    if parts.path.strip("/") == "token":
        raise ValueError("/token is not replayed, since it would replace the servers' keys.")
    return quote(parts.path + (f"?{parts.query}" if parts.query else ""), safe="%/:?=&+,;@!$'()*[]")


def _body(entry: dict[str, Any], folder: Path) -> tuple[bytes | Path, str]:
    if "json" in entry:
        return json.dumps(entry["json"]).encode(), "application/json"
    if "body" in entry:
        return entry["body"].encode(), "text/plain"
    if "file" not in entry:
        return b"", ""
    file = folder / entry["file"]
    if not file.is_file():
        raise ValueError(f"There is no file {file}.")
    return file, _type_of(file)


def _headers(given: Any) -> dict[str, str]:
    if not isinstance(given, dict):
        raise ValueError("`headers` must be an object of names and values.")
    kept = {name: value for name, value in given.items() if name.lower() not in _DROPPED_HEADERS}
    for name, value in kept.items():
        if not (_HEADER_NAME.fullmatch(name) and isinstance(value, str) and _HEADER_VALUE.fullmatch(value)):
            raise ValueError(f"The header `{name[:80]}` needs a plain name, and a string on one line.")
    return kept


def _type_of(file: Path) -> str:
    content_type, compression = mimetypes.guess_type(file)
    return content_type if content_type and not compression else "application/octet-stream"
