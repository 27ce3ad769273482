import pytest
import torch
from typer.testing import CliRunner

import loadbay
from loadbay.cli import app
from loadbay.cli.json_schema import json_schema
from loadbay.failures import Failure, Kind
from loadbay.models.backends import registry
from tests.support.configs import read_config
from tests.support.toy import Toy


def config_of(archive, entry):
    archive.config(f"models: {{net: {{{entry}}}}}")
    return read_config(archive.folder, "model-config.yaml", dict)


def problems(archive):
    return [failure for failure in loadbay.check(archive.folder).failures if failure.model]


@pytest.mark.parametrize(
    ("entry", "name"),
    [
        ("path: net.pt", "torchscript"),
        ("path: net.toy", "toy"),
        ("path: net.pt, backend: TOY", "toy"),
        ("path: absent.pt", "torchscript"),
        ("path: .", "torchscript"),
        (f"path: {'x' * 300}", "torchscript"),
        ("class: 'mine:Net'", "torchscript"),
        ("class: 'mine:Net', device: 'neuron:1'", "neuron"),
        ("class: 'mine:Net', device: 'neuron:1', path: net.toy", "neuron"),
        ("path: net.toy, task: text-generation", "deepspeed"),
        ("path: owner/name, backend: deepspeed", "deepspeed"),
    ],
)
def test_every_entry_has_a_backend(archive, toys, entry, name):
    archive.scaler("net.pt")
    toys("net.toy", 2)
    assert registry.backend_for(config_of(archive, entry).specs["net"]).name == name


def test_class_with_a_neuron_core_still_loads_an_ordinary_file(archive):
    archive.scaler("net.pt", 3)
    spec = config_of(archive, "class: 'mine:Net', device: 'neuron:0', path: net.pt").specs["net"]
    backend = registry.backend_for(spec)
    assert list(backend.check(spec)) == []
    assert backend.load(spec, torch.device("cpu"))(torch.ones(1, 2)).tolist() == [[3, 3]]


def test_name_that_is_taken_is_refused():
    with pytest.raises(ValueError, match="`export` is taken"):
        registry.register("export", "tests.support.toy:Toy")


def test_schema_lists_a_registered_backend(archive, toys):
    assert "toy" in json_schema()["$defs"]["ModelSpec"]["properties"]["backend"]["anyOf"][0]["enum"]
    [failure] = config_of(archive, "path: net.toy, backend: toys").failures
    assert failure.message.endswith(" or 'toy', not 'toys'. Did you mean `toy`?")


def test_init_asks_a_registered_backend_what_it_matches(archive, toys, monkeypatch):
    toys("net.toy", 2)
    monkeypatch.chdir(archive.folder)
    assert "needs a `class`" not in CliRunner().invoke(app, ["init", "net.toy", "--force"]).output
    assert "task: tensor" in (archive.folder / "model-config.yaml").read_text()
    assert problems(archive) == []


def test_backend_with_one_task_implies_it_and_refuses_others(archive, toys, monkeypatch):
    monkeypatch.setattr(Toy, "tasks", ("image-classification",))
    assert config_of(archive, "path: net.toy, backend: toy").specs["net"].task == "image-classification"
    [failure] = config_of(archive, "path: net.toy, backend: toy, task: tensor").failures
    assert failure.message == "The backend toy cannot run the task tensor."


def test_check_names_the_package_that_a_backend_lacks(archive, toys, monkeypatch):
    monkeypatch.setattr(Toy, "requires", {"toy_runtime": "loadbay[toy]"})
    toys("net.toy", 2)
    config_of(archive, "path: net.toy")
    [failure] = problems(archive)
    assert failure.message == "net.toy needs toy_runtime, which is not installed."
    assert "pip install 'loadbay[toy]'" in failure.hint


def test_new_backend_refuses_a_neuron_core(archive, toys):
    toys("net.toy", 2)
    config_of(archive, "path: net.toy, device: 'neuron:0'")
    [failure] = problems(archive)
    assert (failure.kind, failure.severity) == (Kind.CONFIG_INVALID, "error")
    assert "not compiled for Neuron" in failure.message


@pytest.mark.parametrize(
    ("entry", "quick"),
    [
        ("path: net.pt", True),
        ("path: absent.pt", True),
        ("path: net.pt, class: 'mine:Net'", False),
        ("path: owner/name, backend: deepspeed", False),
    ],
)
def test_only_a_load_that_is_known_to_be_short_is_quick(archive, entry, quick):
    archive.scaler("net.pt")
    spec = config_of(archive, entry).specs["net"]
    assert registry.backend_for(spec).loads_quickly(spec) is quick


@pytest.mark.parametrize("runtime", ["neuron", "torchscript", "unheard-of", None])
def test_failure_is_judged_by_the_backend_of_its_runtime(runtime):
    timeout = Failure(Kind.TIMEOUT, "It hung.", details={"runtime": runtime})
    abort = Failure(Kind.UNKNOWN, "It aborted.", details={"runtime": runtime, "cores": "unavailable"})
    assert registry.is_retried_once(timeout) is (runtime == "neuron")
    assert (registry.explained(timeout), registry.host_fault(timeout)) == (timeout, None)
    if runtime == "neuron":
        name, reported = registry.host_fault(abort)
        assert (name, reported.kind, reported.message) == ("neuron", Kind.DEVICE_UNAVAILABLE, "It aborted.")
    else:
        assert registry.host_fault(abort) is None
