import shutil

import pytest

from tests.support.neuron_machines import Machine


@pytest.fixture(autouse=True)
def no_core_variables(monkeypatch):
    for name in ("NEURON_RT_NUM_CORES", "NEURON_RT_VISIBLE_CORES", "NEURON_LOGICAL_NC_CONFIG"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """Gives configs/neuron as compiled for a family. On hardware, every family is the host's own."""
    folders = {}

    def compiled_for(family):
        if family not in folders:
            home = tmp_path_factory.mktemp(family)
            folders[family] = Machine(home / "machine", family).compile(home / "example")
        return folders[family]

    return compiled_for


@pytest.fixture
def machine_of(compiled, archive, tmp_path):
    """Gives a machine of a family, and fills `archive` with the example."""

    def make(family, devices=(0,)):
        shutil.copytree(compiled(family), archive.folder, dirs_exist_ok=True)
        return Machine(tmp_path / "machine", family, devices)

    return make
