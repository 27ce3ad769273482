"""Counts a worker's requests, cheaply enough for every one of them."""

import math
import threading
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from operator import sub
from typing import NamedTuple, TypedDict, cast

NO_MODEL = "_none"
"""Stands for every name that is not in the config, so that a client cannot add to what is kept."""

_STEPS = (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.3, 8)
_EDGES = [float(f"{step}e{power}") for power in range(-5, 4) for step in _STEPS]
_LAST_BUCKET = len(_EDGES) - 1

Row = tuple[str, int, int, int, float]
"""Model, status, index of the latency's bucket, requests, and their seconds in all."""

TokenRow = tuple[str, int, int, float, int, int]
"""Model, the bucket of the time to the first token, requests, that time in all, prompt and new tokens."""

INTERVAL_SECONDS = 15
INTERVALS = 20
"""How many of them the history has."""

Point = tuple[int, int, int, int, float]
"""The interval's number, its requests, server errors and successes, and the successes' seconds."""


class Batches(NamedTuple):
    """The totals of one model's batches."""

    batches: int = 0
    requests: int = 0
    queue_seconds: float = 0.0
    """Summed over the requests."""
    compute_seconds: float = 0.0
    """Summed over the batches."""


_NO_BATCHES = Batches()
_NO_TOKENS = (0, 0.0, 0, 0)


class Activity(TypedDict):
    """What each worker shares beyond its models' states."""

    archive: str
    requests: list[Row]
    history: dict[str, list[Point]]
    tokens: list[TokenRow]
    batches: dict[str, Sequence[float]]
    """The fields of each model's `Batches`."""
    depths: dict[str, int]
    loads: dict[str, tuple[tuple[float, float | None], str]]
    """When each model's last load began and ended, and its state."""
    load_failures: list[tuple[str, str, int]]
    """Counts by model and kind."""
    evictions: dict[str, int]
    weights: dict[str, int]
    """What each loaded model takes of `memory_budget`."""
    budget: int | None
    capacity: int
    """The bytes that the host has for models."""
    isolated_by_config: list[str]


def activity_within(activity: Activity, models: Collection[str]) -> Activity:
    """Without what it says of any other model. Each list's items are, or start with, a model's name."""
    kept: dict[str, object] = dict(activity)
    for key, value in kept.items():
        if isinstance(value, dict):
            kept[key] = {name: one for name, one in value.items() if name in models}
        elif isinstance(value, list):
            kept[key] = [one for one in value if (one if isinstance(one, str) else one[0]) in models]
    return cast("Activity", kept)


