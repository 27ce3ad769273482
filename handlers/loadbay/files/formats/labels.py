"""Class labels, from the files that people already have."""

import ast
import csv
import json
import re
import reprlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from loadbay.failures import Failure, Kind, LoadError
from loadbay.files.formats.json_file import unique_keys
from loadbay.files.formats.sidecar import read_sidecar

_FORMS = "Use a JSON list, an index_to_name.json, a config.json with `id2label`, or one label a line."
_BY_INDEX = ("id2label", "idx_to_class", "index_to_name")
_BY_NAME = ("label2id", "class_to_idx")
_WRAPPERS = (*_BY_INDEX, "object_type_names", *_BY_NAME, "labels", "classes", "names")
_PYTHON_LITERAL = re.compile(r"[\[(][\s\[(]*(\d+\s*,\s*)?'.*[\])]|\{\s*('|\d+\s*:).*\}", re.DOTALL)
_JSON_START = re.compile(r'[\[{][\s\[{]*("|\d+\s*[,\]]|[\]}]$)')
_INDEX_FIRST = re.compile(r"(\d+)(?:\s*[,;:|=]\s*|[.)]\s+|\s+-\s+|\s+)(\S.*)")
_INDEX_LAST = re.compile(r"(.*?[^\s,;:|=])(?:\s*[,;:|=]\s*|\s+)(\d+)")
_HEADING = re.compile(r"(?i)#?\s*(\w*(id|idx|index|label|class|name|category)\w*\W*){1,2}")

Row = Sequence[Any]


def read_labels(path: Path, where: str | None = None) -> list[str]:
    """The labels in index order. A file may number them from 0 or from 1."""
    content = read_sidecar(path, where)
    try:
        if not (labels := _parse(_decoded(content), path.suffix.lower())):
            raise ValueError("it holds none")
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, csv.Error) as error:
        message = f"{path.name} cannot be read as labels: {str(error)[:200]}."
        raise LoadError(Failure(Kind.ARTIFACT_FORMAT, message, hint=_FORMS, where=where)) from None
    return labels


def labels_by_index(pairs: Iterable[Row]) -> list[str]:
    """From pairs of an index and a label. Raises `ValueError`."""
    entries: dict[int, Any] = {}
    for index, entry in pairs:
        if not _is_index(index):
            raise ValueError(f"the key `{str(index)[:80]}` is not an index")
        if int(index) in entries:
            raise ValueError(f"index {int(index)} has two labels")
        entries[int(index)] = entry
    first = 0 if 0 in entries else 1
    indexes = range(first, first + len(entries))
    if gaps := [index for index in indexes if index not in entries]:
        raise ValueError(f"index {gaps[0]} has no label")
    return [_label(entries[index]) for index in indexes]


def _decoded(content: bytes) -> str:
    try:
        text = content.decode(json.detect_encoding(content)).strip()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8 text. Save the file as UTF-8") from None
    if not text:
        raise ValueError("it is empty")
    if "\0" in text:
        raise ValueError("it is not a text file")
    if re.search(r"^\s*(```|~~~)", text, re.MULTILINE):
        raise ValueError("it is inside a Markdown code fence. Remove the fence's lines")
    return text


def _parse(text: str, suffix: str) -> list[str]:
    if _PYTHON_LITERAL.fullmatch(text):  # as `print` writes a list or a dict
        return _from_data(_python_literal(text))
    if suffix == ".json" or _JSON_START.match(text):
        try:
            return _from_data(json.loads(text, object_pairs_hook=unique_keys))
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno} is not valid JSON ({error.msg})") from None
    lines = [line.strip(" ") for line in text.splitlines() if line.strip(" \t,;")]
    if suffix in (".yaml", ".yml") or all(line.startswith("- ") for line in lines[1:] or lines):
        raise ValueError("it is YAML. Put the list in the entry's `labels`")
    if suffix in (".csv", ".tsv") or all("\t" in line.strip() for line in lines):
        return _from_table(lines)
    return _from_lines([line.strip() for line in lines])


def _python_literal(text: str) -> Any:
    tree = ast.parse(text, mode="eval")
    for node in ast.walk(tree):
        if isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            unique_keys([(ast.literal_eval(key), ast.literal_eval(value)) for key, value in pairs if key])
    return ast.literal_eval(tree)


