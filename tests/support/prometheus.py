"""Reads loadbay's series from a running TorchServe's metrics port."""

import requests
from prometheus_client.parser import text_string_to_metric_families

PROMETHEUS = {"metrics_mode": "prometheus", "model_metrics_auto_detect": "true"}


def scrape(server):
    text = requests.get(f"{server.metrics}/metrics", timeout=30).text
    # Without the TYPE lines, by which this parser would rename counters as Prometheus does not.
    ours = "".join(line for line in text.splitlines(True) if line.startswith("loadbay_"))
    return [sample for family in text_string_to_metric_families(ours) for sample in family.samples]


def value(server, name, **labels):
    """The one series of `loadbay_NAME` that has these labels, or None."""
    found = [s for s in scrape(server) if s.name == f"loadbay_{name}" and labels.items() <= s.labels.items()]
    assert len(found) <= 1, found
    return found[0].value if found else None
