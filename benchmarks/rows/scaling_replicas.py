"""How soon a model's replicas follow a burst of requests."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.plan import Plan
from benchmarks.results import Result
from tests.support.archives import Archive, entry_of, eventually
from tests.support.own_server import serve_own
from tests.support.traffic import traffic

LEAST, MOST, CLIENTS, BURST_SECONDS = 1, 4, 16, 3
_SLOW = """
    class Slow(Model):
        def inference(self, inputs):
            time.sleep(0.2 * len(inputs))
            return inputs
"""


def burst(plan: Plan) -> Result:
    """A burst on a slow model with 1 to 4 replicas"""
    growing, shrinking = zip(*(_one_burst() for _ in range(plan.rounds)), strict=True)
    result = Result()
    result.judge(f"from the burst's start to {MOST} replicas (s)", list(growing), at_most=2)
    result.judge(f"from its end to {LEAST} replica (s)", list(shrinking))
    return result


def _one_burst() -> tuple[float, float]:
    """On a new server, since a model that has had to grow back keeps its replicas for longer."""
    with tempfile.TemporaryDirectory() as scratch:
        archive = Archive(Path(scratch, "archive"))
        archive.classes(_SLOW)
        archive.config(f'models: {{slow: {{class: "mine:Slow", replicas: {{min: {LEAST}, max: {MOST}}}}}}}')
        with serve_own(archive.folder, scratch) as server:

            def call() -> int:
                return server.post("slow", json=[1]).status_code

            started = time.monotonic()
            with traffic(*[call] * CLIENTS) as answers:
                growing = _seconds_until(lambda: entry_of(server, "slow")["replicas"] == MOST, started)
                time.sleep(BURST_SECONDS)
            if failed := {status for each in answers for status in each} - {200}:
                raise RuntimeError(f"Requests failed with {failed}.")
            ended = time.monotonic()
            return growing, _seconds_until(lambda: entry_of(server, "slow")["replicas"] == LEAST, ended)


def _seconds_until(condition: Callable[[], bool], since: float) -> float:
    eventually(condition)
    return time.monotonic() - since
