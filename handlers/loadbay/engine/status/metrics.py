"""The Prometheus series, from the report and the counts of requests."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from http import HTTPStatus
from typing import Literal, NamedTuple

from loadbay.api.report import STATES, Report, is_ready
from loadbay.api.traffic import NO_MODEL, Batches, Tally, TokenRow, tallies
from loadbay.failures import Kind

_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 100, math.inf)


class Metric(NamedTuple):
    name: str
    kind: Literal["gauge", "counter"]
    unit: str
    labels: tuple[str, ...]


def _metric(name: str, kind: Literal["gauge", "counter"], unit: str, *labels: str) -> Metric:
    return Metric(f"loadbay_{name}", kind, unit, labels)


class _Histogram(NamedTuple):
    """TorchServe's own histograms take a log line for each observation, so these are made of counters."""

    bucket: Metric
    sum: Metric
    total: Metric


def _histogram(name: str) -> _Histogram:
    return _Histogram(
        _metric(f"{name}_bucket", "counter", "count", "model", "le"),
        _metric(f"{name}_sum", "counter", "s", "model"),
        _metric(f"{name}_count", "counter", "count", "model"),
    )


_READY = _metric("ready", "gauge", "count")
_WORKERS = _metric("workers", "gauge", "count")
_STATE = _metric("model_state", "gauge", "count", "model", "state")
_BYTES = _metric("model_bytes", "gauge", "B", "model")
_LOAD_SECONDS = _metric("model_load_seconds", "gauge", "s", "model")
_REPLICAS = _metric("model_replicas", "gauge", "count", "model")
_WITHDRAWN = _metric("member_withdrawn", "gauge", "count", "model", "member")
_FAILURES = _metric("load_failures_total", "counter", "count", "model", "kind")
_EVICTIONS = _metric("evictions_total", "counter", "count", "model")
_REQUESTS = _metric("requests_total", "counter", "count", "model", "status")
_LATENCY = _histogram("request_seconds")
_FIRST_TOKEN = _histogram("time_to_first_token_seconds")
_PROMPT_TOKENS = _metric("prompt_tokens_total", "counter", "count", "model")
_GENERATED_TOKENS = _metric("generated_tokens_total", "counter", "count", "model")
_DEPTH = _metric("queue_depth", "gauge", "count", "model")
# Means only: three more histograms would make each model's counts come three times as late.
_QUEUE_SUM = _metric("queue_seconds_sum", "counter", "s", "model")
_QUEUE_COUNT = _metric("queue_seconds_count", "counter", "count", "model")
_COMPUTE_SUM = _metric("compute_seconds_sum", "counter", "s", "model")
_COMPUTE_COUNT = _metric("compute_seconds_count", "counter", "count", "model")
_BATCH_SIZE_SUM = _metric("batch_size_sum", "counter", "count", "model")
_BATCH_SIZE_COUNT = _metric("batch_size_count", "counter", "count", "model")


class Series(NamedTuple):
    metric: Metric
    labels: tuple[str, ...] = ()

    def is_about(self, models: Collection[str]) -> bool:
        """Whether it is of one of these models, or of the whole archive."""
        return self.metric.labels[:1] != ("model",) or self.labels[0] in models


Sample = tuple[Series, float]

HEARTBEAT = Series(_metric("heartbeat_timestamp_seconds", "gauge", "s"))


def gauges(report: Report) -> Iterator[Sample]:
    yield Series(_READY), int(is_ready(report))
    yield Series(_WORKERS), len(report["workers"])
    for name, entry in report["models"].items():
        model = name or NO_MODEL  # The frontend drops an empty label.
        for state in STATES:
            yield Series(_STATE, (model, state)), int(state == entry["state"])
        yield Series(_BYTES, (model,)), entry.get("bytes", 0)
        yield Series(_DEPTH, (model,)), entry["queued"]
        if (seconds := entry.get("load_seconds")) is not None:
            yield Series(_LOAD_SECONDS, (model,)), seconds
        if "split" not in entry:
            yield Series(_REPLICAS, (model,)), entry.get("replicas", 0)
        for member, results in entry.get("members", {}).items():
            yield Series(_WITHDRAWN, (model, member)), int(bool(results["withdrawn"]))


def depths(by_model: Mapping[str, int]) -> Iterator[Sample]:
    for model, depth in by_model.items():
        yield Series(_DEPTH, (model,)), depth


def load_totals(failures: Iterable[tuple[str, str, int]], evictions: Mapping[str, int]) -> Iterator[Sample]:
    for model, kind, count in failures:
        yield Series(_FAILURES, (model, kind)), count
    for model, count in evictions.items():
        yield Series(_EVICTIONS, (model,)), count


def request_counts(by_model: Mapping[str, Tally]) -> Iterator[Sample]:
    for model, tally in by_model.items():
        for status, count in tally.statuses.items():
            yield Series(_REQUESTS, (model, str(status))), count
        if tally.buckets:
            yield from _observed(_LATENCY, model, tally)


def token_counts(rows: Iterable[TokenRow]) -> Iterator[Sample]:
    prompts, generated, waits = Counter[str](), Counter[str](), []
    for model, bucket, requests, seconds, read, written in rows:
        prompts[model] += read
        generated[model] += written
        waits.append((model, HTTPStatus.OK.value, bucket, requests, seconds))
    for model, tally in tallies(waits).items():
        yield Series(_PROMPT_TOKENS, (model,)), prompts[model]
        yield Series(_GENERATED_TOKENS, (model,)), generated[model]
        yield from _observed(_FIRST_TOKEN, model, tally)


def batch_counts(by_model: Mapping[str, Batches]) -> Iterator[Sample]:
    for model, totals in by_model.items():
        yield Series(_QUEUE_SUM, (model,)), totals.queue_seconds
        yield Series(_QUEUE_COUNT, (model,)), totals.requests
        yield Series(_COMPUTE_SUM, (model,)), totals.compute_seconds
        yield Series(_COMPUTE_COUNT, (model,)), totals.batches
        yield Series(_BATCH_SIZE_SUM, (model,)), totals.requests
        yield Series(_BATCH_SIZE_COUNT, (model,)), totals.batches


def introductions(first_model: str | None) -> Iterator[Sample]:
    """A zero for each counter. Of two workers that first name a metric at once, the frontend loses a line."""
    yield Series(_FAILURES, (NO_MODEL, Kind.CONFIG_INVALID.value)), 0
    yield Series(_REQUESTS, (NO_MODEL, "404")), 0
    model = first_model or NO_MODEL
    yield from _observed(_LATENCY, model, Tally())
    yield from token_counts([(NO_MODEL, 0, 0, 0.0, 0, 0)])
    yield from batch_counts({model: Batches()})


def _observed(histogram: _Histogram, model: str, tally: Tally) -> Iterator[Sample]:
    # Widest first, so that a scrape between two lines never finds a bucket larger than the next.
    for bound in reversed(_BOUNDS):
        label = "+Inf" if bound == math.inf else str(float(bound))
        yield Series(histogram.bucket, (model, label)), tally.within(bound)
    yield Series(histogram.sum, (model,)), tally.seconds
    yield Series(histogram.total, (model,)), tally.buckets.total()
