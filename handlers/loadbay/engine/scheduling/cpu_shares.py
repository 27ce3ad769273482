"""Divides the worker's CPU threads among the models that are computing."""

import math
import time
from collections.abc import Hashable

# A model that mostly waits, or that answers in no time, takes nothing from the others.
_LEAST_CPU_SECONDS, _LEAST_CPU_SHARE = 0.001, 0.25
# A client's next request is likely to follow its last answer within this time.
_GAP_SECONDS = 0.05


class CpuShares:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._is_heavy: dict[Hashable, bool] = {}
        self._computing_until: dict[Hashable, float] = {}

    def begin(self, name: Hashable, replicas: int = 1) -> int:
        """The number of threads for the next batch of this model, or of one of its replicas."""
        now = time.monotonic()
        others = 0
        for other, until in list(self._computing_until.items()):
            if until < now:
                self._computing_until.pop(other, None)
            elif other != name:
                others += 1
        if self._is_heavy.get(name, True):
            self._computing_until[name] = math.inf
        return max(1, self._threads // max(others + 1, replicas))

    def end(self, name: Hashable, cpu_seconds: float, seconds: float) -> None:
        self._is_heavy[name] = is_heavy = cpu_seconds >= max(_LEAST_CPU_SECONDS, _LEAST_CPU_SHARE * seconds)
        self._computing_until[name] = time.monotonic() + (_GAP_SECONDS if is_heavy else 0)
