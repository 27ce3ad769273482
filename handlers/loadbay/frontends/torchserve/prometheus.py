"""Sends a sample to TorchServe's frontend, which serves it on its Prometheus port."""

from functools import cache
from urllib.parse import quote

from ts.metrics.caching_metric import CachingMetric
from ts.metrics.metric_type_enum import MetricTypes

from loadbay.engine.status.metrics import Metric, Series


def send_sample(archive: str, series: Series, value: float) -> None:
    # The frontend splits a line at `,`, `:` and `|`, any of which a misconfigured name may hold.
    labels = [quote(label, safe="/+") for label in (archive, *series.labels)]
    _declared(series.metric).add_or_update(value, labels)


@cache
def _declared(metric: Metric) -> CachingMetric:
    return CachingMetric(metric.name, metric.unit, ["archive", *metric.labels], MetricTypes(metric.kind))
