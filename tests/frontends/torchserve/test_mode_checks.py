from pathlib import Path

import pytest

import loadbay
from loadbay.checks.plan import (
    FORK_SERVER_BYTES,
    PROCESS_BYTES,
    WORKER_BYTES,
    estimate,
    make_plan,
)
from loadbay.cli.plan_table import show_plan
from loadbay.frontends.torchserve.deployment import JVM_BYTES
from loadbay.frontends.torchserve.mode_checks import check_rank_ports, check_serving_mode, siblings_warning
from loadbay.testing import Client
from tests.checks.test_plan import FOUR, leave
from tests.support.configs import inspect, read_config
from tests.support.entries import config_of

QUEUES = "continuousBatching: true\nbatchSize: 64\nmaxBatchDelay: 1"
ONE = "minWorkers: 1\nmaxWorkers: 1"


@pytest.fixture(autouse=True)
def net(archive):
    archive.scaler("net.pt", width=16)


def test_a_config_with_queues_is_clean(archive):
    config = config_of(
        archive, f"{ONE}\n{QUEUES}", a="path: net.pt, timeout: 300, max_queue: 63, isolate: true"
    )
    assert inspect(config.folder).failures == ()


def test_queues_with_several_workers_are_warned_of_in_the_check_and_the_report(archive):
    config = config_of(archive, f"{FOUR}\n{QUEUES}", a="path: net.pt")
    warning = siblings_warning(config)
    assert (warning.severity, warning.where) == ("warning", "model-config.yaml:3")
    assert inspect(config.folder).failures == (warning,)
    with Client(config.folder) as client:
        report = client.get("_status").json()
    assert (report["state"], report["failures"]) == ("ready", [warning.to_dict()])


@pytest.mark.parametrize(
    ("head", "entry", "words"),
    [
        ("", "timeout: 120", "`timeout` (120 s) is not under `responseTimeout` (120 s)"),
        ("responseTimeout: 6", "timeout: 6.5", "`timeout` (6.5 s) is not under `responseTimeout` (6 s)"),
        ("responseTimeout: 6", "timeout: 5", None),
        ("", "max_queue: 1", "at most `batchSize` (1)"),
        (QUEUES, "max_queue: 64", "at most `batchSize` (64)"),
        ("batchSize: 8", "max_queue: 7", None),
    ],
)
def test_a_limit_that_cannot_be_reached_is_warned_of(archive, head, entry, words):
    found = list(check_serving_mode(config_of(archive, f"{ONE}\n{head}", a=f"path: net.pt, {entry}")))
    assert [(f.model, f.severity, words in f.message) for f in found] == [("a", "warning", True)] * bool(
        words
    )


@pytest.mark.parametrize(
    ("head", "is_warned"),
    [
        ("maxBatchDelay: 0\nbatchSize: 8", True),
        ("maxBatchDelay: 0\nbatchSize: 64\ncontinuousBatching: true", True),
        ("maxBatchDelay: 0", False),  # A batch of one is full at once.
        ("batchSize: 8", False),
    ],
)
def test_a_delay_of_zero_that_torchserve_reads_as_100_ms_is_warned_of(archive, head, is_warned):
    found = inspect(config_of(archive, f"{ONE}\n{head}", a="path: net.pt").folder).failures
    assert [(f.severity, f.where, "100 ms" in f.message) for f in found] == [
        ("warning", "model-config.yaml:3", True)
    ] * is_warned


@pytest.mark.parametrize(
    ("torchrun", "env", "is_warned"),
    [
        ("", {}, True),
        ("rdzv-endpoint: '127.0.0.1:0'", {}, True),
        ("rdzv-conf: store_type=file", {}, True),  # TorchServe never passes it on.
        ("", {"PET_RDZV_CONF": "store_type=file"}, True),
        ("", {"PET_RDZV_CONF": "store_type=file", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}, False),
        ("rdzv-backend: loadbay", {}, False),
    ],
)
def test_check_says_how_to_close_the_ports_of_ranks(archive, monkeypatch, torchrun, env, is_warned):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    config_of(
        archive, f"{ONE}\nparallelType: tp\ntorchrun: {{nproc-per-node: 1, {torchrun}}}", a="path: net.pt"
    )
    found = [one for one in loadbay.check(archive.folder).failures if "every interface" in one.message]
    assert [(one.severity, "`rdzv-backend: loadbay`" in one.hint) for one in found] == [
        ("warning", True)
    ] * is_warned


def test_no_shipped_config_turns_on_continuous_batching_or_opens_a_port():
    files = list((Path(__file__).parents[3] / "configs").glob("*/model-config.yaml"))
    assert len(files) >= 3
    for config in (read_config(file.parent, file.name, lambda _: {}) for file in files):
        assert not config.document.top_level("continuousBatching", False)
        assert not list(check_rank_ports(config))


@pytest.mark.parametrize("isolate", ["true", "false"])
def test_what_cannot_be_isolated_says_why(archive, isolate):
    config = config_of(
        archive,
        "parallelType: tp\ntorchrun: {nproc-per-node: 2}",
        split=f"path: org/chat, task: text-generation, isolate: {isolate}",
        core=f"path: net.pt, backend: neuron, isolate: {isolate}",
        plain=f"path: net.pt, isolate: {isolate}",
    )
    errors = {f.model: f.message for f in config.failures if f.severity == "error"}
    if isolate == "true":
        assert errors.keys() == {"split", "core"}
        assert "split over the worker's ranks" in errors["split"] and "NeuronCores" in errors["core"]
    else:
        assert not errors


def test_the_plan_counts_a_process_in_each_worker_and_still_shares_the_weights(archive, capsys):
    models = {"a": "path: net.pt", "b": "path: net.pt, isolate: true", "c": "class: 'm:M', isolate: true"}
    plan = make_plan(config_of(archive, FOUR, **models))
    assert (
        plan.required_bytes == JVM_BYTES + 4 * (WORKER_BYTES + FORK_SERVER_BYTES + 2 * PROCESS_BYTES) + 1024
    )
    listed = [row.get("process_bytes") for row in plan.to_dict()["models"].values()]
    assert listed == [None, PROCESS_BYTES, PROCESS_BYTES]
    show_plan(plan)
    assert capsys.readouterr().out.count("its own process") == 2


def test_a_process_that_does_not_fit_is_named(archive, monkeypatch):
    leave(monkeypatch, JVM_BYTES + 4 * (WORKER_BYTES + FORK_SERVER_BYTES) + 5 * PROCESS_BYTES)
    config = config_of(archive, FOUR, a="path: net.pt, isolate: true", b="class: 'm:M', replicas: 2")
    [failure] = make_plan(config).failures
    assert (failure.model, failure.details["requested_bytes"]) == ("b", 8 * PROCESS_BYTES)
    assert failure.message.startswith("b needs") and "fewer `replicas`" in failure.hint


def test_an_estimate_follows_the_entry_unless_it_is_told(archive):
    plain, isolated = config_of(
        archive, ONE, a="path: net.pt", b="path: net.pt, isolate: true"
    ).specs.values()
    assert [estimate(plain).process_bytes, estimate(isolated, isolated=False).process_bytes] == [0, 0]
    assert estimate(plain, isolated=True).process_bytes == estimate(isolated).process_bytes == PROCESS_BYTES
