"""Rank 0's record of the finished sequences whose keys and values every rank still holds."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

ANONYMOUS = b""
"""The scope of the requests that have neither a key nor a salt."""
_MOST_KEPT = 256  # Each new request is compared with them all.


def cache_scope(headers: Mapping[str, str], salt: str) -> bytes:
    """Names the requests that may reuse each other's prompts: those with this key and this salt.

    Otherwise `cached_tokens`, or the time to the first token, would confirm a guess at another's prompt.
    """
    if not (key := headers.get("Authorization", "")) and not salt:
        return ANONYMOUS
    return hashlib.sha256(json.dumps([key, salt]).encode()).digest()


@dataclass(frozen=True)
class Kept:
    tokens: list[int]
    capacity: int
    scope: bytes


class Prefixes:
    def __init__(self) -> None:
        self.kept: dict[int, Kept] = {}
        """By the engine's key, the least recently used first."""

    def within(self, scope: bytes | None) -> dict[int, Kept]:
        return {key: one for key, one in self.kept.items() if one.scope == scope}

    def add(self, key: int, new: Kept) -> list[int]:
        """Returns the keys to free: those of sequences that another one now begins with."""
        needless = []
        for other, old in self.within(new.scope).items():
            shared = shared_length(old.tokens, new.tokens)
            if shared == len(old.tokens):
                needless.append(other)
            elif shared == len(new.tokens):
                self._use(other)
                return [key]
        self.kept[key] = new
        for other in needless:
            del self.kept[other]
        return needless

    def evict(self, room: int, source: int | None, shared: int) -> list[int]:
        """Forget the least recently used until the rest fit in `room` tokens. Returns their keys.

        A new sequence begins with `shared` tokens of `source`. If that is all of them, it replaces `source`.
        """
        evicted = []
        if source in self.kept:
            self._use(source)
            if shared == len(self.kept[source].tokens):
                evicted.append(source)
                del self.kept[source]
        excess = sum(one.capacity for one in self.kept.values()) - room
        while self.kept and (excess > 0 or len(self.kept) > _MOST_KEPT):
            key = next(iter(self.kept))
            evicted.append(key)
            excess -= self.kept.pop(key).capacity
        return evicted

    def _use(self, key: int) -> None:
        self.kept[key] = self.kept.pop(key)


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    """How many tokens both lists begin with. Halving compares slices, which is quicker than a loop."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = min((low + high + 1) // 2, 2 * low + 16)
        if one[low:middle] == other[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
