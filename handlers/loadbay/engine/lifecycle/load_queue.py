"""Decides when each load starts. They run one at a time, unless one is slow or they are isolated."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable

from loadbay.engine.lifecycle.waits import Postponed, Waits
from loadbay.failures import traceback_text
from loadbay.host.processors import cpu_count

log = logging.getLogger("loadbay")

# Libraries such as transformers change the whole process while they load, so loads overlap only when they
# must. The next load waits this long for a slow one, and then only briefly for each further slow one.
SLOW_SECONDS, FURTHER_SECONDS = 3.0, 0.25
_POSTPONED_SECONDS = 0.05


class LoadQueue:
    def __init__(
        self, load: Callable[[str, float], bool], is_isolated: Callable[[str], bool], waits: Waits
    ) -> None:
        """`load` is given a name, and for how many seconds it has been postponed. It returns True for a
        failure that an overlapping load may have caused, and is then called again when none is running.
        """
        self._load, self._is_isolated, self._waits, self._cpus = load, is_isolated, waits, cpu_count()
        self._waiting: OrderedDict[str, None] = OrderedDict()
        self._running: dict[str, float] = {}
        self._postponed: dict[str, float] = {}
        """When each postponed load is due."""
        self._behind: dict[str, list[str]] = {}
        self._postponed_since: dict[str, float] = {}
        self._queued: set[str] = set()
        """All that are waiting, running, postponed or behind another."""
        self._again: set[str] = set()
        self._overlapped: set[str] = set()
        self._to_try_alone: set[str] = set()
        self._changed = threading.Condition()
        self._is_stopping = False

    def start(self) -> None:
        threading.Thread(target=self._dispatch, name="loadbay-loads", daemon=True).start()

    def put(self, names: Iterable[str], *, first: bool = False, again: bool = False) -> None:
        """With `again`, a load that is running is followed by another, since its input has changed."""
        with self._changed:
            for name in reversed(list(names)) if first else names:
                if name not in self._queued or (first and name in self._waiting):
                    self._enqueue(name, first)
                elif again and name in self._running:
                    self._again.add(name)
            self._changed.notify_all()

    def stop(self) -> None:
        """Start no more loads, and wait for the running ones."""
        with self._changed:
            self._is_stopping = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._running)

    def _enqueue(self, name: str, first: bool) -> None:
        self._queued.add(name)
        self._waiting[name] = None
        if first:
            self._waiting.move_to_end(name, last=False)

    def _dispatch(self) -> None:
        with self._changed:
            while not self._is_stopping:
                now = time.monotonic()
                for name in [name for name, due in self._postponed.items() if due <= now]:
                    del self._postponed[name]
                    self._enqueue(name, first=False)
                if self._to_try_alone and not self._queued:
                    self._enqueue(self._to_try_alone.pop(), first=False)
                if self._waiting and self._next_start(now) <= now:
                    self._start(self._waiting.popitem(last=False)[0], now)
                    continue
                times = [*self._postponed.values(), *([self._next_start(now)] if self._waiting else [])]
                self._changed.wait(min(times) - now if times else None)

    def _next_start(self, now: float) -> float:
        starts = self._running.values()
        if not starts:
            return now
        if len(starts) < self._cpus and self._is_isolated(next(iter(self._waiting))):
            return now
        return max(min(starts) + SLOW_SECONDS, max(starts) + FURTHER_SECONDS)

    def _start(self, name: str, now: float) -> None:
        try:
            threading.Thread(target=self._run, args=[name], name="loadbay-loader", daemon=True).start()
        except RuntimeError as error:  # The process has as many threads as it may.
            log.warning("loadbay: the load of %s waits: %s", name, error)
            self._postponed[name] = now + SLOW_SECONDS
            return
        self._to_try_alone.discard(name)
        self._running[name] = now
        in_worker = [one for one in self._running if not self._is_isolated(one)]
        if len(in_worker) > 1:
            self._overlapped.update(in_worker)

    def _run(self, name: str) -> None:
        started = time.monotonic()
        since, postponed, may_be_from_overlap = self._postponed_since.pop(name, started), None, False
        try:
            may_be_from_overlap = self._load(name, started - since)
        except Postponed as reason:
            postponed = reason
        except BaseException as error:
            log.error("loadbay: the load of %s could not be reported%s", name, traceback_text(error))
        if postponed:
            self._waits.note(name, postponed.reason)
        else:
            self._waits.end(name)
        with self._changed:
            del self._running[name]
            if postponed:
                self._postponed_since[name] = since
                self._postpone(name, postponed.behind, waited=started - since)
            else:
                self._finish(name, may_be_from_overlap)
            self._overlapped.discard(name)
            self._again.discard(name)
            self._changed.notify_all()

    def _postpone(self, name: str, behind: str | None, waited: float) -> None:
        if behind and behind in self._queued:
            self._behind.setdefault(behind, []).append(name)
        else:
            self._postponed[name] = time.monotonic() + _POSTPONED_SECONDS * min(1 + waited, 10)

    def _finish(self, name: str, may_be_from_overlap: bool) -> None:
        self._queued.remove(name)
        if name in self._again:
            self._enqueue(name, first=False)
        elif may_be_from_overlap and name in self._overlapped:
            self._to_try_alone.add(name)
        for pipeline in self._behind.pop(name, ()):
            self._enqueue(pipeline, first=True)
