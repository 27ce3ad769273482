"""The check refuses only what TorchServe could not serve, and such an archive fails alone."""

import errno
import io
import json
import tarfile
import zipfile
from textwrap import dedent

import pytest

from loadbay import check
from loadbay.files.formats import unpacker
from loadbay.models.backends.handler.server import ServerSettings
from tests.support.archives import eventually, failure_of, scaler
from tests.support.handlers import SUBCLASS, function, mar

ECHO = function("'ok'")
METHODS = "initialize=lambda self, context: None, handle=lambda self, rows, context: ['ok']"
PLAIN = "class Serves:\n    def initialize(self, context): pass\n    def handle(self, *_): return ['ok']\n"
# Its source never says `handle`, so only its classes can tell the check that it has an entry point.
HEIR = "import parent\nclass Heir(parent.Serves): pass\n"
OPENS = {"handler.py": dedent(SUBCLASS)}
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\n"


def written(archive, files, runtime="python", **described):
    model = {"modelName": "old", "modelVersion": "1.0", "handler": "handler.py", **described}
    manifest = {
        "runtime": runtime,
        "model": {key: value for key, value in model.items() if value is not None},
    }
    with zipfile.ZipFile(archive.folder / "old.mar", "w", zipfile.ZIP_DEFLATED) as packed:
        for name, content in {
            "MAR-INF/MANIFEST.json": json.dumps(manifest),
            "handler.py": ECHO,
            "parent.py": PLAIN,
            **files,
        }.items():
            if content is not None:
                packed.writestr(name, content)


def found(archive, path="old.mar", more=""):
    archive.config(f"models:\n  old: {{path: {path}, {more}}}")
    return [(one.kind.value, one.severity, one.message) for one in check(archive.folder).failures]


@pytest.mark.parametrize(
    ("files", "described", "kind", "words"),
    [
        ({"MAR-INF/MANIFEST.json": None}, {}, "artifact_missing", "MANIFEST"),
        ({"MAR-INF/MANIFEST.json": "{"}, {}, "artifact_corrupt", "MANIFEST"),
        ({"handler.py": None}, {}, "artifact_missing", "handler.py"),
        ({"handler.py": "def handle(:"}, {}, "config_invalid", "handler.py"),
        ({"handler.py": "x = 1"}, {}, "config_invalid", "handle"),
        (
            {"handler.py": f"import logging\nlogging.getLogger(__name__)\nclass Net: pass\n{HEIR}"},
            {},
            "config_invalid",
            "2 classes",
        ),
        ({"handler.py": None, "code/own.py": ECHO}, {"handler": "code/own.py"}, "artifact_missing", "own.py"),
        ({}, {"handler": None}, "config_invalid", "no `handler`"),
        ({}, {"configFile": "c.yaml"}, "artifact_missing", "c.yaml"),
        ({}, {"handler": "base_handler", "serializedFile": "m.pt"}, "artifact_missing", "m.pt"),
        ({"m.pt": ""}, {"handler": "base_handler", "serializedFile": "m.pt"}, "artifact_corrupt", "m.pt"),
        ({"m.py": "def ("}, {"handler": "base_handler", "modelFile": "m.py"}, "config_invalid", "m.py"),
        ({}, {"runtime": "python2"}, "config_invalid", "python2"),
        ({}, {"runtime": "LSP"}, "config_invalid", "C++"),
        (
            {"c.yaml": "asyncCommunication: true"},
            {"configFile": "c.yaml"},
            "config_invalid",
            "asyncCommunication",
        ),
        ({"c.yaml": "parallelType: TP"}, {"configFile": "c.yaml"}, "config_invalid", "ranks"),
        ({"multi_handler.py": "import loadbay"}, {"handler": "multi_handler.py"}, "artifact_format", "nest"),
        (
            {
                "multi_handler.py": "import loadbay",
                "handler.py": "from multi_handler import MultiModelHandler",
            },
            {},
            "artifact_format",
            "nest",
        ),
        ({"../escaped.py": ""}, {}, "artifact_corrupt", "escaped.py"),
    ],
)
def test_the_check_names_the_fault(archive, files, described, kind, words):
    written(archive, files, **described)
    [(found_kind, severity, message)] = found(archive)
    assert (found_kind, severity) == (kind, "error"), message
    assert words in message and "old.mar" in message


