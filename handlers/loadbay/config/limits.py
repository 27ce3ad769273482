"""Measures YAML from its parser's events, before any value is built from it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import yaml

# Size and depth are within those of TorchServe's own parser: 3 Mi characters and 50 levels.
MOST_BYTES = 2 << 20
MOST_LEVELS = 32
MOST_VALUES = 250_000
_FRONTEND_MOST_ALIASES = 50


class LimitError(yaml.MarkedYAMLError):
    """The YAML is valid, but over one of loadbay's limits."""


@dataclass
class _Size:
    """A value's size, with its aliases written out."""

    anchor: str | None = None
    values: int = 1
    levels: int = 0


def measure(events: Iterable[Any], text: str) -> list[tuple[int, str]]:
    """Lines that only TorchServe's parser refuses, and why. Raises `LimitError` at a limit of ours."""
    anchors: dict[str, _Size] = {}
    unclosed = [_Size()]
    refused = []
    total = aliases = 0
    for event in events:
        if isinstance(event, yaml.ScalarEvent):
            value = _Size(event.anchor)
            if reason := _unknown_to_frontend(event, text):
                refused.append((_line(event), reason))
            total += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append(_Size(event.anchor, levels=1))
            if len(unclosed) - 1 > MOST_LEVELS:
                raise _limit_error(f"it nests deeper than the limit of {MOST_LEVELS} levels", event)
            total += 1
            continue
        elif isinstance(event, yaml.CollectionEndEvent):
            value = unclosed.pop()
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise _limit_error(
                    f"the alias *{event.anchor} follows no complete value of that anchor", event
                )
            value = anchors[event.anchor]
            total += value.values
            if value.levels:
                aliases += 1
            if value.levels and aliases == _FRONTEND_MOST_ALIASES + 1:
                refused.append((_line(event), f"more than {aliases - 1} aliases of lists or mappings"))
            if len(unclosed) - 1 + value.levels > MOST_LEVELS:
                raise _limit_error(f"its aliases nest deeper than the limit of {MOST_LEVELS} levels", event)
        else:
            continue
        if total > MOST_VALUES:
            raise _limit_error(
                f"with aliases expanded, it is over the limit of {MOST_VALUES:,} values", event
            )
        if value.anchor:
            anchors[value.anchor] = value
        parent = unclosed[-1]
        parent.values += value.values
        parent.levels = max(parent.levels, value.levels + 1)
    return refused


def _unknown_to_frontend(scalar: Any, text: str) -> str | None:
    if scalar.style == '"':
        escapes = re.findall(r"\\(.)", text[scalar.start_mark.index : scalar.end_mark.index])
        return "a backslash before `/` or a tab" if {"/", "\t"}.intersection(escapes) else None
    if not scalar.style and scalar.value.endswith("_") and re.fullmatch(r"[-+]?\._+", scalar.value):
        return f"`{scalar.value}` without quotes"
    return None


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _limit_error(problem: str, event: Any) -> LimitError:
    return LimitError(problem=problem, problem_mark=event.start_mark)
