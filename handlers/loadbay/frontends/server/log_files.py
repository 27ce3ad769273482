"""Appends to a log file whose size is bounded."""

import logging
from contextlib import closing
from functools import lru_cache
from logging.handlers import RotatingFileHandler
from pathlib import Path

_FILE_BYTES, _OLD_FILES = 100 << 20, 5


def append(file: Path, lines: bytes) -> None:
    """The file is opened each time, so a tool may move it away. A full one becomes NAME.1, and so on."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as log_file:
            log_file.write(lines)
            is_full = log_file.tell() > _FILE_BYTES
        if is_full:
            with closing(RotatingFileHandler(file, backupCount=_OLD_FILES, delay=True)) as handler:
                handler.doRollover()
    except OSError as error:
        warn_once(f"loadbay: lines are being lost, since {file} cannot be written: {error.strerror}")


@lru_cache(8)
def warn_once(message: str) -> None:
    logging.getLogger("loadbay").warning("%s", message)