HARMLESS = {
    "empty-weights": ({"m.pt": ""}, {"serializedFile": "m.pt"}),
    "absent-files": ({}, {"serializedFile": "m.pt", "modelFile": "m.py", "requirementsFile": "r.txt"}),
    "folder-of-weights": ({"m/a.bin": "1"}, {"serializedFile": "m"}),
    "weights-as-model-file": ({"m.pt": ""}, {"modelFile": "m.pt"}),
    "own-initialize": (
        {
            "handler.py": "from ts.torch_handler.base_handler import BaseHandler\n"
            + PLAIN.replace("Serves", "Serves(BaseHandler)"),
            "m.pt": "",
        },
        {"serializedFile": "m.pt"},
    ),
    "no-name-or-version": ({}, {"modelName": None, "modelVersion": None}),
    "odd-values": ({"c.yaml": "parallelType: true"}, {"modelVersion": 2, "configFile": "./c.yaml"}),
    "made-class": ({"handler.py": f"Made = type('Made', (), dict({METHODS}))"}, {}),
    "deleted-class": ({"handler.py": f"class Net: pass\n{HEIR}del Net"}, {}),
    "class-made-an-object": ({"handler.py": f"class Net: pass\nNet = Net()\n{HEIR}"}, {}),
    "decorated-class": ({"handler.py": f"@(lambda made: made())\nclass Net: pass\n{HEIR}"}, {}),
    "adopted-class": (
        {"handler.py": "from parent import Serves\nServes.__module__ = 'handler'"},
        {},
    ),
    "assigned-function": ({"handler.py": "import sys\nsys.modules[__name__].handle = lambda *_: ['ok']"}, {}),
    "installed-function": (
        {
            "tools.py": "import sys\ndef install(name): sys.modules[name].handle = lambda *_: ['ok']",
            "handler.py": "import tools\ntools.install(__name__)",
        },
        {},
    ),
    "in-a-package": ({"own/__init__.py": "", "own/serve.py": ECHO}, {"handler": "own.serve"}),
    "named-like-ours": (
        {"multi_handler.py": PLAIN.replace("Serves", "MultiModelHandler")},
        {"handler": "multi_handler.py"},
    ),
}


