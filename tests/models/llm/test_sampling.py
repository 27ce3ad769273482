from collections import Counter

import pytest
import torch

from loadbay.models.llm.sampling import Sampler, Sampling

LOGITS = torch.tensor([0.15, 0.5, 0.05, 0.3]).log()


def draws(count, logits=LOGITS, **settings):
    sampler = Sampler(Sampling(**settings))
    return [sampler.choose(logits) for _ in range(count)]


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"temperature": 1}, [0.15, 0.5, 0.05, 0.3]),
        ({"temperature": 0.5}, [0.062, 0.685, 0.007, 0.247]),
        ({"temperature": 1, "top_p": 0.7}, [0, 0.625, 0, 0.375]),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 3}, [0.158, 0.526, 0, 0.316]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"temperature": 1, "min_p": 0.5}, [0, 0.625, 0, 0.375]),
        ({"temperature": 1, "logit_bias": {1: -100}}, [0.3, 0, 0.1, 0.6]),
    ],
)
def test_tokens_are_drawn_with_the_right_odds(settings, shares):
    counts = Counter(draws(3000, seed=1, **settings))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(shares, abs=0.03)
    assert all(counts[token] == 0 for token, share in enumerate(shares) if not share)


@pytest.mark.parametrize("seed", [0, -1, 2**70])
def test_any_seed_repeats_its_draws(seed):
    assert draws(40, temperature=1, seed=seed) == draws(40, temperature=1, seed=seed)
    assert draws(40, temperature=1, seed=seed) != draws(40, temperature=1, seed=seed + 1)


def test_penalties_count_once_or_each_time():
    logits = torch.tensor([2.5, 1.0, 0.0])
    assert draws(4, logits, presence_penalty=2) == [0, 1, 0, 0]
    assert draws(4, logits, frequency_penalty=1) == [0, 0, 1, 0]


def test_logits_that_are_not_numbers_give_no_token():
    with pytest.raises(FloatingPointError):
        draws(1, torch.tensor([1, float("nan")]))
