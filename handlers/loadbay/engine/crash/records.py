"""The files in `STATE_DIR/loading` that say what each worker is doing."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from loadbay.host.state_dir import is_held


class LoadRecord(BaseModel, frozen=True):
    """A load in progress."""

    mark: str
    """The name of the file that will mark this model, if the load kills the worker."""
    load_timeout: float
    response_timeout: float
    rank: int = 0
    proven: bool = False
    """This worker has loaded the very same model before."""
    excludes: frozenset[str] = frozenset()
    """No two loads on a host that share one of these may overlap."""
    isolated: bool = False
    """It runs in a child process, so it cannot kill the worker."""
    alone: bool = False
    """No other load of its worker may overlap it."""
    reserved: dict[str, int] = {}
    """The bytes that it is about to take, by device."""


class WorkerFiles:
    def __init__(self, folder: Path, id_: str) -> None:
        self.folder, self.id = folder, id_
        self.live = folder / f"{id_}.live"
        """Locked for as long as the worker lives. Its time is the worker's last sign of life."""
        self.calls = folder / f"{id_}.calls"
        self.output = folder / f"{id_}.out"
        """What native code printed during loads, and the stacks of a fatal signal."""
        self.ending = folder / f"{id_}.verdict"
        """Written by the death monitor."""
        self.terminated = folder / f"{id_}.terminated"
        """Not empty once the worker has received SIGTERM."""

    def record(self, number: int) -> Path:
        return self.folder / f"{self.id}.{number}.json"

    def is_alive(self) -> bool:
        """The death monitor shares the lock, so a worker counts as alive until its ending is written."""
        return is_held(self.live) and not self.ending.exists()

    def remove(self) -> None:
        with suppress(OSError):
            for path in self.folder.glob(f"{self.id}.*"):
                path.unlink(missing_ok=True)


def workers(folder: Path) -> Iterator[tuple[WorkerFiles, list[LoadRecord]]]:
    """Each worker that has files here, dead or alive, and its loads."""
    names = defaultdict(list)
    for name in os.listdir(folder):  # noqa: PTH208
        if "." in name:
            names[name.partition(".")[0]].append(name)
    for worker, own in names.items():
        loads = []
        for name in own:
            if name.endswith(".json"):
                # It has just ended, or was cut short by a power failure.
                with suppress(OSError, ValueError):
                    loads.append(LoadRecord.model_validate_json((folder / name).read_bytes()))
        yield WorkerFiles(folder, worker), loads
