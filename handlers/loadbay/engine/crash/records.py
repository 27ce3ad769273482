"""The files in `STATE_DIR/loading` that say what each worker is doing."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from loadbay.host.state_dir import is_held


class LoadRecord(BaseModel, frozen=True):
    """A load in progress."""

    format: int = 1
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


@dataclass(frozen=True)
class WorkerFiles:
    folder: Path
    id: str

    def _file(self, suffix: str) -> Path:
        return self.folder / f"{self.id}.{suffix}"

    @property
    def live(self) -> Path:
        """Locked for as long as the worker lives. Its time is the worker's last sign of life."""
        return self._file("live")

    @property
    def calls(self) -> Path:
        return self._file("calls")

    @property
    def output(self) -> Path:
        """What native code printed during loads, and the stacks of a fatal signal."""
        return self._file("out")

    @property
    def ending(self) -> Path:
        """Written by the death monitor."""
        return self._file("verdict")

    @property
    def terminated(self) -> Path:
        """Not empty once the worker has received SIGTERM."""
        return self._file("terminated")

    def record(self, number: int) -> Path:
        return self._file(f"{number}.json")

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
