"""TorchServe keeps only the last of a form's fields that share a name. This keeps the others too."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from loadbay.models.tasks.bodies import ROUTING_FIELDS


def numbered(names: list[str]) -> list[str]:
    """The last `data` keeps its name, and those before it become `data#1`, `data#2` and so on."""
    if len(names) < 2:
        return names
    counts, seen, distinct = Counter(names), Counter[str](), []
    for name in names:
        seen[name] += 1
        keeps_name = seen[name] == counts[name] or name in ROUTING_FIELDS
        distinct.append(name if keeps_name else f"{name}#{seen[name]}")
    return distinct


def last_of_each(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row as TorchServe alone would have read it."""
    return {name: value for name, value in row.items() if not _is_repeat(name, row)}


def _is_repeat(name: str, row: Mapping[str, Any]) -> bool:
    repeat = re.fullmatch(r"(.*)#\d+", name)
    return repeat is not None and repeat[1] in row
