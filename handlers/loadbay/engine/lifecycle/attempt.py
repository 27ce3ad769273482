"""One try at loading one model, on a thread that can be left behind if it hangs."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from loadbay.config import ModelSpec
from loadbay.engine.crash.crash_report import timed_out
from loadbay.engine.lifecycle.classes import line_that_raised
from loadbay.engine.lifecycle.replicas import OnStage, Replicas
from loadbay.engine.runtime.interruption import interrupt, stack_of
from loadbay.engine.runtime.reclaim import reclaim
from loadbay.engine.runtime.torch_defaults import NeedsOwnProcess
from loadbay.failures import Failure, Kind, Stage, diagnose, traceback_text
from loadbay.host.telemetry.progress import on_progress
from loadbay.models.backends.registry import explained

log = logging.getLogger("loadbay")

_BEAT_SECONDS = 0.2


Load = Callable[[OnStage, float], Replicas]
"""Takes a listener for its stages, and the time by which it must end."""


class Attempt(threading.Thread):
    def __init__(self, spec: ModelSpec, load: Load) -> None:
        super().__init__(name=f"loadbay-{spec.name}", daemon=True)
        self._spec, self._load = spec, load
        self._progress: dict[str, int] = {}
        self._stage: Stage = "load"
        self._outcome: Replicas | BaseException | None = None
        self.has_timed_out = False

    def run(self) -> None:
        on_progress.set(self._advance)
        deadline = time.monotonic() + self._spec.load_timeout
        try:
            self._outcome = self._load(self._enter, deadline)
        except BaseException as error:  # SystemExit too: DeepSpeed and argparse raise it
            self._outcome = error

    def outcome(
        self, beat: Callable[[Mapping[str, int]], None], output: Callable[[], str]
    ) -> Replicas | list[Failure]:
        """Run the attempt to its end or its timeout. `beat` is given its progress several times a second."""
        deadline = time.monotonic() + self._spec.load_timeout
        self.start()
        while True:
            self.join(max(0, min(deadline - time.monotonic(), _BEAT_SECONDS)))
            is_over = not self.is_alive() or time.monotonic() >= deadline
            beat(self._progress)
            if is_over:
                break
        outcome, self._outcome = self._outcome, None
        if outcome is None:
            self.has_timed_out = True
            if self.ident and (stack := stack_of(self.ident)):
                log.error("loadbay: %s timed out here:\n%s", self._spec.name, stack)
                interrupt(self.ident, SystemExit)
            failure = timed_out(self._spec.load_timeout, self._progress.get("waiting_for_rank", 0))
            return [replace(failure, stage=self._stage)]
        if isinstance(outcome, NeedsOwnProcess):
            raise outcome
        if isinstance(outcome, BaseException):
            return failures_of(outcome, self._spec, self._stage, output())
        return outcome

    def clean_up_after(self, release: Callable[[], None]) -> None:
        """Release all that a timed-out attempt holds, once its thread has ended."""

        def wait() -> None:
            self.join()
            if self._outcome and not isinstance(self._outcome, BaseException):
                self._outcome.close()
            self._outcome = None
            release()
            reclaim()

        threading.Thread(target=wait, name=f"{self.name}-cleanup", daemon=True).start()

    def _enter(self, stage: Stage) -> None:
        self._stage = stage

    def _advance(self, counts: Mapping[str, int | None]) -> None:
        self._progress = {name: n for name, n in {**self._progress, **counts}.items() if n is not None}


def failures_of(error: BaseException, spec: ModelSpec, stage: Stage, output: str) -> list[Failure]:
    """Names what a load raised. `output` is what native code printed meanwhile."""
    log.error("loadbay: %s failed at its %s%s", spec.name, stage, traceback_text(error))
    failures = [replace(explained(failure), stage=stage) for failure in diagnose(error, output)]
    if line := line_that_raised(error, spec):
        hint = f"See {line}. The traceback is in the server's log."
        return [replace(f, hint=hint) if f.kind is Kind.UNKNOWN else f for f in failures]
    return failures
