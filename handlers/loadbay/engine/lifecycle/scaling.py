"""Decides how many replicas a model with `replicas: {min, max}` should have."""

import math

from loadbay.config.schema import ReplicaRange

CALM_SECONDS = 15.0
"""For how long no request must have waited before a model shrinks."""
_MOST_CALM_SECONDS = 600.0
_HEADROOM = 1.5


class Scaling:
    """Follows one model's load, from a look at its queue several times a second."""

    def __init__(self, now: float) -> None:
        self._calm_seconds = CALM_SECONDS
        self._shrunk_at = -math.inf
        self._was_waiting = False
        self._begin_calm(now)

    def wanted(self, now: float, limits: ReplicaRange, count: int, depth: int, waiting: int) -> int:
        """`depth` is all of its requests, and `waiting` those that have waited long for a replica."""
        was_waiting, self._was_waiting = self._was_waiting, waiting > 0
        if waiting:
            self._begin_calm(now)
            if not was_waiting or count >= limits.max:  # One look may have met a pause of the whole worker.
                return count
            self._note_growth(now)
            return min(limits.max, count + waiting)
        self._looks += 1
        self._busy += min(depth, count)
        if now - self._calm_since < self._calm_seconds:
            return count
        needed = max(limits.min, math.ceil(_HEADROOM * self._busy / self._looks))
        self._begin_calm(now)
        if needed < count:
            self._shrunk_at = now
        return min(count, needed)

    def _note_growth(self, now: float) -> None:
        """A model that needs its replicas back soon keeps them for longer next time, so it does not flap."""
        if self._shrunk_at == -math.inf:
            return
        if now - self._shrunk_at < 4 * self._calm_seconds:
            self._calm_seconds = min(_MOST_CALM_SECONDS, 4 * self._calm_seconds)
        else:
            self._calm_seconds = CALM_SECONDS
        self._shrunk_at = -math.inf

    def _begin_calm(self, now: float) -> None:
        self._calm_since, self._looks, self._busy = now, 0, 0
