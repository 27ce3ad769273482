"""Finds changes by polling, which also works on network file systems and through links that move."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from loadbay.failures import traceback_text

log = logging.getLogger("loadbay")

State = TypeVar("State")


class Poller:
    def __init__(self) -> None:
        self.stopped = threading.Event()

    def every(self, seconds: float, name: str, *checks: Callable[[], object]) -> None:
        """Start a thread that runs these in turn until `stopped` is set. An error is only logged."""

        def run() -> None:
            while not self.stopped.wait(seconds):
                for check in checks:
                    try:
                        check()
                    except Exception as error:
                        log.error("loadbay: the %s thread had an error%s", name, traceback_text(error))

        threading.Thread(target=run, name=f"loadbay-{name}", daemon=True).start()


class Watch(Generic[State]):
    """Tells when files have changed, and have then stayed the same from one poll to the next."""

    def __init__(self, state: State, look: Callable[[State], State]) -> None:
        """`look` is given the files' last known state, such as a stamp, and gives their present one."""
        self.state, self._look = state, look
        self.changed_at = 0.0
        self.is_pending = False
        """A change has been seen, and `poll` has yet to report it."""

    def poll(self) -> bool:
        state = self._look(self.state)
        if state != self.state:
            self.state, self.changed_at, self.is_pending = state, time.monotonic(), True
            return False
        has_settled, self.is_pending = self.is_pending, False
        return has_settled
