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
    "tests/cli/test_serve.py::test_nothing_starts",
    "tests/cuda",
    "tests/deploy",
    "tests/e2e",
    "tests/frontends/server",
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
    "tests/models/backends/llamacpp/test_gguf_serving.py",
    "tests/models/backends/llm_checks/test_llm_settings.py",
    "tests/models/backends/neuron/test_checks.py",
    "tests/models/backends/settings/test_references.py",
    "tests/models/backends/transformers/test_pipelines.py",
    "tests/models/tuning/test_onnx.py",
)

# Slow tests that get the mark `long`, by how their ids begin. CI keeps another of the same kind.
LONG = (
    "tests/cli/test_explain.py::test_real_restart_loop_is_explained_once[pass",
    "tests/deploy/test_image.py::test_keys_guard_the_server_and_a_start_after_a_kill_is_fresh",
    "tests/deploy/test_image.py::test_the_demo_is_packed_with_one_broken_model",
    "tests/deploy/test_replicas.py::test_a_browser_opens_each_replicas_page",
    "tests/deploy/test_replicas.py::test_a_kill_fails_only_the_requests",
    "tests/deploy/test_replicas.py::test_a_request_for_a_replica_that_died_unnoticed",
    "tests/deploy/test_replicas.py::test_a_weak_key_opens_nothing",
    "tests/deploy/test_replicas.py::test_the_proxy_does_not_start_without_a_key",
    "tests/e2e/test_commands.py::test_serve_ends_with_the_cause_when_a_load_fails_under_on_failure_exit[torch",
    "tests/e2e/test_demo.py::test_the_llm_demo_holds_a_streamed_chat_and_answers_from_documents[torchserve",
    "tests/e2e/test_eviction.py::test_kill_in_a_reload_marks_no_model",
    "tests/e2e/test_inference_faults.py::test_fault_costs_one_restart_at_most_and_none_when_isolated[loadbay-g",
    "tests/e2e/test_installation.py::test_a_vendored_mar_brings_loadbay",
    "tests/e2e/test_migration_demo.py",
    "tests/e2e/test_queues.py::test_worker_that_gains_a_sibling",
    "tests/e2e/test_replacement.py::test_new_version_of_an_archive_takes_over",
    "tests/e2e/test_survival.py::test_death_in_a_synchronous_registration",
    "tests/e2e/test_survival.py::test_load_that_silences_the_worker",
    "tests/e2e/test_survival.py::test_no_stop_by_an_operator_is_a_crash[torchserve",
    "tests/e2e/test_survival.py::test_of_two_loads_that_die_together",
    "tests/e2e/test_survival.py::test_workers_load_one_model_in_turn",
    "tests/models/backends/deepspeed/test_engine_ranks.py::test_check_load_fails_on_what_only",
    "tests/models/backends/deepspeed/test_engine_ranks.py::test_pretrained_models_equal",
    "tests/models/backends/deepspeed/test_engine_ranks.py::test_ranks_that_failed_to_form",
    "tests/models/backends/deepspeed/test_engine_ranks.py::test_without_a_compiler",
    "tests/models/backends/neuron/test_serving.py::test_busy_cores_are_named",
    "tests/models/backends/neuron/test_serving.py::test_each_shortage_is_named",
    "tests/models/backends/neuron/test_serving.py::test_plain_handler_that_loads_four",
    "tests/models/backends/neuron/test_serving.py::test_the_same_four_models",
    "tests/models/backends/neuron/test_serving.py::test_workers_divide_a_containers_cores",
)


def pytest_configure(config):
    config.addinivalue_line("markers", "only_under(frontend): the other frontend has no such behaviour")
    config.addinivalue_line("markers", "long_under(frontend): `long` under this frontend")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out Java, ranks, downloads and slow tests")


def pytest_ignore_collect(collection_path, config):
    """Importing the files that are left out would itself take long."""
    if config.getoption("quick") and os.path.relpath(collection_path, config.rootpath) in NOT_QUICK:
        return True
    return None


def _is_under(item, mark):
    """Whether the item's frontend is one that its closest such mark names. None without the mark."""
    found, params = item.get_closest_marker(mark), item.callspec.params if hasattr(item, "callspec") else {}
    return params["frontend"] in found.args if found and "frontend" in params else None


@pytest.hookimpl(tryfirst=True)  # `-m` must see the marks.
def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if _is_under(item, "only_under") is not False]
    for item in items:
        if item.nodeid.startswith(LONG) or _is_under(item, "long_under"):
            item.add_marker(pytest.mark.long)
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


@pytest.fixture(scope="module", params=["loadbay", "torchserve"])
def frontend(request):
    """A test that uses it runs under both. See the marks `only_under` and `long_under`."""
    from tests.support.frontends import FRONTENDS

    return FRONTENDS[request.param]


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
