"""Which models answer for a split, and how its state follows from theirs."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from loadbay.engine.lifecycle.store import Slot, State

Member = TypeVar("Member")

_BEST_FIRST: tuple[State, ...] = ("ready", "idle", "loading", "failed")
_random = random.Random()  # A model's code may seed the module's own.


def state_of(weights: Mapping[str, float], slots: Mapping[str, Slot]) -> State:
    return min((slots[name].state for name, weight in weights.items() if weight), key=_BEST_FIRST.index)


def shares_of(name: str, slots: Mapping[str, Slot]) -> dict[str, float]:
    """The models that stand for this name now. One that is failed or loading does only if none is better."""
    if not (weights := slots[name].split):
        return {name: 1}
    best = slots[name].state
    wanted = {"ready", "idle"} if best == "ready" else {best}
    members = {one: weight for one, weight in weights.items() if weight and slots[one].state in wanted}
    members = members or {one: weight for one, weight in weights.items() if weight}  # One has just changed.
    shares: dict[str, float] = {}
    for member, weight in members.items():
        for model, share in shares_of(member, slots).items():
            shares[model] = shares.get(model, 0) + share * weight / sum(members.values())
    return shares


def can_take_over(weights: Mapping[str, float], slots: Mapping[str, Slot]) -> bool:
    """Not while most of its weight is loading, since a canary that loaded first would get every request."""
    total = dict.fromkeys(_BEST_FIRST, 0.0)
    for name, weight in weights.items():
        total[slots[name].state] += weight
    return 0 < total["ready"] + total["idle"] >= total["loading"]


def leads_to(name: str, weights: Mapping[str, float], slots: Mapping[str, Slot]) -> bool:
    return any(one == name or leads_to(name, slots[one].split or {}, slots) for one in weights)


def pick(shares: Mapping[Member, float]) -> Member:
    return _random.choices(list(shares), list(shares.values()))[0]
