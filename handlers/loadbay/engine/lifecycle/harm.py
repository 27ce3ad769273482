"""What becomes of a model that has harmed the process it ran in."""

import time
from dataclasses import replace
from pathlib import Path

from loadbay.config import ModelSpec
from loadbay.failures import Failure
from loadbay.models.backends.registry import backend_for

RESTART_SECONDS = (0, 0.5, 1, 2, 4, 8)
_HEALTHY_SECONDS = 60


def may_be_isolated(spec: ModelSpec) -> bool:
    return spec.isolate is not False and not backend_for(spec).isolation_obstacle(spec)


def is_to_be_isolated(spec: ModelSpec, harm: Failure | None) -> bool:
    return bool(spec.wants_process or harm) and may_be_isolated(spec)


def as_warning(spec: ModelSpec, harm: Failure, file: Path) -> Failure:
    """For the report of a model that serves on."""
    if spec.wants_process:
        outcome = f"To clear this warning, delete {file}"
    elif may_be_isolated(spec):
        outcome = f"It runs in a process of its own until its files or entry change, or you delete {file}"
    else:
        reason = backend_for(spec).isolation_obstacle(spec) or "it has `isolate: false`"
        outcome = f"It stays in the worker, since {reason}. To clear this warning, delete {file}"
    hint = " ".join(filter(None, [harm.hint, outcome]))
    return replace(harm, severity="warning", model=spec.name, where=spec.where(), hint=hint)


class RestartBackoff:
    """Each restart of an isolated model that soon follows another waits longer."""

    def __init__(self) -> None:
        self._restarts: dict[str, tuple[int, float]] = {}

    def ended(self, name: str) -> None:
        now = time.monotonic()
        count, last = self._restarts.get(name, (0, now))
        count = 0 if now - last > _HEALTHY_SECONDS else count
        self._restarts[name] = (count + 1, now + RESTART_SECONDS[min(count, len(RESTART_SECONDS) - 1)])

    def is_waiting(self, name: str) -> bool:
        return name in self._restarts and time.monotonic() < self._restarts[name][1]
