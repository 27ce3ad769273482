"""The routes of the metrics port."""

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
        for series, value in self._site.reports.metrics():
            name, kind = _family_of(series.metric.name, series.metric.kind)
            if name not in families:
                families[name] = Metric(name, "", kind)
            labels = dict(zip(series.metric.labels, series.labels, strict=True))
            families[name].add_sample(
                series.metric.name, {"archive": self._site.pool.served.archive, **labels}, value
            )
        return iter(families.values())


def _family_of(name: str, kind: str) -> tuple[str, str]:
    if kind == "counter" and name.endswith(_PARTS_OF_A_HISTOGRAM):
        family = name.rpartition("_")[0]
        return family, "histogram" if family == "loadbay_request_seconds" else "summary"
    return name.removesuffix("_total"), kind
