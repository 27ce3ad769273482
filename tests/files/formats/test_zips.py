import random
import zipfile

import pytest

from loadbay.files.formats import zips
from loadbay.files.formats.zips import DIRECTORY, damaged_record

RECORDS = {name: random.Random(name).randbytes(300) for name in ("first", "second")}
METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]


def write_zip(path, method=zipfile.ZIP_STORED, crcs=True):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in RECORDS.items():
            archive.writestr(name, content)
            if not crcs:
                archive.getinfo(name).CRC = 0
    return path


def damage(path, record):
    with zipfile.ZipFile(path) as archive:
        start = archive.getinfo(record).header_offset + 100
    data = bytearray(path.read_bytes())
    data[start : start + 16] = bytes(16)
    path.write_bytes(data)


@pytest.mark.parametrize("method", METHODS)
def test_first_damaged_record_is_named(tmp_path, method):
    path = write_zip(tmp_path / "model.pt", method)
    assert damaged_record(path) is None
    damage(path, "second")
    assert damaged_record(path) == "second"
    damage(path, "first")
    assert damaged_record(path) == "first"


def test_records_without_a_crc_are_skipped(tmp_path):
    assert damaged_record(write_zip(tmp_path / "model.pt", crcs=False)) is None


def test_what_is_no_zip_has_no_damaged_record(tmp_path):
    (tmp_path / "model.onnx").write_bytes(RECORDS["first"])
    assert damaged_record(tmp_path / "model.onnx") is None
    assert damaged_record(tmp_path) is None


def test_directory_over_the_limit_is_not_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(zips, "MAX_ENTRIES", 1)
    damage(path := write_zip(tmp_path / "model.pt"), "first")
    assert damaged_record(path) is None


@pytest.mark.parametrize("method", METHODS)
def test_no_changed_byte_raises(tmp_path, method):
    path = write_zip(tmp_path / "model.pt", method)
    sound, rng = path.read_bytes(), random.Random(0)
    answers = set()
    for position in range(len(sound)):
        data = bytearray(sound)
        data[position] ^= rng.randrange(1, 256)
        path.write_bytes(data)
        answers.add(damaged_record(path))
    assert {"first", "second", DIRECTORY} <= answers
