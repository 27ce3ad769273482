"""Thins what TorchServe's worker prints for every batch, which its frontend parses and logs again."""

import logging
import time
from typing import Any

from ts.metrics.metric_cache_abstract import MetricCacheAbstract
from ts.protocol import otf_message_handler
from ts.service import PREDICTION_METRIC

_GAUGE_SECONDS = 1

_add_time = MetricCacheAbstract.add_time
_due: dict[str | None, float] = {}
"""By model, since each existing handler has a gauge too."""


def quieten_worker() -> None:
    # A logger in place of the module, so that no record is even made of "Backend received inference".
    otf_message_handler.logging = logging.getLogger(otf_message_handler.__name__)
    otf_message_handler.logging.setLevel(logging.WARNING)
    logging.getLogger().addFilter(lambda record: "skip sending response at rank" not in str(record.msg))
    MetricCacheAbstract.add_time = _add_sampled_time


def _add_sampled_time(
    metrics: MetricCacheAbstract, name: str, value: float, *more: Any, **named: Any
) -> None:
    """A scrape sees only a gauge's last value, so one `PredictionTime` a second tells it as much."""
    if name == PREDICTION_METRIC and not (more or named):
        if (now := time.monotonic()) < _due.get(metrics.model_name, 0):
            return
        _due[metrics.model_name] = now + _GAUGE_SECONDS
    _add_time(metrics, name, value, *more, **named)
