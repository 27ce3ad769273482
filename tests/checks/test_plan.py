import resource

import psutil
import pytest

from loadbay.checks import plan
from loadbay.checks.plan import WORKER_BYTES, Estimate, make_plan
from loadbay.cli.plan_table import show_plan
from loadbay.engine.lifecycle import ledger
from loadbay.engine.lifecycle.ledger import Ledger
from loadbay.frontends.torchserve.deployment import JVM_BYTES
from loadbay.host.gpus import frontend_gpu_count
from loadbay.host.memory import Room
from loadbay.host.processors import cpu_count
from tests.support.entries import config_of

FOUR = "minWorkers: 4\nmaxWorkers: 4"
GIB = 1 << 30


def leave(monkeypatch, free):
    for module in (plan, ledger):
        monkeypatch.setattr(module, "free_memory", lambda: Room(free, "under the container's 4.0 GiB limit"))


def test_mapped_weights_count_once_and_private_ones_in_every_worker(archive, capsys):
    archive.scaler("net.pt", width=16)
    archive.write("own.bin", b"x" * 100)
    models = {
        "a": "path: net.pt",
        "b": "path: ./net.pt",
        "c": "path: own.bin, class: 'm:M'",
        "d": "path: no.pt",
    }
    made = make_plan(config_of(archive, FOUR, **models))
    assert made.required_bytes == JVM_BYTES + 4 * WORKER_BYTES + 1024 + 4 * 100
    mapped = {"bytes": 1024, "device": "cpu", "shared": True}
    assert made.to_dict()["models"] == {
        "a": mapped,
        "b": mapped,
        "c": mapped | {"bytes": 100, "shared": False},
    }
    show_plan(made)
    assert "file counted above" in capsys.readouterr().out


@pytest.mark.parametrize("budget", [True, False])
def test_the_plan_names_the_models_that_do_not_fit(archive, monkeypatch, budget):
    for name in "abc":
        archive.scaler(f"{name}.pt", width=16)
    leave(monkeypatch, JVM_BYTES + 4 * WORKER_BYTES + (GIB if budget else 2000))
    head = FOUR + "\nloadbay: {memory_budget: 2000}" * budget
    config = config_of(archive, head, a="path: a.pt, load: lazy", b="path: b.pt", c="path: c.pt")
    found = [(f.model, f.severity, f.details["free_bytes"]) for f in make_plan(config).failures]
    assert found == [("c", "error", 976), ("a", "warning", 976)]


@pytest.mark.parametrize(
    ("head", "count"),
    [
        ("minWorkers: 7\nmaxWorkers: 9", 7),
        ("minWorkers: 7", 0),
        ("maxWorkers: 7", 0),
        ("minWorkers: '7'\nmaxWorkers: 7", 0),
    ],
)
def test_workers_are_counted_as_torchserve_counts_them(archive, monkeypatch, head, count):
    def counted():
        return config_of(archive, head, a="path: a.pt").deployment.workers.count

    assert counted() == (count or frontend_gpu_count() or cpu_count())
    monkeypatch.setenv(
        "TS_CONFIG_FILE", str(archive.write("ts.properties", "default_workers_per_model = 5\r\n"))
    )
    monkeypatch.setenv("TS_DEFAULT_WORKERS_PER_MODEL", "7")
    assert counted() == (count or 5)
    archive.write("ts.properties", "default_workers_per_model=5\nenable_envvars_config=True")
    assert counted() == (count or 7)


def test_a_refusal_has_this_configs_numbers(archive, monkeypatch):
    leave(monkeypatch, GIB // 2)
    config = config_of(archive, FOUR, ocr="path: ocr.pt")
    [failure] = Ledger().shortages(config.specs["ocr"], Estimate(2 * GIB, False), config)
    assert failure.message == "ocr.pt needs 2.0 GiB, and 512 MiB is free under the container's 4.0 GiB limit."
    assert failure.retryable
    assert "from 4 to 1" in failure.hint


@pytest.mark.parametrize("budget", [True, False])
def test_a_file_that_the_worker_already_maps_is_free_and_another_is_not(archive, monkeypatch, budget):
    leave(monkeypatch, (9 if budget else 3) * GIB)
    config = config_of(archive, "loadbay: {memory_budget: 3GiB}" * budget, a="path: a.pt")
    first, second = (Estimate(2 * GIB, True, (0, inode)) for inode in (1, 2))
    assert list(Ledger([first]).shortages(config.specs["a"], first, config)) == []
    [failure] = Ledger([first, first]).shortages(config.specs["a"], second, config)
    assert (failure.retryable, failure.details["free_bytes"]) == (not budget, GIB)


def test_an_address_space_limit_refuses_a_mapping(archive):
    config = config_of(archive, a="path: a.pt")
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + GIB, before[1]))
    try:
        [failure] = Ledger().shortages(config.specs["a"], Estimate(2 * GIB, True), config)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert "address-space limit" in failure.message
