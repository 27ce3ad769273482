"""How the `batchSize` slots are shared under `continuousBatching`."""

from collections import Counter

import pytest

from loadbay.failures.request_errors import ModelBusy
from loadbay.frontends.torchserve.rows import BatchRow
from loadbay.frontends.torchserve.slots import admit


def row(model, request_id=""):
    return BatchRow(request_id, "http", arrived=0, model=model)


def flood(models, slots, now=1, has_own_limit=lambda _: False):
    """Each model's requests arrive one in each round, and none is ever answered."""
    held = []
    for model in models:
        for new in admit([*held, row(model)], slots, now, has_own_limit, lambda *_: None):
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


@pytest.mark.parametrize(("now", "refusals"), [(0.01, {}), (1, {"6": ModelBusy, "7": ModelBusy})])
def test_a_burst_waits_for_a_quick_model_and_is_refused_by_a_slow_one(now, refusals):
    rows, refused = [row("a", str(number)) for number in range(8)], {}
    assert admit(rows, 8, now, lambda _: False, refused.__setitem__) == rows[:6]
    assert {request_id: type(error) for request_id, error in refused.items()} == refusals
