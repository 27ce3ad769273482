"""The metrics of TorchServe's frontend, under its names and labels."""

from __future__ import annotations

import time
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from loadbay.frontends.server.custom_metrics import HOST, MOST_SERIES, CustomMetrics, Declared, Series

if TYPE_CHECKING:
    from loadbay.frontends.server.ticket import Ticket

_OF_A_MODEL = ("model_name", "model_version", "hostname")
_HOST_LEVEL = ("Host",)

OF_REQUESTS = {
    "ts_inference_requests_total": Declared("counter", "Count", _OF_A_MODEL),
    "ts_inference_latency_microseconds": Declared("counter", "Microseconds", _OF_A_MODEL),
    "ts_queue_latency_microseconds": Declared("counter", "Microseconds", _OF_A_MODEL),
}


class FrontendMetrics:
    """Only a declared metric is kept."""

    def __init__(self, declared: Mapping[str, Declared] = OF_REQUESTS, *, is_logged: bool = False) -> None:
        self._declared, self._is_logged = declared, is_logged
        self._series: dict[tuple[str, tuple[str, ...]], Series] = {}
        self.scraped = CustomMetrics()
        self.unlogged: list[tuple[Series, float, float]] = []
        """Each has its value and its time. They become lines later, so that a request does not wait."""

    def record(self, name: str, value: float, labels: tuple[str, ...] = _HOST_LEVEL) -> None:
        """`labels` are their values, without the host's name."""
        series = self._series.get((name, labels)) or self._new_series(name, labels)
        if not series:
            return
        if self._is_logged:
            self.unlogged.append((series, value, time.time()))
        else:
            self.scraped.add(series, value)

    def count_status(self, status: int) -> None:
        self.record("Requests2XX" if status < 400 else "Requests4XX" if status < 500 else "Requests5XX", 1.0)

    def count_request(self, name: str, version: str | None) -> None:
        """Give only a name and a version that are served, so that no client can make up a label."""
        self.record("ts_inference_requests_total", 1.0, (name, version or "default"))

    def time_request(self, ticket: Ticket, name: str, version: str | None) -> None:
        """Call it as soon as the pool has taken the ticket."""
        self.record("WorkerThreadTime", round((time.monotonic() - ticket.arrived) * 1e3, 3))
        ticket.on_answered = partial(self._count_times, (name, version or "default"))

    def _count_times(self, labels: tuple[str, ...], arrived: float, ran_at: float) -> None:
        waited = max(0.0, ran_at - arrived)
        self.record("ts_inference_latency_microseconds", round((time.monotonic() - arrived) * 1e6, 3), labels)
        self.record("ts_queue_latency_microseconds", round(waited * 1e6, 3), labels)
        self.record("QueueTime", round(waited * 1e3, 3))

    def _new_series(self, name: str, labels: tuple[str, ...]) -> Series | None:
        declared = self._declared.get(name)
        if not declared or len(declared.labels) != len(labels) + 1:
            return None
        named = tuple(zip(declared.labels, (*labels, HOST), strict=True))
        series = Series(name, declared.kind, declared.unit, named)
        if len(self._series) < MOST_SERIES:
            self._series[name, labels] = series
        return series
