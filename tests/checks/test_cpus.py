import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

import loadbay
from loadbay.checks import cpus
from loadbay.host import processors
from tests.support.configs import read_config

RANKS = "parallelType: tp\ntorchrun: {nproc-per-node: 2, rdzv-backend: loadbay}\n"


@pytest.fixture
def host(monkeypatch):
    """Pretend to a host of 64 CPUs, where CPU n and CPU n + 32 are threads of one core."""

    def pretend(allowed, quota=()):
        for module in (processors, cpus):
            monkeypatch.setattr(module, "allowed_cpus", lambda: frozenset(allowed))
        monkeypatch.setattr(processors, "cpu_limits", lambda: quota)
        monkeypatch.setattr(cpus, "cores", lambda some: list({cpu % 32 for cpu in some}))
        monkeypatch.setattr(os, "cpu_count", lambda: 64)

    return pretend


def configure(archive, workers, more=""):
    archive.scaler("a.pt")
    archive.config(f"minWorkers: {workers}\nmaxWorkers: {workers}\n{more}models: {{a: {{path: a.pt}}}}\n")
    return read_config(archive.folder, "model-config.yaml", discover=lambda _: {})


@pytest.mark.parametrize(
    ("allowed", "quota", "workers", "ranks", "threads"),
    [
        (64, (), 1, "", 32),
        (8, (), 2, "", 4),
        (64, (6,), 1, "", 6),
        (64, (12,), 2, RANKS, 3),
        (2, (), 4, "", 1),
    ],
)
def test_threads_are_divided_among_workers_and_ranks(archive, host, allowed, quota, workers, ranks, threads):
    host(range(allowed), quota)
    deployed = configure(archive, workers, ranks).deployment.workers
    assert cpus.threads_each(deployed.count * deployed.ranks) == threads


@pytest.mark.parametrize(
    ("allowed", "quota", "workers", "words"),
    [([3], (), 1, "All 2 ranks are pinned to CPU 3"), (range(8), (3,), 2, "4 ranks would share 3 CPUs")],
)
def test_crowded_ranks_get_a_warning(archive, host, allowed, quota, workers, words):
    host(allowed, quota)
    configure(archive, workers, RANKS)
    [warning] = [one for one in loadbay.check(archive.folder).failures if "spin" in one.message]
    assert (warning.kind, warning.severity) == ("parallelism", "warning")
    assert warning.message.startswith(words)


def test_ranks_with_a_cpu_each_get_no_warning(archive, host):
    host([0, 1])
    assert not list(cpus.check_cpus(configure(archive, 1, RANKS)))


@given(st.integers(1, 12), st.integers(1, 2), st.integers(2, 8))
def test_ranks_share_no_core_while_there_are_enough(count, width, ranks):
    by_core = [[core + count * thread for thread in range(width)] for core in range(count)]
    shares = [cpus.cpus_of_rank(rank, ranks, by_core) for rank in range(ranks)]
    assert all(shares) and set().union(*shares) == set(range(count * width))
    if count * width >= ranks:
        assert sum(map(len, shares)) == count * width
    if count >= ranks:
        assert all(set(core) <= share for share in shares for core in by_core if core[0] in share)


def test_a_cores_threads_are_grouped(tmp_path):
    for cpu in range(4):
        (folder := tmp_path / f"cpu{cpu}" / "topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % 2},{cpu % 2 + 2}\n")
    assert processors.cores([3, 2, 1, 0, 9], tmp_path) == [[0, 2], [1, 3], [9]]
