"""The routes of the metrics port."""

import socket
from collections.abc import Iterator
from typing import Any

from loadbay.answer import Answer, error_answer
from loadbay.frontends.server.http import HttpRequest
from loadbay.frontends.server.site import Site

_PARTS_OF_A_HISTOGRAM = ("_bucket", "_sum", "_count")


class MetricsRoutes:
    def __init__(self, site: Site) -> None:
        self._site = site

    async def __call__(self, request: HttpRequest) -> Answer:
        from prometheus_client import generate_latest

        if request.path != ["metrics"]:
            return error_answer(404, "ResourceNotFoundException", "The metrics are at /metrics.")
        return Answer(generate_latest(self), "text/plain; version=0.0.4; charset=utf-8")

    def collect(self) -> Iterator[Any]:
        from prometheus_client import Metric

        families: dict[str, Metric] = {}
        for (family, kind), name, labels, value in self._samples():
            if family not in families:
                families[family] = Metric(family, "", kind)
            families[family].add_sample(name, labels, value)
        return iter(families.values())

    def _samples(self) -> Iterator[tuple[tuple[str, str], str, dict[str, str], float]]:
        pool = self._site.pool
        common = {"archive": pool.served.archive, "Hostname": socket.gethostname()}
        for series, value in self._site.reports.metrics():
            metric = series.metric
            labels = common | dict(zip(metric.labels, series.labels, strict=True))
            yield _family_of(metric.name, metric.kind), metric.name, labels, value
        for custom, name, labels, value in pool.custom_metrics.samples():
            # As a counter it would need `_total` after its name, which TorchServe does not add.
            yield (custom.name, "unknown" if custom.kind == "counter" else custom.kind), name, labels, value


def _family_of(name: str, kind: str) -> tuple[str, str]:
    if kind == "counter" and name.endswith(_PARTS_OF_A_HISTOGRAM):
        family = name.rpartition("_")[0]
        return family, "histogram" if family == "loadbay_request_seconds" else "summary"
    return name.removesuffix("_total"), kind
