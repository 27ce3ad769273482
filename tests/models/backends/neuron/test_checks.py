"""What a check says of Neuron files and hosts. It imports neither torch nor the Neuron package."""

import json
import os
import subprocess
import sys
import zipfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadbay import check
from loadbay.config.document import Document
from loadbay.failures import LoadError
from loadbay.host import neuron
from loadbay.models.backends.neuron import cores
from loadbay.models.backends.neuron.compiled import compiled_for_neuron
from tests.support.neuron_machines import STANDIN, add_device, standin_only

TWO_WORKERS = "minWorkers: 2\nmaxWorkers: 2\n"
NUM, VISIBLE = cores.NUM_CORES, cores.VISIBLE_CORES


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(neuron, "ROOT", tmp_path / "host")
    monkeypatch.setenv("PATH", str(tmp_path))
    neuron._listed_cores.cache_clear()
    return tmp_path / "host"


@pytest.fixture
def found(root, compiled, archive, monkeypatch):
    """The failures of one inf1 model, where its package is installed."""
    archive.write("score.pt", (compiled("inf1") / "score.pt").read_bytes())
    archive.scaler("plain.pt")
    monkeypatch.syspath_prepend(STANDIN / "inf1")

    def failures(entry="path: score.pt", top=TWO_WORKERS):
        archive.config(f"{top}models:\n  m: {{{entry}}}\n")
        return [failure for failure in check(archive.folder).failures if failure.model]

    return failures


def test_check_of_the_example_passes_without_torch_or_the_runtime(machine_of, archive):
    machine = machine_of("inf1")
    code = "import sys, loadbay; print(loadbay.check('.').ok, [m for m in sys.modules if m[:5] == 'torch'])"
    env = os.environ | machine.env
    assert subprocess.check_output([sys.executable, "-c", code], cwd=archive.folder, env=env) == b"True []\n"


def test_trial_load_imports_the_package_for_a_class_that_is_given_a_core(machine_of, archive):
    machine = machine_of("inf1")
    archive.classes("class Own(Model):\n    def load(self): return torch.jit.load('score.pt')")
    archive.config(TWO_WORKERS + "models: {own: {class: 'mine:Own', device: 'neuron:0'}}")
    command = [Path(sys.executable).with_name("loadbay"), "check", archive.folder, "--load", "--json"]
    assert json.loads(subprocess.check_output(command, env=os.environ | machine.env))["ok"]


def test_compiled_file_names_its_package(machine_of, archive):
    machine = machine_of("inf2")
    assert compiled_for_neuron(archive.folder / "score.pt").package == machine.package
    assert compiled_for_neuron(archive.scaler("plain.pt")) is None
    assert compiled_for_neuron(archive.truncated("cut.pt")) is None


@pytest.mark.parametrize(
    ("module", "code", "package"),
    [
        ("torch_neuron/convert", "_0 = ops.neuron.forward_1(x)", "torch_neuron"),
        ("torch_neuronx/xla_impl/trace", "model : __torch__.torch.classes.neuron.Model", "torch_neuronx"),
        ("wrapper", "_0 = ops.neuron.forward_v2_1(x)", None),
        ("torch_neuron/convert", 'x = self.neuron.forward("ops.neuron.forward_1(")', False),
    ],
)
def test_file_is_recognised_by_its_operators(tmp_path, module, code, package):
    with zipfile.ZipFile(tmp_path / "m.pt", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr(f"m/code/__torch__/{module}.py", code)
    compiled = compiled_for_neuron(tmp_path / "m.pt")
    assert (compiled.package if compiled else False) == package


@pytest.mark.parametrize("family", ["trn2", "trn3"])
def test_cores_are_counted_on_the_devices_that_a_container_was_given(root, monkeypatch, family):
    assert neuron.inventory() == neuron.Inventory(0, 0)
    for number in (0, 12, 13):
        add_device(root, number, family.title(), 8)
    (root / "dev/neuron0").unlink()
    assert neuron.inventory() == neuron.Inventory(2, 8, family)
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "1")
    assert neuron.inventory().cores == 16


@pytest.mark.parametrize(
    ("listing", "count"), [(json.dumps([{"nc_count": 2}] * 3), 6), ("null", None), ("[]", None), ("?", None)]
)
def test_neuron_ls_counts_where_sysfs_does_not(root, tmp_path, listing, count):
    add_device(root, cores=0)
    (tmp_path / "neuron-ls").write_text(f"#!/bin/sh\necho '{listing}'\n")
    (tmp_path / "neuron-ls").chmod(0o755)
    assert neuron.inventory().cores == count


