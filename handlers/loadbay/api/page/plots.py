"""The last minutes of a model's requests, as SVG paths in a box that is `INTERVALS` wide and 20 high."""

from collections.abc import Iterable
from typing import NamedTuple

from loadbay.api.traffic import INTERVAL_SECONDS, INTERVALS, Point, interval_at

_HEIGHT = 20
_LAST_MINUTE = 60 // INTERVAL_SECONDS


class Plots(NamedTuple):
    requests: str
    errors: str
    latency: str
    rate: float
    """Requests a second. This and the next are of about the last minute."""
    mean_seconds: float | None
    peak_rate: float
    peak_seconds: float


def plots(points: Iterable[Point], now: float) -> Plots | None:
    """The points may be of several workers. None if there was no request."""
    first = interval_at(now) - INTERVALS + 1
    requests, errors, successes = [0] * INTERVALS, [0] * INTERVALS, [0] * INTERVALS
    seconds = [0.0] * INTERVALS
    for interval, asked, failed, answered, spent in points:
        place = interval - first
        if 0 <= place < INTERVALS:
            requests[place] += asked
            errors[place] += failed
            successes[place] += answered
            seconds[place] += spent
    most = max(requests)
    if not most:
        return None
    means = [spent / count if count else 0 for spent, count in zip(seconds, successes, strict=True)]
    recent = slice(-_LAST_MINUTE - 1, None)
    answered = sum(successes[recent])
    return Plots(
        _bars(requests, most),
        _bars(errors, most),
        _bars(means, max(means)),
        sum(requests[recent]) / (60 + now % INTERVAL_SECONDS),
        sum(seconds[recent]) / answered if answered else None,
        most / INTERVAL_SECONDS,
        max(means),
    )


def _bars(values: Iterable[float], most: float) -> str:
    """Strokes up from the x axis. The least value still shows."""
    return "".join(
        f"M{place} 0v-{int(_HEIGHT * value / most) or 1}" for place, value in enumerate(values) if value
    )
