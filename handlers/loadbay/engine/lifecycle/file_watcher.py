"""Notices that a model's files have changed, and have then stopped changing."""

import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from loadbay.checks.model_files import Snapshot, snapshot_for_retry, take_snapshot
from loadbay.config import ModelSpec
from loadbay.files.stamps import stamp

# So an idle worker costs the same with any number of models, and it takes longer to go round more of them.
_FILES_PER_LOOK = 20


@dataclass
class _Watch:
    spec: ModelSpec
    tried: Snapshot
    """The files as the last load found them."""
    failed: bool
    mark: Path | None
    latest: Snapshot = field(init=False)

    def __post_init__(self) -> None:
        self.latest = self.tried

    def refresh(self) -> None:
        take = snapshot_for_retry if self.failed else take_snapshot
        self.latest = take(self.spec, [self.mark] if self.mark else [])


class FileWatcher:
    def __init__(self) -> None:
        self._watches: dict[str, _Watch] = {}
        self._round: deque[str] = deque()
        self._urgent: set[str] = set()
        self._changing: set[str] = set()
        self._lock = threading.Lock()

    def watch_loaded(self, spec: ModelSpec, files: Snapshot) -> None:
        with self._lock:
            self._watches[spec.name] = _Watch(spec, files, failed=False, mark=None)

    def watch_failed(self, spec: ModelSpec, files: Snapshot, mark: Path | None = None) -> None:
        """Any change may be the fix: also one to the class's source, or the removal of its crash mark."""
        if mark:
            files = replace(files, stamps={**files.stamps, str(mark): stamp(mark)})
        with self._lock:
            self._watches[spec.name] = _Watch(spec, files, failed=True, mark=mark)

    def forget(self, name: str) -> None:
        with self._lock:
            self._watches.pop(name, None)

    def look_soon(self, name: str) -> None:
        """For a model that has a request: it need not wait for its turn."""
        with self._lock:
            self._urgent.add(name)

    def take_changed(self) -> Iterator[str]:
        """Look at some of the models. Call it from one thread, several times a second."""
        for name, watch in self._next_watches().items():
            if not watch.latest.is_current():
                watch.refresh()
                self._changing.add(name)
            elif name in self._changing:
                self._changing.remove(name)
                tried, watch.tried = watch.tried, watch.latest
                is_different = watch.failed and watch.latest.stamps != tried.stamps
                if is_different or watch.latest.is_replacement_of(tried, watch.spec):
                    yield name

    def _next_watches(self) -> dict[str, _Watch]:
        with self._lock:
            names, self._urgent = self._urgent | self._changing, set()
            self._round = self._round or deque(self._watches)
            files = 0
            while self._round and files < _FILES_PER_LOOK:
                names.add(name := self._round.popleft())
                files += max(1, len(watch.latest)) if (watch := self._watches.get(name)) else 0
            return {name: self._watches[name] for name in names if name in self._watches}
