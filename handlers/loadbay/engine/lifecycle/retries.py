"""Decides when a load that failed is tried again, though nothing of the model has changed."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from loadbay.failures import Failure, errors
from loadbay.models.backends.registry import is_retried_once

BACKOFF_SECONDS = (1, 2, 4, 8, 16, 32)
"""After the last of these, only a request for the model brings another try, as far apart as the last."""


@dataclass(frozen=True)
class _History:
    retries: int
    had_its_one_retry: bool
    retry_at: float | None


class Retries:
    def __init__(self) -> None:
        self._histories: dict[str, _History] = {}
        self._scheduled: dict[str, float] = {}
        self._lock = threading.Lock()

    def failed(self, name: str, failures: Sequence[Failure]) -> list[Failure]:
        """Gives the failures back, no longer `retryable` where they have had their only retry."""
        with self._lock:
            last = self._histories.get(name)
            retries = last.retries + 1 if last else 0
            once = any(map(is_retried_once, failures))
            if last and last.had_its_one_retry:
                failures = [replace(f, retryable=False) if is_retried_once(f) else f for f in failures]
            delay = BACKOFF_SECONDS[min(retries, len(BACKOFF_SECONDS) - 1)]
            retry_at = time.monotonic() + delay if all(f.retryable for f in errors(failures)) else None
            self._histories[name] = _History(retries, once, retry_at)
            is_paused = any("wait_seconds" in failure.details for failure in failures)  # That ends by itself.
            self._scheduled.pop(name, None)
            if retry_at is not None and (retries < len(BACKOFF_SECONDS) or is_paused):
                self._scheduled[name] = retry_at
        return list(failures)

    def forget(self, name: str) -> None:
        """The model has loaded, or its files have changed."""
        with self._lock:
            self._histories.pop(name, None)
            self._scheduled.pop(name, None)

    def requested(self, name: str) -> None:
        with self._lock:
            if (history := self._histories.get(name)) and history.retry_at is not None:
                self._scheduled[name] = history.retry_at

    def take_due(self) -> list[str]:
        with self._lock:
            now = time.monotonic()
            due = [name for name, at in self._scheduled.items() if at <= now]
            for name in due:
                del self._scheduled[name]
        return due
