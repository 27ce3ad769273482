import hashlib
import os
import time

import pytest

from loadbay.files import file_id as module
from loadbay.files.file_id import file_id


@pytest.fixture
def reads(monkeypatch):
    paths, read = [], module._read
    monkeypatch.setattr(module, "_read", lambda path: paths.append(path) or read(path))
    return paths


def settled(path, content):
    path.write_bytes(content)
    time.sleep(0.05)
    return path


def in_a_new_worker(path):
    module._remembered.cache_clear()
    return file_id(path).sha256


def test_a_host_reads_each_version_of_a_file_once(tmp_path, reads):
    first, second = bytes(1 << 20), bytes(1 << 19) + b"\1" + bytes((1 << 19) - 1)
    path = settled(tmp_path / "weights", first)
    assert [in_a_new_worker(path) for _ in range(2)] == [hashlib.sha256(first).hexdigest()] * 2
    assert len(reads) == 1
    before = path.stat()
    path.write_bytes(second)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` does
    assert file_id(path).sha256 == hashlib.sha256(second).hexdigest()


@pytest.mark.parametrize("damage", [b"", b"[[1, 2", b"[1, 2]", b"{}", b"\xff"])
def test_a_damaged_record_is_made_again(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("LOADBAY_CACHE_DIR", str(tmp_path / "cache"))
    right = in_a_new_worker(path := settled(tmp_path / "weights", bytes(1 << 20)))
    [record] = (tmp_path / "cache/files").iterdir()
    record.write_bytes(damage)
    assert in_a_new_worker(path) == right


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch):
    monkeypatch.setenv("LOADBAY_CACHE_DIR", str(path := settled(tmp_path / "weights", bytes(1 << 20))))
    assert in_a_new_worker(path) == hashlib.sha256(bytes(1 << 20)).hexdigest()
