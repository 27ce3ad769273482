"""Keys and values that are kept between requests."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadbay.models.llm.kv_cache import KeyValueCache
from loadbay.models.llm.prefix_cache import shared_length
from loadbay.models.llm.scheduler import scheduler_for
from tests.models.backends.deepspeed.test_engine import DYNAMIC_ROPE, GROUPED, other_family
from tests.support.engines import engine_for
from tests.support.llms import tiny
from tests.support.prefixes import compare_warm_with_cold, generation_of

TOKENS = st.lists(st.integers(0, 2), max_size=80)


@pytest.mark.parametrize(
    ("family", "settings", "is_reused"),
    [
        ("llama", GROUPED, True),
        ("gpt2", {}, True),
        ("mistral", GROUPED | {"sliding_window": 3}, True),
        ("qwen2", GROUPED | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}, True),
        ("llama", GROUPED | DYNAMIC_ROPE, False),
        ("lfm2", GROUPED | {"layer_types": ["conv", "full_attention"]}, False),
    ],
    ids=["rope", "learnt-positions", "window", "some-windows", "dynamic-rope", "recurrent"],
)
def test_text_is_the_same_warm_cold_at_once_and_after_eviction(tmp_path, family, settings, is_reused):
    assert bool(compare_warm_with_cold(other_family(tmp_path / "model", family, **settings))) == is_reused


@pytest.fixture
def engine(tmp_path):
    return engine_for(tiny(tmp_path / "model"), max_length=40, cache_tokens=40)


def finished(scheduler, tokens, count=4):
    scheduler.add(generation := generation_of(tokens, count))
    scheduler.finish([generation])
    return generation


def test_a_cache_for_one_sequence_still_gives_its_prefix_to_the_next(engine):
    scheduler = scheduler_for("chat", engine)
    first = finished(scheduler, list(range(30)))
    second = finished(scheduler, list(range(30)), 10)
    assert (second.cached_tokens, second.tokens[:34], engine.held()) == (29, first.tokens, [39])


def test_a_generation_that_is_dropped_early_keeps_only_the_room_that_it_used(engine):
    (scheduler := scheduler_for("chat", engine)).add(dropped := generation_of([1, 2, 3], 37))
    scheduler.step()
    scheduler.drop([dropped])
    finished(scheduler, list(range(50, 70)))
    assert finished(scheduler, [1, 2, 3, 4]).cached_tokens == 3


@pytest.mark.parametrize("scopes", [(b"one", b"other"), (None, None)])
def test_other_scopes_neither_wait_for_a_prompt_nor_reuse_it(tmp_path, scopes):
    scheduler = scheduler_for("chat", engine_for(tiny(tmp_path / "model"), max_length=100, cache_tokens=400))
    together = [generation_of(list(range(60)), 4, scope) for scope in scopes]
    for generation in together:
        scheduler.add(generation)
    scheduler.step()
    assert [(one.new_tokens, one.cached_tokens) for one in together] == [(1, 0), (1, 0)]
    scheduler.finish(together)
    assert scheduler.kept_tokens == (126 if scopes[0] else 0)


def test_a_step_does_not_copy_the_cache(engine, monkeypatch):
    (scheduler := scheduler_for("chat", engine)).add(generation := generation_of([1, 2, 3], 37))
    scheduler.step()
    monkeypatch.delattr(KeyValueCache, "copy_from")
    scheduler.finish([generation])
    assert generation.finish_reason == "length"


def test_no_memory_for_a_sequence_fails_that_generation_alone(engine, monkeypatch):
    scheduler = scheduler_for("chat", engine)
    first = finished(scheduler, [1, 2, 3])
    with monkeypatch.context() as patch:
        patch.setattr("loadbay.models.llm.kv_cache._with_room", lambda like, _: like.new_empty(2**60))
        assert finished(scheduler, first.tokens).error
    assert engine.held() == [scheduler.kept_tokens]
    assert finished(scheduler, [1, 2, 3]).tokens == first.tokens


@given(TOKENS, TOKENS, TOKENS)
def test_shared_length_is_that_of_the_common_prefix(start, one, other):
    assert shared_length([*start, 3, *one], start + other) == len(start)
    assert shared_length(start, start + other) == len(start)
