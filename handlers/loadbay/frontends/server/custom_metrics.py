"""The metrics of users' handlers and classes. They log each value as TorchServe's `[METRICS]` line."""

import logging
import re
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import add
from typing import NamedTuple

MOST_SERIES = 10_000
# TorchServe's histograms have these bounds.
_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, float("inf"))
_LINE = re.compile(
    r"\[METRICS]\s*(?P<name>[a-zA-Z_]\w*)\.[^:|]*:(?P<value>-?\d+(?:\.\d*)?(?:e[-+]?\d+)?)"
    r"\|#(?P<labels>[^|]*)(?:\|#type:(?P<kind>COUNTER|GAUGE|HISTOGRAM))?(?:\|#hostname:.*)?",
    re.ASCII,
)
_LABEL_NAME = re.compile(r"(?!__|le$)[a-zA-Z_]\w*", re.ASCII)


class Series(NamedTuple):
    name: str
    kind: str
    labels: tuple[tuple[str, str], ...]


@dataclass
class CustomMetrics:
    """A gauge has its last value, a counter its sum, and a histogram its sum and then each bucket's count."""

    values: dict[Series, list[float]] = field(default_factory=dict)
    kinds: dict[str, str] = field(default_factory=dict)

    def add_line(self, line: str) -> bool:
        """Whether the line was a metric, and there was room for it."""
        match = _LINE.fullmatch(line)
        if not match or match["name"].startswith("loadbay_"):
            return False
        kind, value = (match["kind"] or "GAUGE").lower(), float(match["value"])
        pairs = (pair.partition(":") for pair in match["labels"].split(","))
        labels = {name.strip(): text for name, colon, text in pairs if colon}
        if not all(map(_LABEL_NAME.fullmatch, labels)) or (kind == "counter" and value < 0):
            return False
        buckets = [float(value <= bound) for bound in _BOUNDS] if kind == "histogram" else []
        return self._add(Series(match["name"], kind, tuple(sorted(labels.items()))), [value, *buckets])

    def update(self, later: "CustomMetrics") -> None:
        for series, values in later.values.items():
            self._add(series, values)

    def samples(self) -> Iterator[tuple[Series, str, dict[str, str], float]]:
        """Each one's series, name, labels and value."""
        host = socket.gethostname()
        for series, (total, *buckets) in self.values.items():
            labels = {**dict(series.labels), "Hostname": host}
            if not buckets:
                yield series, series.name, labels, total
                continue
            for bound, count in zip(_BOUNDS, buckets, strict=True):
                le = str(bound).replace("inf", "+Inf")
                yield series, f"{series.name}_bucket", {**labels, "le": le}, count
            yield series, f"{series.name}_count", labels, buckets[-1]
            yield series, f"{series.name}_sum", labels, total

    def _add(self, series: Series, values: list[float]) -> bool:
        before = self.values.get(series)
        if not before and len(self.values) >= MOST_SERIES:
            return False
        if self.kinds.setdefault(series.name, series.kind) != series.kind:
            return False
        self.values[series] = list(map(add, before, values)) if before and series.kind != "gauge" else values
        return True


class MetricLines(logging.Filter):
    """Takes the metrics out of a worker's log. A line that it cannot take stays there."""

    def __init__(self) -> None:
        super().__init__()
        self._lock, self._unsent = threading.Lock(), CustomMetrics()

    def filter(self, record: logging.LogRecord) -> bool:
        if not (isinstance(record.msg, str) and record.msg.startswith("[METRICS]")):
            return True
        try:
            lines = record.getMessage().split("\n")
        except (TypeError, ValueError):  # Logging itself reports a message that does not format.
            return True
        with self._lock:
            left = [line for line in lines if not self._unsent.add_line(line)]
        if left:
            record.msg, record.args = "\n".join(left), ()
        return bool(left)

    def take(self) -> list[CustomMetrics]:
        """What has been logged since the last time, if anything has."""
        with self._lock:
            taken, self._unsent = self._unsent, CustomMetrics()
        return [taken] if taken.values else []
