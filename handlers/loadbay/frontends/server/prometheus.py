"""The routes of the metrics port."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple
from urllib.parse import parse_qs

from loadbay.answer import Answer, error_answer
from loadbay.frontends.server.custom_metrics import HOST, CustomMetrics
from loadbay.frontends.server.http import HttpRequest
from loadbay.frontends.server.site import Site

_PARTS_OF_A_HISTOGRAM = ("_bucket", "_sum", "_count")
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


class _Sample(NamedTuple):
    family: str
    kind: str
    name: str
    labels: dict[str, str]
    value: float


class MetricsRoutes:
    def __init__(
        self, sites: Callable[[], Iterable[Site]], of_frontend: CustomMetrics, of_models: CustomMetrics
    ) -> None:
        self._sites, self._of_frontend, self._of_models = sites, of_frontend, of_models

    async def __call__(self, request: HttpRequest) -> Answer:
        if request.path != ["metrics"]:
            return error_answer(404, "ResourceNotFoundException", "The metrics are at /metrics.")
        wanted = parse_qs(request.query_string.decode("latin-1")).get("name[]")
        samples = (one for one in self._samples() if not wanted or one.name in wanted)
        return Answer(_exposition(samples), "text/plain; version=0.0.4; charset=utf-8")

    def _samples(self) -> Iterator[_Sample]:
        for site in self._sites():
            common = {"archive": site.pool.served.archive, "Hostname": HOST}
            for series, value in site.reports.metrics():
                metric = series.metric
                labels = common | dict(zip(metric.labels, series.labels, strict=True))
                yield _Sample(*_family_of(metric.name, metric.kind), metric.name, labels, value)
        own = self._of_frontend
        for store in (own, self._of_models):
            for custom, name, labels, value in store.samples():
                if store is own or custom.name not in own.kinds:
                    yield _Sample(custom.name, custom.kind, name, labels, value)


def _family_of(name: str, kind: str) -> tuple[str, str]:
    if kind == "counter" and name.endswith(_PARTS_OF_A_HISTOGRAM):
        family = name.rpartition("_")[0]
        return family, "histogram" if family == "loadbay_request_seconds" else "summary"
    return name, kind


def _exposition(samples: Iterator[_Sample]) -> bytes:
    """prometheus_client would add `_total` to counters such as `Requests2XX`, which dashboards name."""
    families = defaultdict[tuple[str, str], list[str]](list)
    for sample in samples:
        labels = ",".join(f'{name}="{text.translate(_ESCAPES)}"' for name, text in sample.labels.items())
        families[sample.family, sample.kind].append(f"{sample.name}{{{labels},}} {float(sample.value)}\n")
    parts = (f"# TYPE {family} {kind}\n{''.join(lines)}" for (family, kind), lines in families.items())
    return "".join(parts).encode(errors="replace")
