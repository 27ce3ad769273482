"""Which models answer for a split, and how its state follows from theirs."""

from __future__ import annotations

import hashlib
import math
import random
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from loadbay.engine.lifecycle.load_checks import upstream_failure

if TYPE_CHECKING:
    from loadbay.config import ModelSpec
    from loadbay.engine.lifecycle.store import Slot, State
    from loadbay.failures import Failure

Member = TypeVar("Member")

_BEST_FIRST: tuple[State, ...] = ("ready", "idle", "loading", "failed")
_random = random.Random()  # A model's code may seed the module's own.


class Splits:
    """The store asks it, under its lock, what a change of one slot means for the splits."""

    def __init__(self, slots: Mapping[str, Slot]) -> None:
        self._slots = slots
        self._by_member: dict[str, set[str]] = defaultdict(set)

    def containing(self, member: str) -> list[str]:
        return [name for name in self._by_member.get(member, ()) if member in (self._slots[name].split or ())]

    def with_members_state(self, name: str, slot: Slot) -> Slot:
        """A split takes the best state of its members. Any other slot is given back as it is."""
        if not (slot.split and slot.spec):
            return slot
        for member in slot.split:
            self._by_member[member].add(name)
        state = state_of(slot.split, self._slots)
        failures = [one for one in slot.failures if one.severity == "warning"]
        if state == "failed":
            failures += member_failures(slot.spec)
        return replace(slot, state=state, failures=tuple(failures))


def member_failures(spec: ModelSpec) -> list[Failure]:
    members = [member for member, weight in (spec.split or {}).items() if weight]
    return [replace(upstream_failure(spec, member), model=spec.name) for member in members]


def state_of(split: Mapping[str, float], slots: Mapping[str, Slot]) -> State:
    return min((slots[name].state for name, weight in split.items() if weight), key=_BEST_FIRST.index)


def answering(
    slot: Slot, split: Mapping[str, float], slots: Mapping[str, Slot], *, waits_for_lazy: bool = False
) -> dict[str, float]:
    """The members that get requests. A failed, loading or withdrawn one gets none while another answers."""
    wanted = {"ready", "idle"} if slot.can_answer else {slot.state}
    weighted = {one: weight for one, weight in split.items() if weight}
    members = {
        one: weight
        for one, weight in weighted.items()
        if slots[one].state in wanted or (waits_for_lazy and slots[one].loads_on_demand)
    }
    trusted = {one: weight for one, weight in members.items() if one not in slot.withdrawn}
    return trusted or members or weighted  # The last, if a member has changed just now.


def shares_of(name: str, slots: Mapping[str, Slot]) -> dict[str, float]:
    """Each model's share of this name's requests."""
    split = slots[name].split
    if not split:
        return {name: 1}
    members = answering(slots[name], split, slots)
    shares: dict[str, float] = {}
    for member, weight in members.items():
        for model, share in shares_of(member, slots).items():
            shares[model] = shares.get(model, 0) + share * weight / sum(members.values())
    return shares


def can_take_over(split: Mapping[str, float], slots: Mapping[str, Slot]) -> bool:
    """An edited split waits while most of its traffic would go to models that are still loading."""
    total = dict.fromkeys(_BEST_FIRST, 0.0)
    for name, weight in split.items():
        total[slots[name].state] += weight
    can_answer = total["ready"] + total["idle"]
    return can_answer > 0 and can_answer >= total["loading"]


def leads_to(name: str, split: Mapping[str, float], slots: Mapping[str, Slot]) -> bool:
    return any(one == name or leads_to(name, slots[one].split or {}, slots) for one in split)


def pick(shares: Mapping[Member, float]) -> Member:
    return _random.choices(list(shares), list(shares.values()))[0]


def pick_by_key(weights: Mapping[str, float], key: str) -> str:
    """Weighted rendezvous hashing. A key moves only to a member that has gained on its own."""

    def score(member: str) -> float:
        digest = hashlib.sha256(f"{member}/{key}".encode(errors="backslashreplace")).digest()
        uniform = (int.from_bytes(digest[:6], "big") + 0.5) / 2**48
        return weights[member] / -math.log(uniform)

    return max(weights, key=score)
