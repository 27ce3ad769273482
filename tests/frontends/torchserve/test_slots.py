"""How the `batchSize` slots are shared under `continuousBatching`."""

from collections import Counter

import pytest

from loadbay.failures.request_errors import ModelBusy
from loadbay.model import Request
from loadbay.api.job import Job
from loadbay.frontends.torchserve.batch_row import BatchRow
from loadbay.api.pending import Pending
from loadbay.frontends.torchserve.slots import admit


def row(model):
    return BatchRow(model, Pending(Job(model, Request(b"")), None), "http", arrived=0)


def flood(models, slots, now=1, has_own_limit=lambda _: False):
    """Each model's requests arrive one in each round, and none is ever answered."""
    held = []
    for model in models:
        for new in admit([*held, row(model)], slots, now, has_own_limit):
            new.is_submitted = True
            held.append(new)
    return Counter(one.model for one in held)


@pytest.mark.parametrize(("slots", "share"), [(1, 1), (2, 1), (8, 6), (64, 48)])
def test_one_model_takes_about_three_quarters(slots, share):
    assert flood("a" * 100, slots) == {"a": share}


@pytest.mark.parametrize("models", ["a" * 99 + "b" * 99 + "c" * 99, "abcdefgh" * 99])
def test_several_slow_models_still_leave_a_slot(models):
    assert 56 < flood(models, 64).total() < 64


def test_max_queue_replaces_the_share():
    assert flood("a" * 8, 8, has_own_limit=lambda _: True) == {"a": 8}


@pytest.mark.parametrize(("now", "outcome"), [(0.01, type(None)), (1, ModelBusy)])
def test_a_burst_waits_for_a_quick_model_and_is_refused_by_a_slow_one(now, outcome):
    rows = [row("a") for _ in range(8)]
    assert admit(rows, 8, now, lambda _: False) == rows[:6]
    assert [type(one.jobs[0].outcome) for one in rows[6:]] == [outcome] * 2
