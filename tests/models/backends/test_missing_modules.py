import pickle
import shutil

import pytest
import torch

from loadbay.checks.code import check_classes
from tests.support.archives import Archive, failure_of
from tests.support.configs import read_config
from tests.support.handlers import function, mar
from tests.support.scripted import rewritten

LOADS = """
    class Whole(Model):
        def load(self): return torch.load(self.path, weights_only=self.options["safe"])
"""


def pack(archive, tmp_path, form, inside="zipped_net/__init__.py"):
    source = Archive(tmp_path / "source")
    source.write(inside, "class Net: ...")
    shutil.make_archive(archive.folder / "code", form, source.folder)


@pytest.mark.parametrize(
    ("form", "inside", "holder"),
    [
        ("zip", "zipped_net/__init__.py", "code.zip"),
        ("gztar", "zipped_net/layers.py", "code.tar.gz"),
        (None, "src/zipped_net/__init__.py", "src/"),
        ("zip", "other.py", None),
    ],
)
def test_a_package_where_python_does_not_look_is_named(archive, tmp_path, form, inside, holder):
    pack(archive, tmp_path, form, inside) if form else archive.write(inside, "")
    archive.classes("import zipped_net.layers")
    archive.config("models: {a: {class: 'mine:A'}, b: {class: 'zipped_net:Net'}}")
    failure = failure_of(archive.client().post("a", json=[1]))
    assert (failure["kind"], failure["details"].get("found_in")) == ("dependency_missing", holder)
    assert not holder or holder in failure["message"]
    checked = {
        one.model: one for one in check_classes(read_config(archive.folder, "model-config.yaml", dict))
    }
    assert checked["b"].details.get("found_in") == holder


@pytest.mark.parametrize(
    ("module", "safe"), [("__main__", False), ("__main__", True), ("training_code", False), ("json", False)]
)
def test_a_pickle_of_a_class_that_is_absent_says_what_to_save(archive, module, safe):
    torch.save({}, path := archive.folder / "whole.pt")
    whole = (
        pickle.PROTO
        + b"\x02"
        + pickle.GLOBAL
        + f"{module}\nNet\n".encode()
        + pickle.EMPTY_TUPLE
        + pickle.NEWOBJ
        + pickle.STOP
    )
    rewritten(path, {"data.pkl": lambda _: whole})
    archive.classes(LOADS)
    archive.config(f"models: {{a: {{path: whole.pt, class: 'mine:Whole', options: {{safe: {safe}}}}}}}")
    failure = failure_of(archive.client().post("a", json=[1]))
    assert ("state_dict" in failure["hint"], "TorchScript" in failure["hint"]) == (True, True)
    assert ("training_code" if module == "training_code" else "`Net`") in failure["message"]


@pytest.mark.parametrize("form", ["no-archive", "default"])
def test_a_zip_in_an_existing_archive_is_named(archive, tmp_path, form):
    pack(archive, tmp_path, "zip")
    files = {
        "handler.py": "import zipped_net\n" + function("1"),
        "lib.zip": (archive.folder / "code.zip").read_bytes(),
    }
    archive.config(
        f"models: {{a: {{path: {mar(archive.folder, 'old', files=files, archive_format=form).name}}}}}"
    )
    assert "is in lib.zip" in failure_of(archive.client().post("a", json=[1]))["message"]