@standin_only
@pytest.mark.parametrize(
    ("entry", "env", "kind", "words"),
    [
        ("path: score.pt, device: 'neuron:1'", {}, None, None),
        ("path: score.pt", {NUM: "2"}, None, None),
        ("path: score.pt", {NUM: "3"}, "device_unavailable", "need 6 NeuronCores"),
        ("path: score.pt, backend: torchscript", {NUM: "3"}, "device_unavailable", "need 6 NeuronCores"),
        ("path: score.pt, device: 'neuron:2'", {}, "device_unavailable", "need 6 NeuronCores"),
        ("path: score.pt, device: 'neuron:4'", {}, "device_unavailable", "the last is 3"),
        ("path: score.pt, device: 'neuron:1'", {NUM: "1"}, "device_unavailable", "last core is 0"),
        ("path: score.pt", {NUM: "0"}, "device_unavailable", "the same NeuronCores"),
        ("path: score.pt", {VISIBLE: "0-1", NUM: "2"}, None, None),
        ("path: score.pt", {VISIBLE: "3"}, "device_unavailable", "need a NeuronCore each"),
        ("path: score.pt, device: 'neuron:1'", {VISIBLE: "0-2"}, "device_unavailable", "last core is 0"),
        ("path: score.pt", {VISIBLE: "3-4"}, "device_unavailable", "the last is 3"),
        ("path: score.pt", {VISIBLE: "0,2"}, "config_invalid", "not a run of cores"),
        ("path: score.pt", {NUM: "two"}, "config_invalid", "not a number"),
        ("path: score.pt, device: cpu", {}, "config_invalid", "runs nowhere else"),
        ("path: score.pt, device: cuda", {}, "config_invalid", "runs nowhere else"),
        ("path: plain.pt, device: 'neuron:0'", {}, "config_invalid", "not compiled for Neuron"),
        ("path: plain.pt, backend: neuron", {}, "artifact_format", "calls no Neuron operator"),
    ],
)
def test_two_workers_on_four_cores(found, root, monkeypatch, entry, env, kind, words):
    add_device(root)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    failures = found(entry)
    assert [(f.kind, f.severity) for f in failures] == ([(kind, "error")] if kind else [])
    assert all(words in failure.message for failure in failures)


@standin_only
@pytest.mark.parametrize(
    ("visible", "absent"), [("51,52", None), ("48-55", None), ("0-7", None), ("55-56", 56)]
)
def test_container_may_number_its_cores_as_the_host_does(found, root, monkeypatch, visible, absent):
    add_device(root, 12)
    add_device(root, 13)
    monkeypatch.setenv(VISIBLE, visible)
    assert [f"needs core {absent} " in failure.message for failure in found()] == [True] * bool(absent)


def test_share_of_a_range_is_one_that_no_other_worker_holds(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with ExitStack() as locks:
        monkeypatch.setattr(cores, "_locks", locks)
        assert [cores._claim_share(range(4, 9), 2) for _ in range(2)] == [range(4, 6), range(6, 8)]
        with pytest.raises(LoadError, match="Other workers hold"):
            cores._claim_share(range(4, 9), 2)
        locks.close()
        assert cores._claim_share(range(4, 9), 2) == range(4, 6)


@standin_only
def test_more_workers_than_cores_are_refused_with_the_number_that_fits(found, root):
    add_device(root)
    [failure] = found(top="minWorkers: 8\nmaxWorkers: 8\n")
    assert (failure.severity, failure.details["workers"], failure.details["host_cores"]) == ("error", 8, 4)
    assert "to 4 or fewer" in failure.hint


@standin_only
def test_absent_device_is_an_error_and_an_unknown_count_a_warning(found, root):
    assert [(f.kind, f.severity) for f in found()] == [("device_unavailable", "error")]
    add_device(root, cores=0)
    assert [(f.kind, f.severity) for f in found()] == [("device_unavailable", "warning")]


@standin_only
@pytest.mark.parametrize(("family", "kind"), [("Inf1", "artifact_format"), ("Inf2", "dependency_missing")])
def test_file_names_the_package_and_family_that_it_needs(found, root, compiled, archive, family, kind):
    add_device(root, family=family)
    archive.write("x.pt", (compiled("inf2") / "score.pt").read_bytes())
    [failure] = found("path: x.pt")
    assert failure.kind == kind
    assert failure.message.startswith("x.pt needs torch_neuronx, on an inf2 or trn instance")


@pytest.mark.parametrize(("env", "after"), [({}, "1"), ({NUM: "3"}, "3"), ({VISIBLE: "2"}, None)])
def test_operators_variables_are_never_overridden(tmp_path, monkeypatch, env, after):
    monkeypatch.setattr(os, "environ", dict(env))
    monkeypatch.setattr(cores, "_replaced", {})
    cores.reserve(Document(tmp_path / "model-config.yaml"))
    assert os.environ.get(NUM) == after


@given(st.integers(0, 60), st.lists(st.integers(1, 4), min_size=1, max_size=4))
def test_visible_cores_may_be_split_anywhere(first, lengths):
    parts, start = [], first
    for length in lengths:
        parts.append(f"{start}-{start + length - 1}" if length > 1 else str(start))
        start += length
    assert cores._core_range(",".join(parts)) == range(first, start)
    with pytest.raises(ValueError, match="not a run"):
        cores._core_range(",".join([*parts, str(start + 1)]))
