"""A bounded folder of downloads, which a host's workers share.

Each download is a folder, which gets its name only once it is whole. Beside it, `KEY.size` holds the bytes
that it takes or has reserved. Its users keep a shared lock on that file, and touch it at each use.
"""

import fcntl
import os
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from loadbay.failures import Failure, Kind, LoadError, human_bytes
from loadbay.host.cache_dir import cache_dir
from loadbay.host.state_dir import hold, write_whole

ON_HUB = "hub"
"""In place of a download's key, for a name that the Hugging Face hub has served."""
_POLL_SECONDS = 0.05

Fill = Callable[[Path, Callable[[int], None]], None]
"""Takes an empty folder, and a function that reserves room for that many bytes in all."""


class DownloadCache:
    def __init__(self, limit: int) -> None:
        self._folder, self.limit = cache_dir("downloads"), limit

    def folder_of(self, key: str) -> Path:
        return self._folder / key

    def last_good(self, source: str) -> str | None:
        """The key that was last set for this source. Its download may have gone since."""
        with suppress(OSError):
            return (self._folder / f"{source}.good").read_text() or None
        return None

    def set_last_good(self, source: str, key: str) -> None:
        with suppress(OSError):  # A full disk must not keep a whole download from being used.
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_whole(self._folder / f"{source}.good", key.encode())

    def keep_if_there(self, key: str, held: ExitStack) -> bool:
        """Whether the cache has this download, which then stays until `held` closes."""
        with suppress(OSError):
            self._keep(key, held)
            return self.folder_of(key).is_dir()
        return False

    def get(self, key: str, fill: Fill, on_wait: Callable[[], None], held: ExitStack) -> Path:
        """The download's folder, which stays until `held` closes. Only one process fills it."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._keep(key, held)
        folder = self.folder_of(key)
        with (self._folder / f"{key}.turn").open("ab") as lock:
            while not folder.is_dir() and not _try_lock(lock):
                on_wait()
                time.sleep(_POLL_SECONDS)
            if not folder.is_dir():
                self._fill(key, fill)
        return folder

    def _keep(self, key: str, held: ExitStack) -> None:
        size_file = self._folder / f"{key}.size"
        fcntl.flock(held.enter_context(size_file.open("ab")), fcntl.LOCK_SH)
        with suppress(OSError):
            os.utime(size_file)

    def _fill(self, key: str, fill: Fill) -> None:
        self._remove(key)
        part = self._folder / f"{key}.part"
        part.mkdir()
        try:
            fill(part, lambda size: self._reserve(key, size))
            self._reserve(key, sum(file.stat().st_size for file in part.rglob("*") if file.is_file()))
            part.rename(self.folder_of(key))
        except BaseException:
            self._remove(key)
            raise

    def _reserve(self, key: str, size: int) -> None:
        """Removes the downloads that nothing uses, the least recently used first."""
        if size > self.limit:
            raise self._no_room(f"It takes {human_bytes(size)} or more", retryable=False)
        with hold(self._folder / "lock"), ExitStack() as locks:
            others = sorted(self._folder.glob("*.size"), key=os.path.getmtime)
            sizes = {file: int(file.read_text() or 0) for file in others if file.stem != key}
            excess, unused = sum(sizes.values()) + size - self.limit, []
            for file in filter(sizes.get, sizes):
                if excess > 0 and _try_lock(locks.enter_context(file.open("ab"))):
                    unused.append(file.stem)
                    excess -= sizes[file]
            if excess > 0:
                raise self._no_room(f"It takes {human_bytes(size)} beside those in use", retryable=True)
            for other in unused:
                self._remove(other)
            (self._folder / f"{key}.size").write_text(str(size))

    def _remove(self, key: str) -> None:
        part = self._folder / f"{key}.part"
        shutil.rmtree(part, ignore_errors=True)
        with suppress(FileNotFoundError):  # It loses its name first, so that no half of it is ever used.
            shutil.rmtree(self.folder_of(key).rename(part), ignore_errors=True)
        os.truncate(self._folder / f"{key}.size", 0)

    def _no_room(self, need: str, *, retryable: bool) -> LoadError:
        message = f"The download does not fit. {need}, and `cache_size` is {human_bytes(self.limit)}."
        return LoadError(
            Failure(Kind.DISK_FULL, message, hint="Raise `loadbay.cache_size`.", retryable=retryable)
        )


def _try_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
