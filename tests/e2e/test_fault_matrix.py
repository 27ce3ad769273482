"""Every fault at once, in one worker of each frontend, under a real memory limit."""

import re
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import yaml

from loadbay.failures import Kind
from tests.support.archives import Archive, eventually, failure_of
from tests.support.faults import FAULTS, IMPORTS, cramped_host

pytestmark = pytest.mark.long_under("torchserve")


@pytest.fixture(scope="module")
def matrix(frontend, tmp_path_factory):
    home = tmp_path_factory.mktemp("matrix")
    archive = Archive(home / "archive")
    archive.scaler("healthy.pt")
    models, source = {"healthy": {"path": "healthy.pt"}}, IMPORTS + "from loadbay import Model\n"
    for fault in FAULTS:
        models[fault.name] = entry = dict(fault.entry)
        if fault.file:
            fault.file(path := home / f"{fault.name}.pt")  # outside the archive, which would copy it
            entry["path"] = str(path)
        if fault.load:
            source += f"class {fault.name}(Model):\n    def load(self):\n        {fault.load}\n"
            entry["class"] = f"faulty:{fault.name}"
    archive.write("faulty.py", source)
    archive.config(yaml.safe_dump({"minWorkers": 1, "maxWorkers": 1, "models": models}, sort_keys=False))

    with ExitStack() as stack:
        env, in_cgroup = stack.enter_context(cramped_host(home))
        server = stack.enter_context(frontend.serve(archive.folder, home, env=env, wait=False))
        # Under RLIMIT_AS, growth is refused with an error; in a cgroup, the kernel kills the worker.
        expected = {fault.name: (fault.kind, fault.fatal) for fault in FAULTS}
        if not in_cgroup:
            expected["growth_past_the_memory_limit"] = ("host_memory", False)
        eventually(lambda: server.restarts() >= sum(fatal for _, fatal in expected.values()), 240)
        server.wait_until_loaded()
        yield server, expected


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_fault_is_named_and_its_neighbour_answers(matrix, fault):
    server, expected = matrix
    if fault.name == "torchscript_as_a_state_dict" and torch.__version__ < "2":
        pytest.skip("this torch.load opens TorchScript even with weights_only")
    failure = failure_of(server.post(fault.name, json=[[1, 1]]))
    assert (failure["kind"], failure["model"]) == (expected[fault.name][0], fault.name), failure
    assert server.post("healthy", json=[[1, 1]]).json() == [[2, 2]]


def test_crash_is_reported_with_its_native_output_and_no_traceback(matrix):
    failure = failure_of(matrix[0].post("abort", json=[1]))
    assert "Aborted" in failure["message"]
    assert "last words" in failure["details"]["output"]
    assert 'File "' not in failure["details"]["output"]


def test_file_over_the_limit_is_refused_before_it_is_read(matrix):
    failure = failure_of(matrix[0].post("file_over_the_memory_limit", json=[1]))
    assert (failure["cause"], failure["details"]["requested_bytes"]) == (None, 4 << 30)


def test_each_fatal_fault_costs_one_restart(matrix):
    server, expected = matrix
    assert server.restarts() == sum(fatal for _, fatal in expected.values())


def test_matrix_has_every_kind_of_a_cpu_host_and_is_the_one_in_the_docs():
    assert set(Kind) - {fault.kind for fault in FAULTS} == {Kind.DEVICE_MEMORY}
    page = (Path(__file__).parents[2] / "contributing/testing.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (.+) \|$", page.partition("## The fault matrix")[2], re.MULTILINE)
    assert {(kind, what) for kind, faults in rows for what in faults.split(", ")} == {
        (fault.kind, f"**{fault.what}**" if fault.fatal else fault.what) for fault in FAULTS
    }
