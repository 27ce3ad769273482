import hashlib
import struct
import subprocess
import sys
from zipfile import ZIP_DEFLATED, ZipFile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save

from loadbay.checks.models import check_model
from loadbay.files import stamps
from loadbay.files.formats.identify import Format, identify
from loadbay.models.backends import operators, torchscript
from loadbay.models.backends.registry import named
from tests.support.entries import config_of
from tests.support.scripted import CPU, rewritten

OWN = "class: 'mine:Mine'"
SAFETENSORS = save({"weight": torch.ones(8)})


def check(archive, entry="path: net.pt", **options):
    return list(check_model(config_of(archive, net=entry).specs["net"], **options))


def calling(archive, call):
    path = archive.folder / "net.pt"
    torch.jit.script(torch.nn.ReLU()).save(str(path))
    names = [name.partition("/")[2] for name in ZipFile(path).namelist() if name.endswith(".py")]
    return rewritten(path, dict.fromkeys(names, lambda code: code.replace(b"torch.relu(", call + b"(")))


@pytest.mark.parametrize("entry", ["path: net.pt", f"path: net.pt, {OWN}"])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"PK\x03\x04abc", "truncated"),
        (SAFETENSORS[:-1], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><title>Sign in</title>", "web page"),
        (b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>', "web page"),
        (b'{"error": "Repository not found"}', "web page"),
        (b"Entry not found", "web page"),
        (b"404: Not Found", "web page"),
    ],
)
def test_a_file_that_nothing_could_load_is_named(archive, entry, content, words):
    archive.write("net.pt", content)
    [failure] = check(archive, entry)
    assert (failure.kind, failure.model) == ("artifact_corrupt", "net")
    assert words in failure.message


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.json", b'{"message": "hi"}'), ("a.model", b'<?xml version="1.0"?><net/>'), ("a.st", SAFETENSORS)],
)
def test_a_class_may_read_any_sound_file(archive, name, content):
    archive.write(name, content)
    assert check(archive, f"path: {name}, {OWN}") == []


def test_a_pointer_in_a_classs_folder_is_found(archive):
    archive.write("llm/model.safetensors", "version https://git-lfs.github.com/spec/v1")
    assert "llm/model.safetensors is a Git LFS" in check(archive, f"path: llm, {OWN}")[0].message


@pytest.mark.parametrize(
    ("present", "named"),
    [
        ("net.pt", "models/net.pt"),
        ("deep/net.pt", "net.pt"),
        ("Net.PT", "net.pt"),
        ("resnet.pt", "resnte.pt"),
    ],
)
def test_a_missing_file_gets_the_nearest_name(archive, present, named):
    archive.write(present, "x")
    [failure] = check(archive, f"path: {named}")
    assert failure.message == f"{named} does not exist. Did you mean `{present}`?"
    assert ("drops folders" in failure.hint) == named.startswith("models/")


def test_every_file_of_a_model_is_reported_at_once(archive):
    archive.write("labels.json", "[1,")
    archive.write("words/tokenizer.json", '{"model": [')
    entry = "path: x.pt, task: text-classification, labels: labels.json, tokenizer: words, warmup: y.txt"
    kinds = [failure.kind for failure in check(archive, entry)]
    assert kinds == ["artifact_missing", "artifact_format", "artifact_corrupt", "artifact_missing"]


def test_a_format_that_torch_refuses_is_refused_first(archive):
    path = rewritten(archive.scaler("net.pt"), {"version": lambda _: b"11\n"})
    [failure] = check(archive)
    assert (failure.kind, failure.details) == ("version_mismatch", {"found": 11, "supported": 10})
    with pytest.raises(RuntimeError, match="maximum supported version for reading is 10"):
        torch.jit.load(path)


def test_operators_need_their_package_or_a_class_to_register_them(archive):
    calling(archive, b"ops.torch_scatter.scatter_max")
    assert check(archive, f"path: net.pt, {OWN}")[0].details == {"operator": "torch_scatter::scatter_max"}
    calling(archive, b"ops.mine.twice")
    assert [failure.kind for failure in check(archive)] == ["dependency_missing"]
    assert check(archive, f"path: net.pt, {OWN}") == []


def test_python_modules_and_strings_are_not_operators():
    code = (
        b'__torch__.torchvision.ops.boxes.nms(x)\nprint("ops.a.b(")\nops.prim.dtype(x)\nops.quantized.add(x)'
    )
    assert operators.foreign_operators([code]) == {}


def test_load_imports_the_package_that_registers_an_operator(archive, monkeypatch):
    source = """
        import torch
        library = torch.library.Library("torch_cluster", "DEF")
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CPU")
    """
    monkeypatch.syspath_prepend(archive.write("site/torch_cluster.py", source).parent)
    calling(archive, b"ops.torch_cluster.twice")
    assert check(archive) == []
    module = named("torchscript").load(config_of(archive, net="path: net.pt").specs["net"], CPU)
    assert module(torch.tensor([-3.0])).item() == -6


def test_a_digest_is_compared_only_when_asked_for(archive):
    right = hashlib.sha256(archive.scaler("net.pt").read_bytes()).hexdigest()
    assert check(archive, f"path: net.pt, sha256: {right}", digest=True) == []
    assert check(archive, f"path: net.pt, sha256: {'a' * 64}") == []
    assert check(archive, f"path: net.pt, sha256: {'a' * 64}", digest=True)[0].details["found"] == right


def test_headers_past_their_limits_are_refused(archive):
    rewritten(archive.scaler("net.pt"), {"data.pkl": lambda _: bytes(33 << 20)}, ZIP_DEFLATED)
    assert "pickles over the limit of 32 MiB" in check(archive)[0].message
    end = struct.pack("<4sQ2H2L4Q", b"PK\x06\x06", 44, 45, 45, 0, 0, 100_001, 100_001, 4, 0)
    locator = struct.pack("<4sLQL", b"PK\x06\x07", 0, 4, 1)
    archive.write("net.pt", b"PK\x03\x04" + end + locator + b"PK\x05\x06" + bytes(18))
    assert "100,001 zip entries" in check(archive)[0].message


def test_an_index_is_parsed_again_only_when_its_file_changes(archive, monkeypatch):
    reads, read_index = [], torchscript.read_index
    monkeypatch.setattr(stamps, "_SETTLED_NS", 0)
    monkeypatch.setattr(torchscript, "read_index", lambda file: reads.append(1) or read_index(file))
    path = archive.scaler("net.pt")
    assert (check(archive), check(archive), len(reads)) == ([], [], 1)
    rewritten(path, {"data/0": lambda _: None})
    assert "record data/0" in check(archive)[0].message


def test_checks_and_plan_import_no_torch(archive):
    archive.scaler("net.pt")
    script = """if True:
        import pathlib, sys
        from loadbay.files.formats.identify import discover
        from loadbay.checks.config_entries import read_config
        from loadbay.checks import models, plan, versions
        config = read_config(pathlib.Path(sys.argv[1]), None, discover)
        found = [*models.check_model(config.specs["net"]), *versions.check_versions(config)]
        print(found, list(plan.make_plan(config).models), "torch" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", script, archive.folder]) == b"[] ['net'] False\n"


@given(length=st.integers(9, len(SAFETENSORS) - 1))
def test_safetensors_cut_anywhere_is_truncated(length, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "cut.safetensors"
    path.write_bytes(SAFETENSORS[:length])
    assert identify(path) is Format.TRUNCATED_SAFETENSORS
