"""How long to wait before trying again, when something keeps failing."""

import math
import time
from dataclasses import dataclass


@dataclass
class Backoff:
    """Counts one thing's failures in a row. The wait doubles with each, from `first` to `longest` seconds."""

    first: float
    longest: float
    immediate_retries: int = 0
    """How many failures bring no wait at all."""
    healthy_seconds: float = math.inf
    """A try that lasts this long before it fails starts the count again."""
    failures: int = 0
    retry_at: float = 0
    """A time of `time.monotonic`."""

    def failed(self) -> float:
        """Count a failure, and give the seconds to wait."""
        now = time.monotonic()
        if now - self.retry_at > self.healthy_seconds:
            self.failures = 0
        doublings = min(self.failures - self.immediate_retries, 64)
        seconds = min(self.first * 2.0**doublings, self.longest) if doublings >= 0 else 0
        self.failures += 1
        self.retry_at = now + seconds
        return seconds

    @property
    def is_waiting(self) -> bool:
        return time.monotonic() < self.retry_at
