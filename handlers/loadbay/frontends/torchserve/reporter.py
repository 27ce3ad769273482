"""Sends the metrics that have changed to TorchServe's frontend, which keeps them.

Counters are sent as increments, which the frontend sums over workers and their restarts. Gauges describe the
whole archive, so that every worker sends the same values, and none is left behind by a worker that has died.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable

from loadbay.api.traffic import Traffic, tallies
from loadbay.engine.status import metrics
from loadbay.engine.status.metrics import Sample, Series
from loadbay.engine.status.status import Status
from loadbay.failures import traceback_text

log = logging.getLogger("loadbay")

_TICK_SECONDS = 1
_MOST_OF_A_CORE = 0.05  # With thousands of models, a tick is slow, so it comes less often.
_HEARTBEAT_SECONDS = 15
# The frontend parses and logs every line. With many busy models, traffic is reported less often instead.
_REQUEST_LINES_PER_SECOND = 100


class Reporter:
    def __init__(self, status: Status, send: Callable[[Series, float], None]) -> None:
        self._status, self._send = status, send
        self._gauges: dict[Series, float] = {}
        self._totals: dict[Series, float] = {}
        self._counters: set[Series] = set()
        self._counted = Traffic()
        self._queued: set[str] = set()
        """The models whose depth this worker last gave as more than 0."""
        self._peers: dict[str, object] = {}
        self._changes: int | None = None
        self._requests_due = self._heartbeat_due = 0.0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="loadbay-reporter", daemon=True)

    def start(self) -> None:
        self._add(metrics.introductions(next(iter(self._status.own_report()["models"]), None)))
        self._thread.start()

    def stop(self) -> None:
        """For a worker that is about to exit: its failures still count."""
        self._stopping.set()
        self._thread.join()
        self._send_load_totals()

    def _run(self) -> None:
        spent = 0.0
        while not self._stopping.wait(max(_TICK_SECONDS, spent / _MOST_OF_A_CORE)):
            started = time.thread_time()
            try:
                self.tick(time.monotonic())
            except Exception as error:
                log.error("loadbay: metrics could not be sent%s", traceback_text(error))
            spent = time.thread_time() - started

    def tick(self, now: float) -> None:
        changes, peers, traffic = (
            self._status.changes,
            self._status.files.stamps(),
            self._status.traffic.copy(),
        )
        if changes != self._changes:
            self._send_load_totals()
        if peers.keys() != self._peers.keys():
            self._gauges.clear()  # A worker that has gone may have sent the latest values.
        if (changes, peers) != (self._changes, self._peers):
            report = self._status.report()
            gauges = dict(metrics.gauges(report))
            # The frontend keeps every series, so those of a model that has been removed go to 0.
            self._set((dict.fromkeys(self._gauges, 0.0) | gauges).items())
            self._queued = {name for name, entry in report["models"].items() if entry["queued"]}
        self._changes, self._peers = changes, peers

        if now >= self._requests_due:
            lines = self._add(metrics.request_counts(tallies(traffic.rows_since(self._counted))))
            lines += self._add(metrics.batch_counts(traffic.batches_since(self._counted)))
            lines += self._add(metrics.token_counts(traffic.tokens_since(self._counted)))
            lines += self._send_depths(traffic)
            self._counted, self._requests_due = traffic, now + lines / _REQUEST_LINES_PER_SECOND
        if now >= self._heartbeat_due:
            self._send(metrics.HEARTBEAT, int(time.time()))
            self._heartbeat_due = now + _HEARTBEAT_SECONDS

    def _send_load_totals(self) -> None:
        totals = dict(self._status.load_totals())
        self._add((series, total - self._totals.get(series, 0)) for series, total in totals.items())
        self._totals = totals

    def _send_depths(self, traffic: Traffic) -> int:
        """A worker follows each queue that it has reported until it is empty, so no stale depth stays."""
        if not self._queued and not traffic.depths():
            return 0
        depths = self._status.queue_depths()
        emptied, self._queued = dict.fromkeys(self._queued, 0), set(+depths)
        return self._set(metrics.depths(emptied | depths))

    def _set(self, samples: Iterable[Sample]) -> int:
        """Gives the number of lines sent."""
        news = [(series, value) for series, value in samples if self._gauges.get(series) != value]
        for series, value in news:
            self._send(series, value)
            self._gauges[series] = value
        return len(news)

    def _add(self, samples: Iterable[Sample]) -> int:
        """Gives the number of lines sent. A zero is sent only to make its series exist."""
        news = [(series, value) for series, value in samples if value or series not in self._counters]
        for series, value in news:
            self._send(series, value)
            self._counters.add(series)
        return len(news)
