"""Lays loads out on one axis."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Load(NamedTuple):
    began: float
    ended: float
    model: str
    outcome: str


@dataclass(frozen=True)
class Bar:
    load: Load
    left: float
    width: float
    """`left` and `width` are in percent."""


def timeline(loads: Iterable[Load]) -> tuple[dict[str, list[Bar]], float]:
    """Each model's bars, and the axis's seconds.

    Time in which nothing loaded is left out, or one lazy load an hour later would shrink the rest to nothing.
    """
    placed: list[tuple[Load, float]] = []
    length, busy_until = 0.0, 0.0
    for load in sorted(loads):
        busy_until = max(busy_until, load.began)
        placed.append((load, length - (busy_until - load.began)))
        length += max(0, load.ended - busy_until)
        busy_until = max(busy_until, load.ended)
    scale = 100 / length if length else 0
    bars = defaultdict(list)
    for load, offset in placed:
        width = max(1.5, (load.ended - load.began) * scale)
        bars[load.model].append(Bar(load, min(offset * scale, 100 - width), width))
    return dict(bars), length
