"""Keeps workers from using a backend for a while, after a crash that was the host's fault.

Neuron's runtime aborts a process that finds the cores busy. That is no fault of a model, so it leaves no
crash mark. But a fresh worker that tried at once would die too.
"""

import math
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import orjson

from loadbay.failures import Failure
from loadbay.host.backoff import Backoff
from loadbay.host.state_dir import make_private, write_whole

_FIRST_SECONDS, _LONGEST_SECONDS = 30, 300


class BackendPauses:
    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._working: set[str] = set()

    def begin(self, backend: str, failure: Failure, died: float) -> None:
        """Each abort in a row brings a longer pause."""
        aborts = 0
        with suppress(OSError, ValueError, KeyError, TypeError):
            aborts = int(orjson.loads(self._file(backend).read_bytes())["aborts"])
        until = died + Backoff(_FIRST_SECONDS, _LONGEST_SECONDS, failures=aborts).failed()
        make_private(self._state_dir, "paused")
        facts = {"aborts": aborts + 1, "until": until, "failure": failure.to_dict()}
        write_whole(self._file(backend), orjson.dumps(facts))

    def obstacle(self, backend: str) -> Failure | None:
        """Why this worker must not load that backend's models yet."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            facts = orjson.loads(self._file(backend).read_bytes())
            left = math.ceil(facts["until"] - time.time())
            if backend not in self._working and 0 < left <= _LONGEST_SECONDS:
                failure = Failure.from_dict(facts["failure"])
                again = f"It is tried again after {left} s, or when you delete {self._file(backend)}"
                details = {**failure.details, "wait_seconds": left}
                return replace(failure, hint=f"{failure.hint} {again}", retryable=True, details=details)
        return None

    def end(self, backend: str) -> None:
        """A model has loaded, so this worker has the backend's devices, and keeps them until it exits."""
        if backend not in self._working:
            self._working.add(backend)
            with suppress(OSError):
                self._file(backend).unlink()

    def _file(self, backend: str) -> Path:
        return self._state_dir / "paused" / f"{backend}.json"
