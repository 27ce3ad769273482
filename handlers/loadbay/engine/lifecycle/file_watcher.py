"""Notices that a model's files have changed, and have then stopped changing."""

import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from loadbay.checks.model_files import Snapshot, snapshot_for_retry, take_snapshot
from loadbay.config import ModelSpec
from loadbay.files.stamps import stamp
from loadbay.files.watching.polling import Watch

# So an idle worker costs the same with any number of models, and it takes longer to go round more of them.
_FILES_PER_LOOK = 20


class _ModelWatch(Watch[Snapshot]):
    def __init__(self, spec: ModelSpec, files: Snapshot, has_failed: bool, marks: list[Path]) -> None:
        take = snapshot_for_retry if has_failed else take_snapshot
        super().__init__(files, lambda last: last if last.is_current() else take(spec, marks))
        self._spec, self._tried, self._has_failed = spec, files, has_failed

    def needs_a_load(self) -> bool:
        if not self.poll():
            return False
        tried, self._tried = self._tried, self.state
        may_be_fixed = self._has_failed and self.state.stamps != tried.stamps
        return may_be_fixed or self.state.is_replacement_of(tried, self._spec)


class FileWatcher:
    def __init__(self) -> None:
        self._watches: dict[str, _ModelWatch] = {}
        self._round: deque[str] = deque()
        self._urgent: set[str] = set()
        self._lock = threading.Lock()

    def watch(self, spec: ModelSpec, files: Snapshot, *, failed: bool, mark: Path | None = None) -> None:
        """After a failure, any change may be the fix: also to the class's source, or to its crash mark."""
        if mark:
            files = replace(files, stamps={**files.stamps, str(mark): stamp(mark)})
        with self._lock:
            self._watches[spec.name] = _ModelWatch(spec, files, failed, [mark] if mark else [])

    def forget(self, name: str) -> None:
        with self._lock:
            self._watches.pop(name, None)

    def look_soon(self, name: str) -> None:
        """The model need not wait for its turn."""
        with self._lock:
            self._urgent.add(name)

    def take_changed(self) -> Iterator[str]:
        """Look at some of the models. Call it from one thread, several times a second."""
        for name, watch in self._next_watches().items():
            if watch.needs_a_load():
                yield name
            elif watch.is_pending:
                self.look_soon(name)

    def _next_watches(self) -> dict[str, _ModelWatch]:
        with self._lock:
            names, self._urgent = self._urgent, set()
            self._round = self._round or deque(self._watches)
            files = 0
            while self._round and files < _FILES_PER_LOOK:
                name = self._round.popleft()
                if name in self._watches:
                    names.add(name)
                    files += max(1, len(self._watches[name].state))
            return {name: self._watches[name] for name in names if name in self._watches}
