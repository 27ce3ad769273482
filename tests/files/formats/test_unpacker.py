import io
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadbay.failures import LoadError
from loadbay.files.formats import unpacker
from loadbay.files.formats.torchscript import read_index
from loadbay.files.formats.unpacker import Unpacker

SUFFIXES = [".mar", ".tar.gz"]


def write(path, members):
    if path.suffix == ".mar":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in members.items():
                archive.writestr(zipfile.ZipInfo(name), content)
    else:
        with tarfile.open(path, "w:gz") as archive:
            for name, content in members.items():
                entry = tarfile.TarInfo(f"top/{name}")
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    return path


def test_stored_model_is_unpacked_with_its_index_and_without_its_weights(archive, tmp_path):
    model = archive.scaler("a.pt", width=1024)
    source, copy = (
        Unpacker(write(tmp_path / "a.mar", {"a.pt": model.read_bytes()}), tmp_path),
        tmp_path / "a.pt",
    )
    source.unpack(weights=False)
    with copy.open("rb") as sparse, model.open("rb") as whole:
        assert read_index(sparse).records == read_index(whole).records
    assert len(copy.read_bytes().replace(b"\0", b"")) < len(model.read_bytes().replace(b"\0", b"")) - 1000
    source.fill({copy})
    assert copy.read_bytes() == model.read_bytes()


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("members", "says"),
    [
        ({"../out": b"x"}, "leads out"),
        ({"a/" * 70 + "x": b""}, "64 levels"),
        (dict.fromkeys("abcd", b""), "limit of 3 entries"),
        ({"a": bytes(5000)}, "inflates past"),
    ],
)
def test_archive_past_a_limit_is_refused(tmp_path, monkeypatch, suffix, members, says):
    for name, value in {"MAX_ENTRIES": 3, "INFLATED_BYTES": 4000, "INFLATED_RATIO": 0}.items():
        monkeypatch.setattr(unpacker, name, value)
    with pytest.raises(LoadError, match=says):
        Unpacker(write(tmp_path / f"a{suffix}", members), tmp_path / "in").unpack(weights=False)
    assert [path.name for path in tmp_path.rglob("*") if path.name in ("out", "x", "d")] == []


@pytest.mark.parametrize("suffix", SUFFIXES)
@given(place=st.integers(0, 10_000), byte=st.none() | st.integers(0, 255))
def test_damaged_archive_is_refused_or_gives_the_right_bytes(tmp_path, suffix, place, byte):
    path = write(tmp_path / f"a{suffix}", {"a/b.txt": b"content" * 9})
    content = path.read_bytes()
    place %= len(content)
    path.write_bytes(content[:place] + (b"" if byte is None else bytes([byte]) + content[place + 1 :]))
    with tempfile.TemporaryDirectory() as folder:
        try:
            Unpacker(path, Path(folder)).unpack(weights=False)
        except LoadError as error:
            assert error.failures[0].where == path.name
        else:
            assert byte is not None
            assert all(file.read_bytes() == b"content" * 9 for file in Path(folder).rglob("*.txt"))
