"""`optimize: true` on a language model."""

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from loadbay.models.backends.deepspeed import DeepSpeed
from tests.support.engines import assert_equals_transformers, engine_for, spec_for
from tests.support.llms import tiny
from tests.support.prefixes import compare_warm_with_cold


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_traced_model_equals_plain_transformers(tmp_path, family):
    model = tiny(tmp_path / "model", family, config={"pad_token_id": 2})
    engine = engine_for(model, optimize=True)
    assert engine.facts()["optimized"]
    assert engine.held() == [0]
    assert_equals_transformers(engine, model)


def test_traced_model_writes_the_same_from_a_warm_prefix(tmp_path):
    assert compare_warm_with_cold(tiny(tmp_path / "model"), optimize=True)


@pytest.mark.parametrize(
    "factor",
    [lambda hidden: 2 if hidden.shape[1] > 100 else 1, lambda _: 2 if torch.jit.is_tracing() else 1],
    ids=["branches-on-length", "traces-wrongly"],
)
def test_model_that_a_trace_would_change_runs_without_one(tmp_path, monkeypatch, caplog, factor):
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, hidden: forward(self, hidden) * factor(hidden))
    engine = engine_for(model := tiny(tmp_path / "model"), optimize=True)
    assert not engine.facts()["optimized"]
    assert "runs without `optimize`" in caplog.text
    assert_equals_transformers(engine, model)


def test_optimize_is_refused_on_several_ranks(tmp_path):
    spec = spec_for(tiny(tmp_path / "model"), ranks=2)
    problems = dict(DeepSpeed("deepspeed").config_problems(spec.model_copy(update={"optimize": True})))
    assert "one rank only" in problems["optimize"]
