"""Simulated traffic through the real draw and the real test, with no models."""

import random
from collections import Counter

import pytest

from loadbay.engine.lifecycle import splits
from loadbay.engine.lifecycle.store import ModelStore, Slot
from loadbay.engine.releases.results import Results

ERROR = {"type": "InferenceFailure", "message": "no", "time": "", "request_id": "1"}


def simulate(weights, error_rate, requests, seed, sticky=False):
    """Gives the withdrawn members, and how many requests each member had failed by then."""
    slots = {name: Slot(None, "ready") for name in weights} | {"all": Slot(None, "ready", split=weights)}
    store = ModelStore(slots, [], lambda *_: None, lambda _: None)
    results, chance, failed = (
        Results(store, lambda _: None, lambda _: None),
        random.Random(-seed - 1),
        Counter(),
    )
    splits._random.seed(seed + 10**6)
    for number in range(requests):
        draw = results.draw("all", f"{seed}-{number}" if sticky else "")
        has_failed = chance.random() < error_rate(draw.model, number)
        failed[draw.model] += has_failed
        results.count(draw, ERROR if has_failed else None)
        if store["all"].withdrawn:
            break
    return set(store["all"].withdrawn), failed


@pytest.fixture(params=[20, pytest.param(100, marks=pytest.mark.long)])
def seeds(request):
    return range(request.param)


@pytest.mark.parametrize("share", [1, 10, 50, 90, 99, 99.99])
@pytest.mark.parametrize(("others_fail", "breaks_at"), [(0, 0), (0.05, 0), (0, 500)])
def test_a_member_that_always_fails_is_withdrawn_within_20_requests(seeds, share, others_fail, breaks_at):
    def error_rate(member, number):
        return number >= breaks_at if member == "bad" else others_fail

    for seed in seeds:
        withdrawn, failed = simulate({"good": 100 - share, "bad": share}, error_rate, 10_000, seed)
        assert withdrawn == {"bad"} and failed["bad"] <= 20, (seed, failed)


def test_a_small_broken_canary_is_withdrawn_as_soon_as_its_share_allows(seeds):
    for seed in seeds:
        withdrawn, _ = simulate({"good": 90, "bad": 10}, lambda member, _: member == "bad", 250, seed)
        assert withdrawn == {"bad"}, seed


@pytest.mark.parametrize("sticky", [False, True])
def test_a_member_that_fails_a_fifth_of_its_requests_is_withdrawn(seeds, sticky):
    rates = {"a": 0.01, "b": 0.01, "bad": 0.2}
    for seed in seeds:
        weights = {"a": 45, "b": 45, "bad": 10}
        assert simulate(weights, lambda member, _: rates[member], 10_000, seed, sticky)[0] == {"bad"}


EQUAL = {
    "rare": lambda *_: 0.02,
    "half": lambda *_: 0.5,
    "always": lambda *_: 1,
    "outages": lambda _, number: number % 500 > 400,
    "blips": lambda _, number: number % 100 < 4,
}


@pytest.mark.parametrize("share", [1, 10, 50])
@pytest.mark.parametrize("errors", EQUAL)
@pytest.mark.parametrize(("runs", "requests"), [(2, 2000), pytest.param(5, 10_000, marks=pytest.mark.long)])
def test_a_member_as_good_as_the_others_is_never_withdrawn(share, errors, runs, requests):
    for seed in range(runs):
        assert not simulate({"a": 100 - share, "b": share}, EQUAL[errors], requests, seed)[0], seed


def test_a_key_moves_only_as_far_as_the_weights_require():
    def members(**weights):
        return [splits.pick_by_key(weights, f"user-{number}") for number in range(4000)]

    before = members(a=60, b=30, c=10)
    assert [before.count(name) / 4000 for name in "abc"] == pytest.approx([0.6, 0.3, 0.1], abs=0.025)
    assert before == members(c=1, b=3, a=6)
    assert {new for old, new in zip(before, members(a=60, b=30, c=40), strict=True) if old != new} == {"c"}
    assert {old for old, new in zip(before, members(a=60, c=10), strict=True) if old != new} == {"b"}
