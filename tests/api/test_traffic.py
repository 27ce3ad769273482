import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadbay.api.traffic import Batches, Traffic, tallies

latencies = st.lists(st.floats(1e-4, 1e3), min_size=1)


def count(traffic, durations, status=200):
    for seconds in durations:
        traffic.count("a", status, seconds)
    return traffic


@given(latencies, st.sampled_from([0.5, 0.95, 0.99]))
def test_quantile_is_near_the_true_one_and_ignores_refusals(durations, share):
    tally = tallies(count(count(Traffic(), durations), [0] * 50, status=503).rows())["a"]
    true = sorted(durations)[math.ceil(share * len(durations)) - 1]
    assert tally.quantile(share) == pytest.approx(true, rel=0.15)
    assert tally.errors == 50


@given(latencies, latencies)
def test_increment_holds_exactly_the_later_requests(earlier, later):
    traffic = count(Traffic(), earlier)
    then = traffic.copy()
    tally = tallies(count(traffic, later).rows_since(then))["a"]
    assert tally.seconds == pytest.approx(sum(later))
    for bound in (0.0025, 1, 25, math.inf):
        assert tally.within(bound) == sum(seconds <= bound for seconds in later)


def test_increment_holds_exactly_the_later_batches():
    traffic = Traffic()
    for model in ("a", "quiet"):
        traffic.count_batch(model, [8, 8], 8)
    then = traffic.copy()
    traffic.count_batch("a", [0.5, 0.25, 0], 2)
    traffic.count_batch("a", [1], 3)
    assert traffic.batches_since(then) == {"a": Batches(2, 4, queue_seconds=1.75, compute_seconds=5)}
