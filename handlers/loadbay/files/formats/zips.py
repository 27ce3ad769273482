"""Opens a model's zip within limits on the size of its directory, and checks its CRCs."""

import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO, cast

# All that `zipfile` raises for damaged bytes. An `OSError` is a seek to an offset that cannot exist.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError, OSError)

MAX_ENTRIES = 100_000
MAX_DIRECTORY_BYTES = 16 << 20

DIRECTORY = "(central directory)"
_ENCRYPTED = 0x1


class OverLimit(Exception):
    """A header is larger than we read. The text completes "The file ..."."""


def open_zip(file: BinaryIO) -> zipfile.ZipFile:
    # `zipfile` has no public way to learn a directory's size short of parsing all of it.
    internals = cast(Any, zipfile)
    if end := internals._EndRecData(file):
        if (entries := end[internals._ECD_ENTRIES_TOTAL]) > MAX_ENTRIES:
            raise OverLimit(f"lists {entries:,} zip entries, and the limit is {MAX_ENTRIES:,}")
        if end[internals._ECD_SIZE] > MAX_DIRECTORY_BYTES:
            raise OverLimit(f"has a zip directory over the limit of {MAX_DIRECTORY_BYTES >> 20} MiB")
    return zipfile.ZipFile(file)


def damaged_record(path: Path) -> str | None:
    """The name of the first record that cannot be read or does not match its CRC.

    None for a sound zip, and for a file that is no zip, as one that is cut short no longer is. If the list of
    records is itself damaged, the answer is `DIRECTORY`. One over a limit is left to whoever reads the file.
    """
    if not path.is_file():
        return None
    with path.open("rb") as file:
        try:
            if file.read(2) != b"PK" or not zipfile.is_zipfile(file):
                return None
            archive = open_zip(file)
        except OverLimit:
            return None
        except ZIP_ERRORS:
            return DIRECTORY
        # torch can be told to write no CRCs, and then stores 0 in their place.
        for record in archive.infolist():
            if record.CRC and not record.flag_bits & _ENCRYPTED and not _matches_crc(archive, record):
                return record.filename or DIRECTORY
    return None


def _matches_crc(archive: zipfile.ZipFile, record: zipfile.ZipInfo) -> bool:
    try:
        with archive.open(record) as content:
            while content.read(1 << 20):  # `zipfile` compares the CRC when it reaches the end.
                pass
    except MemoryError:
        raise
    except Exception:  # Each decompressor has an error of its own, and not every Python has them all.
        return False
    return True