def test_what_torchserve_serves_passes_in_silence_and_answers(archive, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # It comes before the archive, and may hold our handler.
    for name, (files, described) in HARMLESS.items():
        written(archive, files, **described)
        (archive.folder / "old.mar").rename(archive.folder / f"{name}.mar")
    archive.config("models:\n" + "".join(f"  {name}: {{path: {name}.mar}}\n" for name in HARMLESS))
    assert [(one.model, one.message) for one in check(archive.folder).failures] == []
    client = archive.client()
    assert {name: client.post(name, data=b"x").text for name in HARMLESS} == dict.fromkeys(HARMLESS, "ok")


def test_a_handler_with_a_function_is_looked_for_in_its_folder(archive):
    written(archive, {"code/own.py": function("'ok'", "answer")}, handler="code/own.py:answer")
    assert found(archive) == []


@pytest.mark.parametrize(
    ("files", "described", "kind"),
    [
        ({"m.pt": LFS_POINTER}, {"serializedFile": "m.pt"}, "artifact_corrupt"),
        ({"m.pt": b"PK\x03\x04cut"}, {"serializedFile": "m.pt"}, "artifact_corrupt"),
        ({**OPENS, "m.pt": ""}, {"serializedFile": "m.pt"}, "artifact_corrupt"),
        (OPENS, {"serializedFile": "m.pt"}, "artifact_missing"),
        ({"handler.py": f"WEIGHTS = 'm.pt'\n{ECHO}"}, {"serializedFile": "m.pt"}, "artifact_missing"),
        ({"m.py": "print 'old'"}, {"modelFile": "m.py"}, "config_invalid"),
        ({"r.txt": "no-such-package>=1"}, {"requirementsFile": "r.txt"}, "dependency_missing"),
    ],
)
def test_a_likely_mistake_that_a_handler_may_survive_is_a_warning(archive, files, described, kind):
    written(archive, files, **described)
    assert [one[:2] for one in found(archive)] == [(kind, "warning")]


def test_what_will_be_installed_is_not_missed_but_torch_stays_the_hosts(archive):
    listed = "no-such-package\nPyYAML==1.0\n./own.whl\ntorch==1.0"
    written(archive, {"r.txt": listed}, requirementsFile="r.txt", handler="no_such_package.serving")
    [(kind, severity, message)] = found(archive, more="install_requirements: true")
    assert (kind, severity) == ("version_mismatch", "warning") and "torch==1.0" in message
    assert [one[:2] for one in found(archive) if one[1] == "error"] == [("artifact_missing", "error")]


def test_torchserves_own_setting_counts_unless_the_entry_says_no(archive, monkeypatch):
    monkeypatch.setattr(ServerSettings, "current", ServerSettings({"install_py_dep_per_model": "true"}))
    written(archive, {"r.txt": "no-such-package"}, requirementsFile="r.txt")
    assert found(archive) == []
    assert [one[0] for one in found(archive, more="install_requirements: false")] == ["dependency_missing"]


def test_a_list_that_no_manifest_names_is_read_if_the_entry_installs_it(archive):
    written(archive, {"requirements.txt": "torch==1.0"})
    assert found(archive) == []
    assert [one[0] for one in found(archive, more="install_requirements: true")] == ["version_mismatch"]


def test_a_list_that_is_to_be_installed_must_be_there(archive):
    written(archive, {}, requirementsFile="r.txt")
    assert [one[:2] for one in found(archive, more="install_requirements: true")] == [
        ("artifact_missing", "error")
    ]


def test_a_tars_links_and_empty_folders_are_unpacked_as_torchserve_does(archive):
    source = "import os\n" + function("[os.listdir('cache'), os.path.islink('link'), open('link').read()]")
    manifest = json.dumps({"model": {"handler": "handler.py"}})
    with tarfile.open(archive.folder / "old.tar.gz", "w:gz") as packed:
        for name, text in {"handler.py": source, "MAR-INF/MANIFEST.json": manifest}.items():
            entry = tarfile.TarInfo(f"old/{name}")
            entry.size = len(text)
            packed.addfile(entry, io.BytesIO(text.encode()))
        for name, kind in {"link": tarfile.SYMTYPE, "cache": tarfile.DIRTYPE}.items():
            entry = tarfile.TarInfo(f"old/{name}")
            entry.type, entry.linkname = kind, "handler.py"
            packed.addfile(entry)
    assert found(archive, "old.tar.gz") == []
    assert archive.client().post("old", data=b"x").json() == [[], False, ""]


def test_a_zips_names_are_utf8_even_without_the_flag(archive):
    written(archive, {"cafXX.yaml": "batchSize: 2"}, configFile="café.yaml")
    archive.write("old.mar", (archive.folder / "old.mar").read_bytes().replace(b"cafXX", "café".encode()))
    assert found(archive) == []


def test_an_archive_loads_once_the_disk_has_room_again(archive, monkeypatch):
    def full(source, path):
        raise OSError(errno.ENOSPC, "No space left on device")

    written(archive, {})
    archive.config("models: {old: {path: old.mar}, other: {path: other.pt}}")
    archive.scaler("other.pt")
    with monkeypatch.context() as patched:
        patched.setattr(unpacker, "_copy", full)
        client = archive.client()
        failure = failure_of(client.post("old", data=b"x"))
    assert (failure["kind"], failure["retryable"]) == ("disk_full", True)
    eventually(lambda: client.post("old", data=b"x").text == "ok", seconds=20)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_requirements_are_read_as_people_write_them(archive, encoding):
    text = "# ours\r\n\r\nPyYAML>=5  # config\r\ntorch==1.0\r\nnothing; sys_platform == 'win32'\r\n"
    written(archive, {"r.txt": text.encode(encoding)}, requirementsFile="r.txt")
    [(kind, severity, message)] = found(archive)
    assert (kind, severity) == ("version_mismatch", "warning") and "torch==1.0" in message


def test_a_link_out_of_a_tar_is_refused(archive, tmp_path):
    with tarfile.open(archive.folder / "old.tar.gz", "w:gz") as packed:
        link = tarfile.TarInfo("old/out")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        packed.addfile(link)
        packed.addfile(tarfile.TarInfo("old/out/escaped"))
    assert [severity for _, severity, _ in found(archive, "old.tar.gz")] == ["error"]
    assert not (tmp_path / "escaped").exists()


def test_each_bad_archive_fails_alone(archive):
    files = {"handler.py": SUBCLASS, "model.pt": scaler(2).save}
    good = mar(archive.folder, "good", files=files, serialized_file="model.pt")
    archive.write("cut.mar", good.read_bytes()[:-100])
    mar(archive.folder, "raises", files={"handler.py": "raise ValueError('on import')\n" + ECHO})
    mar(archive.folder, "exits", files={"handler.py": "import sys\nsys.exit(3)\n" + ECHO})
    mar(archive.folder, "lacks", files={"handler.py": "import no_such_package\n" + ECHO})
    names = ["good", "cut", "raises", "exits", "lacks"]
    archive.config("models:\n" + "".join(f"  {name}: {{path: {name}.mar}}\n" for name in names))
    client = archive.client()
    cut, raises, exits, lacks = (failure_of(client.post(name, json=[1, 2])) for name in names[1:])
    assert (cut["kind"], lacks["kind"]) == ("artifact_corrupt", "dependency_missing")
    assert "on import" in raises["message"] and "SystemExit" in exits["message"]
    assert client.post("good", json=[1, 2]).json() == [2, 4]
