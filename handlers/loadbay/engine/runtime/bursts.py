"""Answers that become known at the same moment, and so can share their system calls."""

import threading
from collections.abc import Callable


class _Burst(threading.local):
    """A block in which this thread only hands over answers, and runs no model."""

    _is_open = False

    def __enter__(self) -> None:
        self._deferred: dict[Callable[[], None], None] = {}
        self._known: dict[Callable[[], bool], bool] = {}
        self._is_open = True

    def __exit__(self, *_: object) -> None:
        self._is_open = False
        self._known.clear()
        while self._deferred:
            self._deferred.popitem()[0]()

    def at_end(self, callback: Callable[[], None]) -> None:
        """Call it once at the block's end, or now if there is no block."""
        if self._is_open:
            self._deferred[callback] = None
        else:
            callback()

    def ask_once(self, question: Callable[[], bool]) -> bool:
        if not self._is_open:
            return question()
        if question not in self._known:
            self._known[question] = question()
        return self._known[question]


burst = _Burst()
