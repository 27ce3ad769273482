import gc
import os
import shutil
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from loadbay.host.processes.launcher import launcher
from tests.support.archives import Archive
from tests.support.repositories import Repository

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# What `--quick` leaves out: folders, files and tests, by how their ids begin.
NOT_QUICK = (
    # Java, or other programs and hardware
    "tests/cli/test_explain.py::test_real_",
    "tests/cli/test_serve.py::test_a_taken_port",
    "tests/cuda",
    "tests/deploy",
    "tests/e2e",
    "tests/frontends/torchserve/test_key_checks.py::test_we_refuse_the_same_yaml_as_the_real_frontend",
    "tests/models/backends/neuron/test_serving.py",
    "tests/release/test_released_serving.py",
    # Ranks
    "tests/models/backends/deepspeed/test_engine_ranks.py",
    # Downloads and installs
    "tests/files/downloads",
    "tests/files/huggingface",
    "tests/models/backends/handler/test_environment.py",
    # Slow, mostly because they start processes or wait
    "tests/api/test_schemas_and_tools.py",
    "tests/engine/isolation",
    "tests/engine/lifecycle/test_eviction.py",
    "tests/engine/lifecycle/test_independence.py",
    "tests/engine/lifecycle/test_properties.py",
    "tests/engine/lifecycle/test_replacement.py",
    "tests/host/processes",
    "tests/models/backends/handler/test_own_process.py",
    "tests/models/backends/llm_checks/test_llm_settings.py",
    "tests/models/backends/neuron/test_checks.py",
    "tests/models/backends/settings/test_references.py",
    "tests/models/backends/transformers/test_pipelines.py",
    "tests/models/tuning/test_onnx.py",
)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out Java, ranks, downloads and slow tests")


def pytest_ignore_collect(collection_path, config):
    """Importing the files that are left out would itself take long."""
    if config.getoption("quick") and os.path.relpath(collection_path, config.rootpath) in NOT_QUICK:
        return True
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid.startswith(NOT_QUICK)])
        items[:] = [item for item in items if not item.nodeid.startswith(NOT_QUICK)]


@pytest.fixture(autouse=True, scope="session")
def private_state_dir(tmp_path_factory):
    os.environ["LOADBAY_STATE_DIR"] = str(tmp_path_factory.mktemp("state"))
    os.environ["LOADBAY_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="module")
def garbage_of_earlier_modules():
    gc.unfreeze()
    gc.collect()


@pytest.fixture(autouse=True)
def quick_collections():
    """As in a worker. Or else each unloaded model's collection would walk all that tests have imported."""
    gc.freeze()


@pytest.fixture(autouse=True)
def lasting_fork_server(request, monkeypatch):
    """A new one would import torch again for each client."""
    if not request.node.get_closest_marker("stops_fork_server"):
        stop = launcher.stop_idle_servers
        monkeypatch.setattr(
            launcher, "stop_idle_servers", lambda seconds=0, **_: stop(seconds, keep_plain=lambda: True)
        )


@pytest.fixture
def archive(tmp_path, lasting_fork_server):
    """An empty archive folder. The clients that it opens are closed after the test."""
    with ExitStack() as clients:
        yield Archive(tmp_path / "archive", clients)


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Stands in for NVIDIA's driver: an nvidia-smi that lists GPUs with these many MiB free."""

    def install(*free, capability=8.0):
        rows = "".join(f"echo '{n}, GPU-{n}abc, {mib}, {capability}'\n" for n, mib in enumerate(free))
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\n{rows}")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr("torch.version.cuda", "12.8")

    return install


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver

    if not (driver := shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    for argument in ("--headless=new", "--no-sandbox", "--disable-dev-shm-usage"):
        options.add_argument(argument)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        yield chromium


@pytest.fixture
def repository(archive, tmp_path):
    """The `archive` follows it."""
    repository = Repository(tmp_path / "repository")
    archive.config(f"loadbay: {{repository: {repository.folder}}}")
    return repository
