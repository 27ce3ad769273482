"""The server's config.properties, as TorchServe's frontend reads it."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

_PROPERTY = re.compile(r"((?:\\.|[^\\=: \t\f])*)[ \t\f]*[=:]?(.*)")
_ESCAPE = re.compile(r"\\(u[0-9A-Fa-f]{4}|.)")
_CONTROL_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f"}
_VARIABLE = re.compile(r"\$\$([^$]{2,})\$\$")


def default_properties() -> dict[str, str]:
    """The properties in the file that `torchserve` reads when it is given none."""
    return read_properties(Path(os.environ.get("TS_CONFIG_FILE", "config.properties")))


def read_properties(file: Path) -> dict[str, str]:
    try:
        return parse_properties(file.read_text("latin-1"))
    except OSError:
        return {}


def parse_properties(text: str) -> dict[str, str]:
    """Java's format, with `$$NAME$$` for a variable. TorchServe's Python reader knows no continued lines."""
    pairs = (found.groups() for found in map(_PROPERTY.match, _logical_lines(text)) if found)
    return {_unescaped(key): _with_variables(_unescaped(value)).strip() for key, value in pairs}


def server_text(properties: Mapping[str, str], key: str) -> str:
    """A value from config.properties, or from its `TS_*` variable if `enable_envvars_config` is on."""
    value = properties.get(key, "")
    if properties.get("enable_envvars_config", "").lower() == "true":
        return os.environ.get(f"TS_{key.upper()}", value)
    return value


def server_number(properties: Mapping[str, str], key: str, default: int) -> int:
    value = server_text(properties, key)
    return int(value) if value.isdecimal() else default


def server_flag(properties: Mapping[str, str], key: str, default: bool) -> bool:
    """As in Java, any word but `true` is false."""
    value = server_text(properties, key)
    return value.lower() == "true" if value else default


def json_section(text: str | None, *keys: str) -> dict[str, Any] | None:
    """The object under these keys in a JSON value, such as `models` or `model_snapshot`."""
    with suppress(ValueError, LookupError, TypeError):
        found = json.loads(text or "")
        for key in keys:
            found = found[key]
        return dict(found)
    return None


def _logical_lines(text: str) -> Iterator[str]:
    """An odd number of backslashes at a line's end joins it to the next, unless it is a comment."""
    joined = ""
    for indented in [*re.split(r"\r\n?|\n", text), ""]:
        line = indented.lstrip(" \t\f")
        if not joined and line[:1] in ("", "#", "!"):
            continue
        if (len(line) - len(line.rstrip("\\"))) % 2:
            joined += line[:-1]
        else:
            yield joined + line
            joined = ""


def _unescaped(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else _CONTROL_CHARACTERS.get(code, code)

    return _ESCAPE.sub(character, text)


def _with_variables(value: str) -> str:
    return _VARIABLE.sub(lambda named: os.environ.get(named[1], named[0]), value)
