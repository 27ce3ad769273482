"""Unpacks the lines that a log has folded into one: a JSON record, or a traceback without its line breaks."""

import json
import re
from collections.abc import Iterator
from typing import Any

_TEXT_KEYS = {"log", "message", "msg", "event", "text", "textpayload", "error", "exception"}
_LEVEL_KEYS = ("level", "levelname", "severity", "log.level")
_TIME_KEY = re.compile(r"time|date|^ts$")
_MAX_DEPTH = 4
_ESCAPED_BREAK = re.compile(r"(?:\\+r)?\\+n")
_LOST_BREAK = re.compile(
    r' (?=File "|Traceback \(most|During handling of|The above exception|[\w.]{1,200}(?:Error|Exception): )'
)
_QUOTE = re.compile(r"^(?:> ?){1,4}|^E {3}|^`{1,3}|`{3}$")  # Markdown's, and pytest's


def unfolded(line: str, depth: int = 0) -> list[str]:
    if '{"' in line and depth < _MAX_DEPTH and (texts := _record_texts(line)):
        return [part for text in texts for part in unfolded(text, depth + 1)]
    if "Traceback (most" in line and "File " in line and "loadbay: failure " not in line:
        if "last):\\" in line:
            return _ESCAPED_BREAK.sub("\n", line).replace('\\"', '"').split("\n")
        return _LOST_BREAK.sub("\n", line).replace('\nFile "', '\n  File "').split("\n")
    return [_QUOTE.sub("", line) if line.startswith((">", "E ", "`")) or line.endswith("`") else line]


def _record_texts(line: str) -> list[str]:
    """The lines in a JSON record, each behind the line's prefix and the record's level."""
    start = line.index('{"')
    prefix = line[:start]
    if not line.endswith("}") or prefix.endswith("loadbay: failure ") or "Error" in prefix or start > 300:
        return []
    try:
        record = json.loads(line[start:])
    except (ValueError, RecursionError):
        return []
    if "errorType" in record:  # AWS Lambda
        record["errorMessage"] = f"{record.pop('errorType')}: {record.pop('errorMessage', '')}"
    level = next((str(record[key]).upper() for key in _LEVEL_KEYS if key in record), "")
    if level.startswith(("WARN", "ERR", "FATAL", "CRIT")):
        prefix += f"{level[:10]}: "
    elif record.get("error"):
        prefix += "ERROR: "
    return [prefix + part.rstrip() for text in _texts("", record, 0) for part in text.splitlines()]


def _texts(key: str, value: Any, depth: int) -> Iterator[str]:
    """The values that are prose, and not names or times."""
    if isinstance(value, str) and (key in _TEXT_KEYS or (" " in value and not _TIME_KEY.search(key))):
        yield value
    elif isinstance(value, dict) and depth < _MAX_DEPTH:
        for name, item in value.items():
            yield from _texts(name.lower(), item, depth + 1)
    elif isinstance(value, list) and depth < _MAX_DEPTH:
        for item in value:
            yield from _texts(key, item, depth + 1)
