import logging
from pathlib import Path

import ts
from ts.metrics.metric_cache_abstract import MetricCacheAbstract
from ts.metrics.metric_cache_yaml_impl import MetricsCacheYamlImpl
from ts.protocol import otf_message_handler

from loadbay.frontends.torchserve import log_filter


def test_only_torchserves_routine_lines_are_thinned(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "filters", [])
    monkeypatch.setattr(otf_message_handler, "logging", logging)
    monkeypatch.setattr(MetricCacheAbstract, "add_time", MetricCacheAbstract.add_time)
    monkeypatch.setattr(log_filter, "_GAUGE_SECONDS", 1e9)
    monkeypatch.setattr(log_filter, "_due", {})
    metrics = MetricsCacheYamlImpl(str(Path(ts.__file__).parent / "configs/metrics.yaml"))
    metrics.request_ids = {0: "id"}
    caplog.set_level(logging.INFO)
    log_filter.quieten_worker()
    for number, metrics.model_name in enumerate(["a", "a", "b"]):
        otf_message_handler.logging.info("Backend received inference at: %d", number)
        logging.info("skip sending response at rank %d", number)
        logging.info("mine")
        metrics.add_time("PredictionTime", number)
        metrics.add_time("Mine", 1)
    lines = [line.partition("|")[0] for line in caplog.messages]
    assert lines.count("mine") == lines.count("[METRICS]Mine.Milliseconds:1") == 3
    assert [line[-1] for line in lines if line.startswith("[METRICS]PredictionTime")] == ["0", "2"]
    assert not any("Backend" in line or "skip" in line for line in lines)
