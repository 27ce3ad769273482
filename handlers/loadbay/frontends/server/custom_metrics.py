"""The metrics of users' handlers and classes. They log each value as TorchServe's `[METRICS]` line."""

import logging
import re
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import add
from typing import NamedTuple

MOST_SERIES = 10_000
NAME = r"[a-zA-Z_][a-zA-Z0-9_]*"
_MOST_LABEL_CHARACTERS = 256
_MOST_UNSENT_LINES = 100_000
# TorchServe's histograms have these bounds.
_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, float("inf"))
_LINE = re.compile(
    rf"\[METRICS]\s*(?P<name>{NAME})\.(?P<unit>[^:|]*):(?P<value>-?\d+(?:\.\d*)?(?:e[-+]?\d+)?)"
    r"\|#(?P<labels>[^|]*)(?:\|#type:(?P<kind>COUNTER|GAUGE|HISTOGRAM))?"
    r"(?:\|#hostname:[^,]*(?:,[^,]*(?:,(?P<request>.*))?)?)?",
    re.ASCII,
)
_LABEL_NAME = re.compile(rf"(?!__|le$){NAME}")
HOST = socket.gethostname()


class Declared(NamedTuple):
    """A metric of TorchServe's metrics.yaml. Its last label is the host's name."""

    kind: str
    unit: str
    labels: Sequence[str]


@dataclass(frozen=True)
class MetricRules:
    """What becomes of the metrics that models log."""

    declared: Mapping[str, Declared] = field(default_factory=dict)
    takes_undeclared: bool = True
    is_logged: bool = False
    """Each value becomes a line of model_metrics.log, and none is scraped."""


class Series(NamedTuple):
    name: str
    kind: str
    unit: str
    labels: tuple[tuple[str, str], ...]

    def log_line(self, value: float, at: float, request: str | None = None) -> str:
        """As TorchServe writes it in its log mode, without the date."""
        *labels, (_, host) = self.labels
        pairs = ",".join(f"{name}:{text}" for name, text in labels)
        of_request = "" if request is None else f",requestID:{request}"
        line = f"{self.name}.{self.unit}:{value}|#{pairs}|#hostname:{host}{of_request},timestamp:{int(at)}"
        return line if line.isprintable() else line.encode("unicode_escape").decode()


@dataclass
class CustomMetrics:
    """A gauge has its last value, a counter its sum, and a histogram its sum and then each bucket's count."""

    values: dict[Series, list[float]] = field(default_factory=dict)
    kinds: dict[str, str] = field(default_factory=dict)
    lines: list[tuple[float, str]] = field(default_factory=list)
    """Those for model_metrics.log, each after its time."""

    def add_line(self, line: str, rules: MetricRules = MetricRules()) -> bool:
        """Whether the line was a metric, and was taken or is not wanted."""
        match = _LINE.fullmatch(line)
        if not match or match["name"].startswith(("loadbay_", "ts_inference_", "ts_queue_")):
            return False
        declared = rules.declared.get(match["name"])
        if not declared and not rules.takes_undeclared:
            return True
        series, value = _series_of(match, declared), float(match["value"])
        if not series or (series.kind == "counter" and value < 0):
            return False
        if not rules.is_logged:
            return self.add(series, value)
        if len(self.lines) >= _MOST_UNSENT_LINES:
            return False
        now = time.time()
        self.lines.append((now, series.log_line(value, now, match["request"] or "null")))
        return True

    def add(self, series: Series, value: float) -> bool:
        """Whether there was room for it."""
        if series.kind == "histogram":
            return self._merge(series, [value, *(float(value <= bound) for bound in _BOUNDS)])
        return self._merge(series, [value])

    def update(self, later: "CustomMetrics") -> None:
        for series, values in later.values.items():
            self._merge(series, values)
        self.lines += later.lines[: _MOST_UNSENT_LINES - len(self.lines)]

    def samples(self) -> Iterator[tuple[Series, str, dict[str, str], float]]:
        """Each one's series, name, labels and value."""
        for series, (total, *buckets) in self.values.items():
            labels = dict(series.labels)
            if not buckets:
                yield series, series.name, labels, total
                continue
            for bound, count in zip(_BOUNDS, buckets, strict=True):
                le = str(bound).replace("inf", "+Inf")
                yield series, f"{series.name}_bucket", {**labels, "le": le}, count
            yield series, f"{series.name}_count", labels, buckets[-1]
            yield series, f"{series.name}_sum", labels, total

    def _merge(self, series: Series, values: list[float]) -> bool:
        if before := self.values.get(series):
            self.values[series] = values if series.kind == "gauge" else list(map(add, before, values))
            return True
        form = f"{series.kind} in {series.unit}"  # Two units would give two samples with the same labels.
        if len(self.values) >= MOST_SERIES or self.kinds.setdefault(series.name, form) != form:
            return False
        self.values[series] = values
        return True


def _series_of(line: re.Match[str], declared: Declared | None) -> Series | None:
    pairs = (pair.partition(":") for pair in line["labels"].split(","))
    labels = [(name.strip(), text[:_MOST_LABEL_CHARACTERS]) for name, colon, text in pairs if colon]
    if declared:  # TorchServe matches the values to the declared labels by their order.
        texts = [*(text for _, text in labels), HOST]
        if len(texts) != len(declared.labels):
            return None
        named = tuple(zip(declared.labels, texts, strict=True))
        return Series(line["name"], declared.kind, declared.unit, named)
    if not all(_LABEL_NAME.fullmatch(name) for name, _ in labels):
        return None
    own = sorted((name, text) for name, text in dict(labels).items() if name != "Hostname")
    return Series(line["name"], (line["kind"] or "GAUGE").lower(), line["unit"], (*own, ("Hostname", HOST)))


class MetricLines(logging.Filter):
    """Takes the metrics out of a worker's log. A line that it cannot take stays there."""

    def __init__(self, rules: MetricRules) -> None:
        super().__init__()
        self._rules, self._lock, self._unsent = rules, threading.Lock(), CustomMetrics()

    def filter(self, record: logging.LogRecord) -> bool:
        if not (isinstance(record.msg, str) and record.msg.startswith("[METRICS]")):
            return True
        try:
            lines = record.getMessage().split("\n")
        except (TypeError, ValueError):  # Logging itself reports a message that does not format.
            return True
        with self._lock:
            left = [line for line in lines if not self._unsent.add_line(line, self._rules)]
        if left:
            record.msg, record.args = "\n".join(left), ()
        return bool(left)

    def take(self) -> list[CustomMetrics]:
        """What has been logged since the last time, if anything has."""
        with self._lock:
            taken, self._unsent = self._unsent, CustomMetrics()
        return [taken] if taken.values or taken.lines else []
