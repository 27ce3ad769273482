"""Ends a process in which native code holds the GIL, so that no timeout can be handled in Python."""

import faulthandler
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

# Time for a timeout to be handled in Python, before the watchdog concludes that it cannot be.
_SLACK_SECONDS = 2

# faulthandler needs no GIL, but it has one timer for the whole process.
_deadlines: list[float] = []
_lock = threading.Lock()


@contextmanager
def exit_if_longer_than(seconds: float) -> Iterator[None]:
    """The stack of every thread goes to standard error first."""
    deadline = time.monotonic() + seconds + _SLACK_SECONDS
    with _lock:
        _deadlines.append(deadline)
        _set_timer()
    try:
        yield
    finally:
        with _lock:
            _deadlines.remove(deadline)
            _set_timer()


def _set_timer() -> None:
    if _deadlines:
        faulthandler.dump_traceback_later(max(0.1, min(_deadlines) - time.monotonic()), file=2, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()