def interval_at(now: float) -> int:
    return int(now // INTERVAL_SECONDS)


_Totals = dict[tuple[str, int, int], tuple[int, float]]


def _rows_between(earlier: _Totals, later: _Totals) -> Iterator[Row]:
    for key, (requests, spent) in later.items() - earlier.items():
        requests_then, spent_then = earlier.get(key, (0, 0.0))
        yield (*key, requests - requests_then, spent - spent_then)


class _History(NamedTuple):
    """It is replaced whole, so that a reader needs no lock."""

    interval: int
    """The one that is running."""
    totals: _Totals
    """As they were when it began."""
    past: tuple[dict[str, Point], ...]

    def points_until(self, totals: _Totals) -> dict[str, Point]:
        return {
            model: (
                self.interval,
                one.requests,
                one.server_errors,
                one.buckets.total(),
                round(one.seconds, 6),
            )
            for model, one in tallies(_rows_between(self.totals, totals)).items()
        }


class Traffic:
    """A worker's counts of requests and batches. Any thread may write or read them."""

    def __init__(self) -> None:
        self.depths: Callable[[], Mapping[str, int]] = dict
        """Gives the number of requests that wait or run, for each model that has any."""
        self._totals: _Totals = {}
        self._batches: dict[str, Batches] = {}
        self._tokens: dict[tuple[str, int], tuple[int, float, int, int]] = {}
        self._writing = threading.Lock()
        self._history = _History(interval_at(time.time()), {}, ())

    def count(self, model: str, status: int, seconds: float) -> None:
        key = (model, status, bisect_left(_EDGES, seconds, hi=_LAST_BUCKET))
        with self._writing:
            requests, spent = self._totals.get(key, (0, 0.0))
            self._totals[key] = (requests + 1, spent + seconds)

    def count_batch(self, model: str, waits: Sequence[float], seconds: float) -> None:
        """`waits` has each request's time in the queue, and `seconds` is the batch's compute time."""
        with self._writing:
            batches, requests, queued, computed = self._batches.get(model, _NO_BATCHES)
            self._batches[model] = Batches(
                batches + 1, requests + len(waits), queued + sum(waits), computed + seconds
            )

    def count_tokens(self, model: str, first_token_seconds: float, prompt: int, generated: int) -> None:
        key = (model, bisect_left(_EDGES, first_token_seconds, hi=_LAST_BUCKET))
        with self._writing:
            requests, waited, read, written = self._tokens.get(key, _NO_TOKENS)
            self._tokens[key] = (
                requests + 1,
                waited + first_token_seconds,
                read + prompt,
                written + generated,
            )

    def keep_history(self, now: float) -> None:
        """One thread calls this every second or so, which spares each request the work."""
        interval, last = interval_at(now), self._history
        if interval != last.interval:
            totals = self._totals.copy()
            past = (*last.past, last.points_until(totals))
            self._history = _History(interval, totals, past[-INTERVALS:])

    def history(self) -> dict[str, list[Point]]:
        """Each model's intervals that had requests. The last is still running."""
        history, by_model = self._history, defaultdict(list)
        for points in (*history.past, history.points_until(self._totals.copy())):
            for model, point in points.items():
                by_model[model].append(point)
        return dict(by_model)

    def copy(self) -> "Traffic":
        """The counts and the depths as they are now."""
        other, depths = Traffic(), dict(self.depths())
        other._totals, other._batches, other.depths = self._totals.copy(), self._batches.copy(), depths.copy
        other._tokens = self._tokens.copy()
        return other

    def differs_from(self, other: "Traffic") -> bool:
        own = (self._totals, self._batches, self._tokens, self.depths())
        return own != (other._totals, other._batches, other._tokens, other.depths())

    def rows(self) -> list[Row]:
        return [(*key, *total) for key, total in self._totals.copy().items()]

    def rows_since(self, earlier: "Traffic") -> Iterator[Row]:
        return _rows_between(earlier._totals, self._totals)

    def tokens(self) -> list[TokenRow]:
        return [(*key, *totals) for key, totals in self._tokens.copy().items()]

    def tokens_since(self, earlier: "Traffic") -> Iterator[TokenRow]:
        for key, totals in self._tokens.items() - earlier._tokens.items():
            yield cast("TokenRow", (*key, *map(sub, totals, earlier._tokens.get(key, _NO_TOKENS))))

    def batches(self) -> dict[str, Batches]:
        return self._batches.copy()

    def batches_since(self, earlier: "Traffic") -> dict[str, Batches]:
        return {
            model: Batches(*map(sub, totals, earlier._batches.get(model, _NO_BATCHES)))
            for model, totals in self._batches.items() - earlier._batches.items()
        }


@dataclass
class Tally:
    """One model's requests. Latency counts only successes, since quick refusals would lower it."""

    statuses: Counter[int] = field(default_factory=Counter)
    buckets: Counter[int] = field(default_factory=Counter)
    seconds: float = 0.0

    @property
    def requests(self) -> int:
        return self.statuses.total()

    @property
    def errors(self) -> int:
        return self.requests - self.buckets.total()

    @property
    def server_errors(self) -> int:
        return sum(count for status, count in self.statuses.items() if status >= 500)

    def within(self, seconds: float) -> int:
        """How many requests took at most `seconds`. The count is exact at a bucket's edge."""
        return sum(count for bucket, count in self.buckets.items() if _EDGES[bucket] <= seconds)

    def quantile(self, share: float) -> float | None:
        """The latency at this quantile, as the middle of its bucket, which is within 15%."""
        left = share * self.buckets.total()
        for bucket, count in sorted(self.buckets.items()):
            left -= count
            if left <= 0:
                return float(f"{math.sqrt(_EDGES[max(0, bucket - 1)] * _EDGES[bucket]):.2g}")
        return None


def tallies(rows: Iterable[Row]) -> dict[str, Tally]:
    by_model: dict[str, Tally] = defaultdict(Tally)
    for model, status, bucket, requests, seconds in rows:
        tally = by_model[model]
        tally.statuses[status] += requests
        if status == HTTPStatus.OK:
            tally.buckets[bucket] += requests
            tally.seconds += seconds
    return dict(by_model)
