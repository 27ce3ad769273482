import pytest
import torch

from loadbay.engine.runtime import threads
from loadbay.models.ranks.rank_group import RankGroup
from tests.support.configs import read_config

TORCHRUN = {"TORCHELASTIC_RUN_ID": "zoo_9000", "OMP_NUM_THREADS": "1"}


@pytest.mark.parametrize(
    ("environment", "config", "chosen"),
    [
        ({}, "", [5]),
        (TORCHRUN, "", [5]),
        ({"OMP_NUM_THREADS": "1"}, "", []),
        ({"MKL_NUM_THREADS": "3"}, "", []),
        (TORCHRUN, "torchrun: {OMP_NUMBER_THREADS: 1}", []),
    ],
)
def test_threads_are_sized_unless_the_user_set_them(archive, monkeypatch, environment, config, chosen):
    calls = []
    monkeypatch.setattr(threads.os, "environ", dict(environment))
    monkeypatch.setattr(threads, "threads_each", lambda _: 5)
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    archive.config(config)
    threads.take_cpus(read_config(archive.folder, "model-config.yaml", discover=lambda _: {}), 1, RankGroup())
    assert calls == chosen
