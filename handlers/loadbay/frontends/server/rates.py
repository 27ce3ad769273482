"""How often a client may call."""

import math
import re
from typing import NamedTuple

_SECONDS = {
    **dict.fromkeys(["s", "sec", "second"], 1),
    **dict.fromkeys(["m", "min", "minute"], 60),
    **dict.fromkeys(["h", "hour"], 3600),
    **dict.fromkeys(["d", "day"], 86400),
}
_RATE = re.compile(r"([1-9][0-9]{0,11}) */ *([a-z]+)")


class Rate(NamedTuple):
    requests: int
    unit: str

    @classmethod
    def parse(cls, text: object) -> "Rate":
        """From text such as `100/s`. Raises `ValueError`."""
        match = _RATE.fullmatch(str(text).strip().lower())
        if not match or match[2] not in _SECONDS:
            raise ValueError("It is not a rate.")
        return cls(int(match[1]), match[2])

    def __str__(self) -> str:
        return f"{self.requests}/{self.unit}"


class TokenBucket:
    """It holds the requests of one unit of time, and fills evenly. `used` of them are gone at the start."""

    def __init__(self, rate: Rate, now: float, used: float = 0) -> None:
        self.rate, self._counted_at, self._used = rate, now, min(used, rate.requests)
        self._per_second = rate.requests / _SECONDS[rate.unit]

    def used(self, now: float) -> float:
        return max(0.0, self._used - (now - self._counted_at) * self._per_second)

    def take(self, now: float) -> int:
        """0 if a request may pass. Otherwise the seconds until one may, rounded up."""
        self._used, self._counted_at = self.used(now), now
        lacking = self._used + 1 - self.rate.requests
        if lacking > 0:
            return math.ceil(lacking / self._per_second)
        self._used += 1
        return 0
