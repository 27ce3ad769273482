"""Where two servers' bodies differ. JSON is compared by value, and anything else byte for byte."""

import json
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

ABSENT = object()


class Difference(NamedTuple):
    where: str
    old: Any
    new: Any


@dataclass(frozen=True)
class Tolerance:
    relative: float
    absolute: float
    ignored_keys: Collection[str] = ()


def differences(old: bytes, new: bytes, tolerance: Tolerance) -> list[Difference]:
    if old == new:
        return []
    try:
        return list(_in_values(json.loads(old), json.loads(new), "body", tolerance))
    except (ValueError, RecursionError, OverflowError):
        return [Difference("body", old, new)]


def _in_values(old: Any, new: Any, where: str, tolerance: Tolerance) -> Iterator[Difference]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            if key not in tolerance.ignored_keys:
                yield from _in_values(old.get(key, ABSENT), new.get(key, ABSENT), f"{where}.{key}", tolerance)
    elif isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new):
            yield Difference(f"length of {where}", len(old), len(new))
        for index, (one, other) in enumerate(zip(old, new, strict=False)):
            yield from _in_values(one, other, f"{where}[{index}]", tolerance)
    elif not _are_equal(old, new, tolerance):
        yield Difference(where, old, new)


def _are_equal(old: Any, new: Any, tolerance: Tolerance) -> bool:
    """Two integers get no tolerance, since they are ids and counts."""
    if {type(old), type(new)} not in ({float}, {float, int}):
        return type(old) is type(new) and old == new
    if math.isnan(old) and math.isnan(new):
        return True
    return math.isclose(old, new, rel_tol=tolerance.relative, abs_tol=tolerance.absolute)
