"""Why a load cannot start yet, and when the report says so."""

import threading
import time

from loadbay.engine.lifecycle.store import ModelStore, WaitReason

# A load for a request is reported only after this long, so that readiness does not flap with each cold one.
QUIET_SECONDS = 1


class Postponed(Exception):
    """The load is tried again soon, or after the load of the model `behind`."""

    def __init__(self, reason: WaitReason, behind: str | None = None) -> None:
        self.reason, self.behind = reason, behind


class Waits:
    def __init__(self, store: ModelStore) -> None:
        self._store = store
        self._waits: dict[str, tuple[float, WaitReason]] = {}
        self._lock = threading.Lock()

    def note(self, name: str, reason: WaitReason) -> None:
        with self._lock:
            since = self._waits[name][0] if name in self._waits else time.monotonic()
            self._waits[name] = (since, reason)

    def end(self, name: str) -> None:
        with self._lock:
            if self._waits.pop(name, None):
                self._store.annotate(name, waiting_for=None)

    def report(self) -> None:
        with self._lock:
            for name, (since, reason) in self._waits.items():
                if time.monotonic() - since >= QUIET_SECONDS:
                    self._store.annotate(name, waiting_for=reason)
