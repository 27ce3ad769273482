"""How long to keep a round before giving it back to the frontend, while requests are held.

New requests arrive only with the next round, and each round costs CPU, since the frontend sends every held
request again. So rounds are frequent only when a client is expected back, and otherwise as rare as their
measured cost asks.
"""

import time
from collections import deque

_COST_MULTIPLE = 14
_SHORTEST, _USUAL, _LONGEST = 0.0015, 0.015, 0.25
# A client that has had its answer often sends its next request within this time.
_RETURN_SECONDS = 0.03


class Pacer:
    def __init__(self) -> None:
        self._costs: deque[float] = deque([0], maxlen=8)
        self._left_at: float | None = None
        self._answered_at = 0.0
        self._expected = 0

    def begin_round(self, arrivals: int) -> None:
        if self._left_at is not None:
            self._costs.append(time.monotonic() - self._left_at)
        self._expected = max(0, self._expected - arrivals)

    def seconds_to_wait(self) -> float:
        since_answer = time.monotonic() - self._answered_at
        if self._expected and since_answer < _RETURN_SECONDS:
            return max(_SHORTEST, since_answer / 2)
        self._expected = 0
        # The least, since the others include time in which a model had the CPU.
        return min(_LONGEST, max(_USUAL, _COST_MULTIPLE * min(self._costs)))

    def end_round(self, answers: int, held: int) -> None:
        now = time.monotonic()
        self._left_at = now if held else None
        if answers:
            self._answered_at, self._expected = now, self._expected + answers
