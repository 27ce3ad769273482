"""In the worker or apart, archives whose modules have the same names never see each other's."""

import sys

import pytest

from tests.support.archives import entry_of, failure_of
from tests.support.handlers import function, mar

WAYS = {
    "at the top": "import model\n" + function("model.NAME"),
    "in a request": "def name():\n    import model\n    return model.NAME\n" + function("name()"),
    "by name": "import importlib\n" + function("importlib.import_module('model').NAME"),
    "from a package": "def name():\n    from parts.inner import NAME\n    return NAME\n" + function("name()"),
    "on a thread": (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "def name():\n    import model\n    return model.NAME\n"
        + function("ThreadPoolExecutor().submit(name).result()")
    ),
    "through pickle": "import pickle\n" + function(r"pickle.loads(b'cmodel\nThing\n.')().name"),
    "pickled and back": "import pickle, model\n" + function("pickle.loads(pickle.dumps(model.Thing())).name"),
    "from a folder put on sys.path": (
        "import os, sys\nsys.path.insert(0, os.path.join(os.path.dirname(__file__), 'parts', 'lib'))\n"
        "def name():\n    import vendored\n    return vendored.NAME\n" + function("name()")
    ),
}


def unpacked(archive, name, handler):
    folder = mar(archive.folder, name, files={"handler.py": handler}, archive_format="no-archive").name
    archive.write(f"{folder}/model.py", f"NAME = {name!r}\nclass Thing:\n    name = NAME\n")
    archive.write(f"{folder}/parts/__init__.py", "")
    archive.write(f"{folder}/parts/inner.py", "from . import lib\nfrom model import NAME\n")
    archive.write(f"{folder}/parts/lib/vendored.py", f"NAME = {name!r}\n")


@pytest.mark.parametrize("isolate", [True, False])
def test_each_handler_imports_its_own_module(archive, isolate):
    names = {f"{letter}{number}": way for number, way in enumerate(WAYS) for letter in "ab"}
    for name, way in names.items():
        unpacked(archive, name, WAYS[way])
    archive.config(
        "models:\n" + "".join(f"  {name}: {{path: {name}, isolate: {isolate}}}\n" for name in names)
    )
    client, path = archive.client(), list(sys.path)
    for name, way in [*names.items()] * 2:
        assert client.post(name, data=b"x").text == name, way
    assert entry_of(client, "a0")["isolated"] is isolate
    assert sys.path == path


def test_a_class_keeps_its_module_beside_a_handlers_of_the_same_name(archive):
    unpacked(archive, "old", WAYS["in a request"])
    archive.write("model.py", "NAME = 'outer'")
    archive.classes("""
        class Name(Model):
            def preprocess(self, request): return None
            def inference(self, inputs):
                import model
                return [model.NAME for _ in inputs]
    """)
    archive.config("models: {old: {path: old, isolate: false}, new: {class: 'mine:Name'}}")
    client = archive.client()
    assert [client.post(name, data=b"x").text for name in ["new", "old"] * 2] == ["outer", "old"] * 2


@pytest.mark.parametrize("isolate", [True, False])
def test_a_handlers_own_module_hides_an_installed_one_from_it_alone(archive, isolate):
    files = {"handler.py": "import orjson\n" + function("orjson.NAME"), "orjson.py": "NAME = 'own'"}
    mar(archive.folder, "old", files=files)
    mar(archive.folder, "other", files={"handler.py": "import orjson\n" + function("orjson.dumps([1])")})
    archive.config(f"models: {{old: {{path: old.mar, isolate: {isolate}}}, other: {{path: other.mar}}}}")
    client = archive.client()
    assert [client.post(name, data=b"x").text for name in ("old", "other")] == ["own", "[1]"]


def test_a_handler_does_not_see_the_modules_beside_the_config(archive, monkeypatch):
    mar(archive.folder, "old", files={"handler.py": "import beside\n" + function("1")})
    archive.config("models: {old: {path: old.mar}}")
    monkeypatch.syspath_prepend(archive.write("beside.py", "").parent)  # as in a worker
    assert failure_of(archive.client().post("old", data=b"x"))["kind"] == "dependency_missing"
