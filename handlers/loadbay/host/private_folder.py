"""A temp folder that is removed even if its process is killed, as TorchServe's workers are."""

import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from loadbay.host.state_dir import hold, is_held, make_private

_SECONDS_TO_LOCK = 10


@contextmanager
def private_folder() -> Iterator[Path]:
    parent = make_private(Path(tempfile.gettempdir(), f"loadbay-{os.getuid()}"), "unpacked")
    for lock in parent.glob("*.lock"):
        with suppress(OSError):
            if time.time() - lock.stat().st_mtime > _SECONDS_TO_LOCK and not is_held(lock):
                _remove(lock.with_suffix(""))
    folder = parent.resolve() / uuid.uuid4().hex
    with hold(folder.with_suffix(".lock")):
        try:
            folder.mkdir(mode=0o700)
            yield folder
        finally:
            _remove(folder)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.with_suffix(".lock").unlink(missing_ok=True)
