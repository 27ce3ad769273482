"""Decides when a load that failed is tried again, though nothing of the model has changed."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from loadbay.failures import Failure, errors
from loadbay.host.backoff import Backoff
from loadbay.models.backends.registry import is_retried_once

# After this many, only a request for the model brings another try.
_UNASKED_RETRIES = 6


@dataclass
class _History:
    backoff: Backoff = field(default_factory=lambda: Backoff(1, 32))
    had_its_one_retry: bool = False
    is_retryable: bool = False


class Retries:
    def __init__(self) -> None:
        self._histories: dict[str, _History] = {}
        self._scheduled: dict[str, Backoff] = {}
        self._lock = threading.Lock()

    def failed(self, name: str, failures: Sequence[Failure]) -> list[Failure]:
        """Gives the failures back, no longer `retryable` where they have had their only retry."""
        with self._lock:
            history = self._histories.setdefault(name, _History())
            has_one_retry = any(map(is_retried_once, failures))
            if history.had_its_one_retry:
                failures = [replace(f, retryable=False) if is_retried_once(f) else f for f in failures]
            history.had_its_one_retry = has_one_retry
            history.is_retryable = all(failure.retryable for failure in errors(failures))
            history.backoff.failed()
            is_paused = any("wait_seconds" in failure.details for failure in failures)  # That ends by itself.
            self._scheduled.pop(name, None)
            if history.is_retryable and (history.backoff.failures <= _UNASKED_RETRIES or is_paused):
                self._scheduled[name] = history.backoff
        return list(failures)

    def forget(self, name: str) -> None:
        with self._lock:
            self._histories.pop(name, None)
            self._scheduled.pop(name, None)

    def requested(self, name: str) -> None:
        with self._lock:
            if (history := self._histories.get(name)) and history.is_retryable:
                self._scheduled[name] = history.backoff

    def take_due(self) -> list[str]:
        with self._lock:
            due = [name for name, backoff in self._scheduled.items() if not backoff.is_waiting]
            for name in due:
                del self._scheduled[name]
        return due
