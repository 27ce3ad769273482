import pytest

from loadbay.frontends.torchserve import pacing


class Rounds:
    """A pacer on a clock that only the test moves."""

    def __init__(self):
        self.now, self.pacer = 100.0, pacing.Pacer()

    def monotonic(self):
        return self.now

    def run(self, cost, arrivals=0, answers=0, held=3):
        """One round, which the frontend took `cost` to send. Gives how long the worker kept it."""
        self.now += cost
        self.pacer.begin_round(arrivals)
        self.now += (kept := self.pacer.seconds_to_wait())
        self.pacer.end_round(answers, held)
        return kept


@pytest.fixture
def rounds(monkeypatch):
    monkeypatch.setattr(pacing, "time", rounds := Rounds())
    return rounds


@pytest.mark.parametrize("cost", [0.0003, 0.002, 0.01])
def test_rounds_take_under_a_tenth_of_the_time_whatever_each_costs(rounds, cost):
    kept = [rounds.run(cost) for _ in range(20)][-1]
    assert cost / (cost + kept) < 0.1


def test_one_delayed_round_does_not_slow_the_next(rounds):
    usual = [rounds.run(0.0003) for _ in range(20)][-1]
    assert rounds.run(0.5) == usual


def test_rounds_are_short_after_an_answer_until_its_client_is_back(rounds):
    usual = rounds.run(0.0003, answers=1)
    assert rounds.run(0.0003) < usual / 5
    assert rounds.run(0.0003, arrivals=1) == usual


def test_client_that_does_not_come_back_is_soon_forgotten(rounds):
    usual = rounds.run(0.0003, answers=1)
    assert [rounds.run(0.0003) for _ in range(12)][-1] == usual
