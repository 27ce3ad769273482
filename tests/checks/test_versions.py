import pytest

import loadbay
from loadbay.checks.usage import used_by
from loadbay.checks.versions import check_versions
from tests.support.entries import config_of, install

MODELS = {"plain": "path: net.pt", "own": "class: 'mine:Mine'"}


@pytest.mark.parametrize(
    ("source", "bad", "fixed", "words"),
    [
        ("import deepspeed", {"deepspeed": "0.11.1"}, {"deepspeed": "0.14.4"}, "FieldInfo"),
        ("import deepspeed", {"deepspeed": "0.14.3", "numpy": "2.0.0"}, {"deepspeed": "0.14.4"}, "BUFSIZE"),
        ("import deepspeed", {"deepspeed": "0.14.3", "torch": "2.4.0a0+git"}, {"torch": "2.3.1"}, "elastic"),
        ("import transformers", {"transformers": "5.27.0", "torch": "2.5.1"}, {"torch": "2.6.0"}, "absent"),
        (
            "import transformers\nf(device_map=1)",
            {"transformers": "5.0", "accelerate": "1.0.1"},
            {"accelerate": "1.1.0"},
            "device_map",
        ),
        (
            "from torchvision import ops",
            {"torch": "2.9.1", "torchvision": "0.23.0"},
            {"torchvision": "0.24.1+cpu"},
            "operators",
        ),
        (
            "import torch_neuronx",
            {"torch-neuronx": "2.8.0.2.10", "torch": "2.9.0"},
            {"torch": "2.8.0"},
            "another torch",
        ),
    ],
)
def test_a_rule_stops_only_the_model_that_it_affects(
    archive, monkeypatch, tmp_path, source, bad, fixed, words
):
    def affected():
        return [failure.model for failure in check_versions(config) if words in failure.message]

    archive.scaler("net.pt")
    archive.write("mine.py", source)
    config = config_of(archive, **MODELS)
    install(monkeypatch, tmp_path / "bad", bad)
    assert affected() == ["own"]
    install(monkeypatch, tmp_path / "fixed", fixed)
    assert affected() == []


def test_a_rule_about_torchserve_names_no_model(archive, monkeypatch, tmp_path):
    install(monkeypatch, tmp_path / "site", {"torchserve": "0.11.0", "setuptools": "70.0"})
    assert [(f.kind, f.model) for f in check_versions(config_of(archive, **MODELS))] == [
        ("version_mismatch", None)
    ]


@pytest.mark.parametrize(
    ("requires", "kinds"),
    [
        ("{Thing: '>=2.1, <3', python: '>=3.10'}", []),
        ("{thing: '>2.1'}", ["version_mismatch"]),
        ("{absent-thing: '>=1'}", ["dependency_missing"]),
    ],
)
def test_requires_is_compared_with_metadata(archive, monkeypatch, tmp_path, requires, kinds):
    install(monkeypatch, tmp_path / "site", {"thing": "2.1.0+cpu"})
    config = config_of(archive, f"loadbay: {{requires: {requires}}}", **MODELS)
    assert [(f.kind, f.where) for f in check_versions(config)] == [(k, "model-config.yaml:1") for k in kinds]


def test_imports_are_followed_through_the_archive_but_optional_ones_are_not(archive):
    archive.write("mine.py", "import pkg.a\ntry:\n import deepspeed\nexcept ImportError: pass")
    archive.write("pkg/a.py", "from . import b\nif TYPE_CHECKING:\n import torchvision")
    archive.write("pkg/b.py", "import mine\ndef load():\n import transformers")
    used = used_by(config_of(archive, **MODELS).specs["own"])
    assert used & {"deepspeed", "torchvision", "transformers"} == {"transformers"}


@pytest.mark.parametrize(
    ("release", "found"), [("1.8.0_392", ["warning"]), ("11.0.2", ["warning"]), ("17", [])]
)
def test_javas_version_is_read_without_starting_it(archive, monkeypatch, release, found):
    archive.scaler("model.pt")
    archive.write("bin/java", "").chmod(0o755)
    archive.write("release", f'JAVA_VERSION="{release}"')
    monkeypatch.setenv("JAVA_HOME", str(archive.folder))
    assert [failure.severity for failure in loadbay.check(archive.folder).failures] == found


def test_a_host_without_java_gets_no_warning(archive, monkeypatch):
    archive.scaler("model.pt")
    monkeypatch.setenv("JAVA_HOME", str(archive.folder))
    assert not loadbay.check(archive.folder).failures


def test_packages_that_torchserve_installed_into_the_archive_are_not_read_as_its_own(archive):
    archive.scaler("net.pt")
    archive.write("mine.py", "from transformers.loading import load\nimport ours")
    archive.write("ours.py", "import scipy")
    archive.write("transformers/loading.py", "load(device_map=1)")
    spec = config_of(archive, **MODELS).specs["own"]
    assert "device_map" in used_by(spec)
    archive.write("transformers-5.0.dist-info/RECORD", "transformers/loading.py,,\n")
    assert used_by(spec) & {"transformers", "scipy", "device_map"} == {"transformers", "scipy"}
