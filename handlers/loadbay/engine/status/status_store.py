"""Where each worker posts its state, so that any one of them, or a health probe, can report on all.

A worker's file is a snapshot on one line, then a line for each change of one model. What changes with
every request is in a file beside it, which health probes need not read.
"""

import logging
import os
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import orjson

from loadbay.api.report import Report, merge
from loadbay.files.stamps import stamp
from loadbay.host.state_dir import default_state_dir, hold, is_held, make_private, write_whole
from loadbay.host.versions import reported_versions

log = logging.getLogger("loadbay")


class StatusStore:
    """One worker's state files. Its peers are the workers of one `archive` under one `server`."""

    def __init__(self, state_dir: Path, archive: str, server: str) -> None:
        self._state_dir, self.archive = state_dir, archive
        self._id = uuid.uuid4().hex
        self._identity = {
            "archive": archive,
            "server": server,
            "pid": os.getpid(),
            "versions": reported_versions(),
        }
        self._latest: dict[str, Any] = {}
        self._is_peer: dict[str, bool] = {self._id: False}
        """By worker id. A worker never changes its archive or server, so its file is read once."""
        self._mark: IO[bytes] | None = None
        self._amendments = 0
        self._is_unwritable = self._has_left = False
        self._lock = threading.RLock()

    def post(self, snapshot: dict[str, Any]) -> None:
        self._latest, self._amendments = self._identity | snapshot, 0
        try:
            folder = make_private(self._state_dir, "workers")
            if not (folder / f"{self._id}.live").exists():  # also after a cleaner has swept the folder
                self._unlock()
                self._mark = hold(folder / f"{self._id}.live")
            write_whole(folder / f"{self._id}.jsonl", orjson.dumps(self._latest) + b"\n")
            self._is_unwritable = False
        except OSError as error:
            if not self._is_unwritable:
                log.warning("loadbay: cannot write to state_dir, so others cannot see this worker: %s", error)
            self._is_unwritable = True

    def restore(self) -> None:
        """Write the files again, if they have been deleted."""
        with self._lock:
            is_lost = not all(stamp(self._file(self._id, suffix)) for suffix in ("jsonl", "live"))
            if not self._has_left and (is_lost or self._is_unwritable):
                self.post(self._latest)

    def amend(self, name: str, entry: dict[str, Any] | None) -> None:
        """None removes the model. It costs one line, until the file has as many lines as models."""
        with self._lock:
            if entry and name in self._latest["models"]:
                self._latest["models"][name] = entry
            else:  # Other threads may be reading the old mapping.
                self._latest["models"] = _without_removed(self._latest["models"] | {name: entry})
            self._amendments += 1
            if not self._has_left and (
                self._amendments > len(self._latest["models"]) or not self._append({name: entry})
            ):
                self.post(self._latest)

    def set_failures(self, failures: list[dict[str, Any]]) -> None:
        """Replace the failures of no single model."""
        with self._lock:
            self._latest["failures"] = failures
            if not self._has_left:
                self.post(self._latest)

    def has_siblings(self) -> bool | None:
        """Whether a live peer exists, or None if the state folder cannot tell."""
        if self._is_unwritable or not stamp(self._file(self._id, "jsonl")):
            return None
        return bool(self._peer_ids())

    def own_report(self) -> Report:
        """The report on this worker alone."""
        return merge([self._latest])

    def report(self) -> Report:
        """The report on this worker and its live peers."""
        return merge(sorted([self._latest, *self._peers()], key=lambda snapshot: snapshot["pid"]))

    def stamps(self) -> dict[str, object]:
        """For each live worker on the host, a value that changes when it posts. No file is read."""
        stamps: dict[str, object] = {}
        for path in self._state_dir.glob("workers/*.jsonl"):
            with suppress(OSError):
                if is_held(path.with_suffix(".live")):
                    stat = path.stat()
                    stamps[path.stem] = (stat.st_mtime_ns, stat.st_size)
        return stamps

    def share(self, activity: object) -> None:
        with suppress(OSError):  # `post` has logged it
            write_whole(self._file(self._id, "activity.json"), orjson.dumps(activity))

    def shared_by_peers(self) -> Iterator[Any]:
        return filter(None, (shared_activity(self._state_dir, worker) for worker in self._peer_ids()))

    def leave(self) -> None:
        with self._lock:
            self._has_left = True
            self._unlock()

    def _append(self, change: dict[str, Any]) -> bool:
        """False if the files must be made again. A folder that cannot be written is left to `restore`."""
        file = self._file(self._id, "jsonl")
        try:
            file.with_suffix(".live").stat()
            with file.open("r+b") as lines:  # which, unlike "ab", never makes a file with no snapshot
                lines.seek(0, os.SEEK_END)
                lines.write(orjson.dumps(change) + b"\n")
        except OSError:
            return self._is_unwritable
        return True

    def _unlock(self) -> None:
        if self._mark:
            self._mark.close()

    def _file(self, worker: str, suffix: str) -> Path:
        return self._state_dir / "workers" / f"{worker}.{suffix}"

    def _peers(self) -> list[dict[str, Any]]:
        workers = live_workers(self._state_dir)
        return [snapshot for worker, snapshot in workers if worker != self._id and self._is_alike(snapshot)]

    def _peer_ids(self) -> list[str]:
        is_peer, live = {self._id: False}, []
        for path in self._state_dir.glob("workers/*.jsonl"):
            with suppress(OSError, ValueError, TypeError, KeyError):
                known = self._is_peer.get(path.stem)
                is_peer[path.stem] = self._is_alike(_replay(path.read_bytes())) if known is None else known
                if is_peer[path.stem] and is_held(path.with_suffix(".live")):
                    live.append(path.stem)
        self._is_peer = is_peer
        return live

    def _is_alike(self, snapshot: dict[str, Any]) -> bool:
        return all(snapshot[key] == self._identity[key] for key in ("archive", "server"))


def local_reports(state_dir: Path | None = None) -> dict[str, Report]:
    """The report of each archive that has a live worker on this host, by `name/version`."""
    groups = defaultdict(list)
    for _, snapshot in live_workers(state_dir or default_state_dir()):
        groups[snapshot["archive"], snapshot["server"]].append(snapshot)
    reports: dict[str, Report] = {}
    for (archive, server), snapshots in sorted(groups.items()):
        reports[f"{archive} (server {server})" if archive in reports else archive] = merge(snapshots)
    return reports


def shared_activity(state_dir: Path, worker: str) -> Any:
    """None if the worker has not shared any."""
    with suppress(OSError, ValueError):
        return orjson.loads((state_dir / "workers" / f"{worker}.activity.json").read_bytes())
    return None


def _replay(content: bytes) -> dict[str, Any]:
    first, *amendments, _ = content.split(b"\n")  # What follows the last newline is still being written.
    snapshot: dict[str, Any] = orjson.loads(first)
    for line in amendments:
        snapshot["models"] |= orjson.loads(line)
    return snapshot | {"models": _without_removed(snapshot["models"])}


def _without_removed(models: dict[str, Any]) -> dict[str, Any]:
    return {name: entry for name, entry in models.items() if entry}


def live_workers(state_dir: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for path in sorted(state_dir.glob("workers/*.jsonl")):
        with suppress(OSError, ValueError, TypeError, KeyError):
            if is_held(path.with_suffix(".live")):
                yield path.stem, _replay(path.read_bytes())
            else:
                for suffix in (".activity.json", ".jsonl", ".live"):
                    path.with_suffix(suffix).unlink(missing_ok=True)
