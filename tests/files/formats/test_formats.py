import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from loadbay.config.schema import MODEL_NAME
from loadbay.files.formats.identify import Format, discover, identify
from tests.support.scripted import saved

STATE = {"weight": torch.ones(2)}


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return saved(torch.nn.Linear(2, 2), tmp_path_factory.mktemp("script") / "net.pt").read_bytes()


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


@pytest.mark.parametrize(
    ("expected", "write"),
    [
        (Format.TORCHSCRIPT, lambda path: saved(torch.nn.ReLU(), path)),
        (Format.CHECKPOINT, lambda path: torch.save(STATE, path)),
        (Format.CHECKPOINT, lambda path: torch.save(STATE, path, _use_new_zipfile_serialization=False)),
        (Format.SAFETENSORS, lambda path: save_file(STATE, path)),
        (Format.ONNX, lambda path: path.write_bytes(b"\x08\x08\x12\x07pytorch")),
        (Format.LFS_POINTER, lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n")),
        (Format.EMPTY, lambda path: path.touch()),
        (Format.FOLDER, lambda path: path.mkdir()),
    ],
)
def test_a_file_is_known_by_its_content(expected, write, tmp_path):
    write(tmp_path / "file.bin")
    assert identify(tmp_path / "file.bin") is expected


@given(data=st.data())
def test_a_file_cut_anywhere_is_truncated(data, script, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "cut.pt"
    path.write_bytes(script[: data.draw(st.integers(1, len(script) - 1))])
    assert identify(path) is Format.TRUNCATED


def test_discovery_lists_torchscript_and_damaged_models_only(script, tmp_path):
    models = {"a.pt": script, "deep/er/b.bin": script, "cut.PT": script[:99], "none.pt": b""}
    others = {".git/c.pt": script, "._a.pt": b"x", "env/pyvenv.cfg": b"", "env/d.pt": script, "e.py": b""}
    torch.save(STATE, fill(tmp_path, models | others) / "state.pt")
    assert discover(tmp_path) == {"a": "a.pt", "b": "deep/er/b.bin", "cut": "cut.PT", "none": "none.pt"}


def test_clashing_and_invalid_stems_get_names_of_their_own(script, tmp_path):
    expected = {
        "en-net": "en/net.pt",
        "fr-net": "fr/net.pt",
        "my-net": "my-net.pt",
        "my-net-2": "my net.pt",
        "v1-2": "v1.pt",
        "model": "模型.pt",
    }
    assert discover(fill(tmp_path, dict.fromkeys(expected.values(), script))) == expected


@given(stems=st.sets(st.text("av1_- é2", min_size=1, max_size=4), max_size=6))
def test_every_model_gets_one_valid_name(stems, tmp_path_factory):
    files = {f"{stem}.pt": b"" for stem in stems}
    models = discover(fill(tmp_path_factory.mktemp("names"), files))
    assert sorted(models.values()) == sorted(files)
    assert all(re.fullmatch(MODEL_NAME, name) and name != "v1" for name in models)
