"""What is sent to the frontend, as the log lines that it reads."""

import logging
import re
from collections import Counter
from functools import partial

import pytest

from loadbay.api.responses import error_response
from loadbay.api.traffic import Traffic
from loadbay.engine.runtime.batch import outcome_of
from loadbay.engine.status.status_store import StatusStore
from loadbay.failures import Failure, Kind, LoadError
from loadbay.frontends.torchserve.prometheus import send_sample
from loadbay.frontends.torchserve.reporter import Reporter


@pytest.fixture
def worker(archive, caplog):
    caplog.set_level(logging.INFO)
    archive.scaler("a.pt")
    archive.config("models: {a: {path: a.pt}, gone: {path: gone.pt}}")
    return archive.client()._engine


def reporter_of(worker, traffic):
    worker.status.traffic = traffic
    return Reporter(worker.status, partial(send_sample, "zoo/1.0"))


def sent(caplog, name="", keep=False):
    values = re.findall(rf"\[METRICS]loadbay_{name}\w*\.\w+:([^|]+)", caplog.text)
    if not keep:
        caplog.clear()
    return list(map(float, values))


def test_idle_worker_sends_only_its_heartbeat(worker, caplog):
    reporter = reporter_of(worker, Traffic())
    reporter.tick(0)
    assert len(sent(caplog)) > 10
    for second in range(1, 16):
        reporter.tick(second)
    assert len(sent(caplog)) == 1


def test_many_busy_models_are_reported_less_often_and_nothing_is_lost(worker, caplog):
    reporter = reporter_of(worker, traffic := Traffic())
    for second in range(30):
        for number in range(100):
            traffic.count(f"m{number}", 200, 0.002)
            traffic.count_batch(f"m{number}", [0.001], 0.001)
        traffic.depths = {f"m{number}": 1 + second for number in range(100)}.copy
        reporter.tick(second)
    assert caplog.text.count("[METRICS]") < 30 * 100 + 2500  # the budget, and one report of every model
    reporter.tick(60)
    for name in ("requests_total", "queue_seconds_count", "batch_size_sum"):
        assert sum(sent(caplog, name, keep=True)) == 3000


def test_depth_is_summed_over_workers_and_ends_at_zero(worker, caplog):
    peer = StatusStore(worker.options.state_dir, worker.options.archive, worker.options.server)
    peer.post({"failures": [], "models": {}})
    reporter = reporter_of(worker, traffic := Traffic())
    reporter.tick(0)
    assert sent(caplog, "queue_depth") == [0, 0]
    for second, (own, peers, expected) in enumerate([(2, 3, [5]), (2, 3, []), (0, 3, [3]), (0, 0, [0])], 10):
        traffic.depths = (+Counter(a=own)).copy
        peer.share({"depths": +Counter(a=peers)})
        reporter.tick(second)
        assert sent(caplog, "queue_depth") == expected
    peer.leave()


def test_worker_that_exits_at_once_still_sends_its_failures(worker, caplog):
    (reporter := reporter_of(worker, Traffic())).start()
    reporter.stop()
    assert sum(sent(caplog, "load_failures_total")) == 1


def test_failure_in_a_request_is_a_json_line_too(caplog):
    error_response(outcome_of("a", LoadError(Failure(Kind.DEVICE_MEMORY, "two\nlines"))))
    [line] = caplog.messages
    assert line.startswith('loadbay: failure {"kind": "device_memory", "message": "two\\nlines"')