def _from_data(data: Any) -> list[str]:
    wrapper = None
    if isinstance(data, dict):
        wrapper = next((key for key in _WRAPPERS if isinstance(data.get(key), dict | list)), None)
        data = data[wrapper] if wrapper else data
    if isinstance(data, dict):
        if wrapper in _BY_NAME:
            return labels_by_index((index, name) for name, index in data.items())
        # JSON's keys are always strings, so only values that are numbers compete with them.
        has_numbers = all(isinstance(key, str) and isinstance(value, int) for key, value in data.items())
        if wrapper in _BY_INDEX or (all(map(_is_index, data)) and not has_numbers):
            return labels_by_index(data.items())
        return _from_pairs(list(data.items()))
    if not isinstance(data, list | tuple):
        raise ValueError("it is neither a list nor an object")
    are_pairs = all(isinstance(entry, list | tuple) and len(entry) == 2 for entry in data)
    if are_pairs and any(_is_index(one) for entry in data for one in entry):
        return _from_pairs(data)
    return [_label(entry) for entry in data]


def _from_table(lines: list[str]) -> list[str]:
    separator = max("\t;,", key=lambda one: sum(one in line for line in lines))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    table = [[cell.strip() for cell in row] for row in reader]
    rows = [row[: max(at for at, cell in enumerate(row) if cell or not at) + 1] for row in table]
    if len(rows) == 1:
        return rows[0]
    if all(len(row) == 1 for row in rows):
        return _from_lines([row[0] for row in rows])
    if odd := next((row for row in rows if len(row) != 2), None):
        raise ValueError(f"the row `{separator.join(odd)[:80]}` is not one index and one label")
    return _from_pairs(rows if any(map(_is_index, rows[0])) else rows[1:])


def _from_lines(lines: list[str]) -> list[str]:
    """Each line is a label, unless they are numbered. In `1 star` and `2 stars`, the number is no index."""
    has_heading = len(lines) > 2 and _HEADING.fullmatch(lines[0]) and not re.search(r"\d", lines[0])
    body = lines[1:] if has_heading else lines
    for pattern, name_at in ((_INDEX_FIRST, 1), (_INDEX_LAST, 0)):
        matches = [pattern.fullmatch(line) if len(line) < 1000 else None for line in body]
        rows = [match.groups() for match in matches if match]
        if len({row[name_at].removesuffix("s") for row in rows}) < 2:
            continue
        numbers = [int(row[1 - name_at]) for row in rows]
        if len(rows) == len(body) and _first_index(numbers) is not None:
            return _from_pairs([(row[1 - name_at], row[name_at].strip("\"'")) for row in rows])
        # Names such as `Boeing 737` hold numbers too, but not those from 0 or 1 to about their count.
        if 2 * len(rows) > len(body) and min(numbers) < 2 and max(numbers) < 2 * len(body):
            if None in matches:
                odd = body[matches.index(None)]
                raise ValueError(f"the line `{odd[:80]}` has no index, as the others do")
            return labels_by_index((row[1 - name_at], row[name_at]) for row in rows)
    return lines


def _from_pairs(rows: Sequence[Row]) -> list[str]:
    """Either column may hold the indexes, since a class can be called `10`."""
    readings = [[(row[0], row[1]) for row in rows], [(row[1], row[0]) for row in rows]]
    for first in (0, 1):
        found = [labels_by_index(one) for one in readings if _first_index([row[0] for row in one]) == first]
        if found and found[0] != found[-1]:
            raise ValueError("either its keys or its values could be the indexes")
        if found:
            return found[0]
    is_reversed = sum(_is_index(row[1]) for row in rows) > sum(_is_index(row[0]) for row in rows)
    return labels_by_index(readings[1] if is_reversed else readings[0])  # which says what is wrong


def _first_index(column: Sequence[Any]) -> int | None:
    """0 or 1, if the column holds each index from there once."""
    numbers = sorted(int(one) for one in column) if all(map(_is_index, column)) else None
    return next((first for first in (0, 1) if numbers == list(range(first, first + len(column)))), None)


def _is_index(value: Any) -> bool:
    return isinstance(value, str | int) and str(value).strip().isdecimal()


def _label(entry: Any) -> str:
    # ImageNet's entries are ["n01440764", "tench"], of which TorchServe shows the last.
    label = entry[-1] if isinstance(entry, list | tuple) and entry else entry
    if not isinstance(label, str | int):
        raise ValueError(f"{'null' if entry is None else reprlib.repr(entry)} is not a label")
    return str(label)
