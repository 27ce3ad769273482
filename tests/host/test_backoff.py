from types import SimpleNamespace

from loadbay.host import backoff
from loadbay.host.backoff import Backoff


def test_wait_doubles_up_to_its_limit_and_starts_again_after_a_healthy_spell(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 100)
    monkeypatch.setattr(backoff, "time", clock)
    restarts = Backoff(0.5, 8, immediate_retries=1, healthy_seconds=60)
    assert [restarts.failed() for _ in range(7)] == [0, 0.5, 1, 2, 4, 8, 8]
    assert restarts.is_waiting
    clock.monotonic = lambda: 169
    assert (restarts.is_waiting, restarts.failed()) == (False, 0)
    assert Backoff(1, 32, failures=10**6).failed() == 32
