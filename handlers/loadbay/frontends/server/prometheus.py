"""The routes of the metrics port."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from urllib.parse import parse_qs

from loadbay.answer import Answer, error_answer
from loadbay.frontends.server.access_log import AccessLog
from loadbay.frontends.server.custom_metrics import HOST, CustomMetrics
from loadbay.frontends.server.http_request import HttpRequest
from loadbay.frontends.server.site import Site

_HISTOGRAMS = ("loadbay_request_seconds", "loadbay_time_to_first_token_seconds")
_PARTS_OF_A_HISTOGRAM = ("_bucket", "_sum", "_count")
_BY_CLIENT, _NO_CLIENT = "loadbay_client_requests_total", "_none"


class _Sample(NamedTuple):
    family: str
    kind: str
    name: str
    labels: dict[str, str]
    value: float


class MetricsRoutes:
    def __init__(
        self,
        sites: Callable[[], Iterable[Site]],
        of_frontend: CustomMetrics,
        of_models: CustomMetrics,
        access_log: AccessLog,
    ) -> None:
        self._sites, self._of_frontend, self._of_models = sites, of_frontend, of_models
        self._access_log = access_log

    async def __call__(self, request: HttpRequest) -> Answer:
        if request.path != ["metrics"]:
            return error_answer(404, "ResourceNotFoundException", "The metrics are at /metrics.")
        wanted = parse_qs(request.query_string.decode("latin-1")).get("name[]")
        samples = [one for one in self._samples(request) if not wanted or one.name in wanted]
        text = await asyncio.to_thread(_exposition, samples)  # Many models would hold up other requests.
        return Answer(text, "text/plain; version=0.0.4; charset=utf-8")

    def _samples(self, request: HttpRequest) -> Iterator[_Sample]:
        only = request.allowed_models
        for site in self._sites():
            common = {"archive": site.pool.served.archive, "Hostname": HOST}
            for series, value in site.reports.metrics(only):
                metric = series.metric
                labels = common | dict(zip(metric.labels, series.labels, strict=True))
                yield _Sample(*_family_of(metric.name, metric.kind), metric.name, labels, value)
        for (client, status), count in self._access_log.counts.items():
            if only is None or client == request.client:
                labels = {"client": client or _NO_CLIENT, "status": str(status), "Hostname": HOST}
                yield _Sample(_BY_CLIENT, "counter", _BY_CLIENT, labels, count)
        if only is None:  # Nothing says which model these are of.
            yield from self._custom_samples()

    def _custom_samples(self) -> Iterator[_Sample]:
        own = self._of_frontend
        for store in (own, self._of_models):
            for custom, name, labels, value in store.samples():
                if store is own or custom.name not in own.kinds:
                    yield _Sample(custom.name, custom.kind, name, labels, value)


def _family_of(name: str, kind: str) -> tuple[str, str]:
    if kind == "counter" and name.endswith(_PARTS_OF_A_HISTOGRAM):
        family = name.rpartition("_")[0]
        return family, "histogram" if family in _HISTOGRAMS else "summary"
    return name, kind


def _exposition(samples: Iterable[_Sample]) -> bytes:
    from prometheus_client import Metric, generate_latest  # Only a server that is scraped pays for it.

    families: dict[tuple[str, str], Metric] = {}
    for sample in samples:
        family = _as_declared(sample.family, sample.kind)
        if family not in families:
            families[family] = Metric(family[0], "", family[1])
        # A user's label may hold half of a surrogate pair.
        labels = {name: text.encode(errors="replace").decode() for name, text in sample.labels.items()}
        families[family].add_sample(sample.name, labels, sample.value)
    collector: Any = SimpleNamespace(collect=families.values)
    return generate_latest(collector)


def _as_declared(family: str, kind: str) -> tuple[str, str]:
    """The library adds `_total` to a counter. So one such as `Requests2XX` is untyped, and keeps its name."""
    if kind != "counter":
        return family, kind
    stem = family.removesuffix("_total")
    return (stem, kind) if stem and stem != family else (family, "untyped")
