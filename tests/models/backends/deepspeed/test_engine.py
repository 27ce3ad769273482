"""The engine on one rank, in this process."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from loadbay.failures import Kind, LoadError
from loadbay.models.backends.deepspeed.model_check import read_load_plan
from loadbay.models.llm.empty_model import empty_model
from loadbay.models.llm.serial_runner import SerialRunner
from loadbay.models.llm.weight_loading import map_weights
from tests.support.engines import assert_equals_transformers, engine_for, spec_for
from tests.support.llms import tiny

GROUPED = {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


def other_family(folder, family, **settings):
    tiny(folder)  # for its tokenizer
    shape = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 257}
    config = transformers.AutoConfig.for_model(family, **shape, initializer_range=0.3, **settings)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", ["llama", "opt", "gpt_neox", "gpt2"])
def test_sequences_that_share_steps_equal_plain_transformers(tmp_path, family):
    engine = engine_for(model := tiny(tmp_path / "model", family))
    assert engine.max_sequences > 1
    assert_equals_transformers(engine, model)
    assert engine.held() == [0]


@pytest.mark.parametrize(
    ("family", "settings", "packed"),
    [
        ("mistral", GROUPED | {"sliding_window": 3}, True),
        ("qwen2", GROUPED | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}, True),
        ("gemma2", GROUPED | {"sliding_window": 5, "attn_logit_softcapping": 2.0}, False),
        ("llama", GROUPED | DYNAMIC_ROPE, False),
        ("bloom", {}, False),
        ("mamba", {}, False),
    ],
    ids=["window", "some-windows", "softcap", "dynamic-rope", "alibi", "recurrent"],
)
def test_unusual_attention_is_honoured_or_run_one_at_a_time(tmp_path, family, settings, packed):
    engine = engine_for(model := other_family(tmp_path / "model", family, **settings), max_length=64)
    assert (engine.max_sequences > 1) == packed
    assert_equals_transformers(engine, model)


def test_pickled_shards_load(tmp_path):
    model = tiny(tmp_path / "model", safe_serialization=False, max_shard_size="100KB")
    assert_equals_transformers(engine_for(model), model)


def test_a_tied_head_that_is_stored_with_other_values_is_refused(tmp_path):
    model = tiny(tmp_path / "model", config={"tie_word_embeddings": False})
    edit_config(model, tie_word_embeddings=True)
    with pytest.raises(LoadError, match="stored values differ"):
        engine_for(model)
    engine_for(tiny(tmp_path / "same", config={"tie_word_embeddings": True}, safe_serialization=False))


def test_a_model_with_no_twin_is_itself_compared_with_generate(tmp_path, monkeypatch):
    monkeypatch.setattr("loadbay.models.llm.checks.twin.MOST_PARAMETERS", 0)
    model = tiny(tmp_path / "model", config={"rms_norm_eps": 7e-6})  # A proof is kept for each config.
    assert engine_for(model, dtype="bfloat16").max_sequences == 1
    step = SerialRunner.step
    monkeypatch.setattr(SerialRunner, "step", lambda self, tokens: step(self, tokens) * 1.01)
    with pytest.raises(LoadError, match="other text"):
        engine_for(model)


def test_a_kernel_that_the_config_names_is_not_used(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "transformers.integrations.hub_kernels.get_kernel_hub", lambda *a, **_: asked.append(a)
    )
    model = tiny(tmp_path / "model")
    edit_config(model, attn_implementation="kernels-community/flash-attn2")
    assert (engine_for(model).max_sequences, asked) == (64, [])


def edit_config(model, **keys):
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | keys))


def test_tied_weights_are_held_once(tmp_path):
    tied, untied = (
        engine_for(tiny(tmp_path / str(tie), config={"tie_word_embeddings": tie})) for tie in (True, False)
    )
    assert untied.weight_bytes - tied.weight_bytes == 257 * 64 * 4


def test_a_failed_step_drops_its_sequences_and_no_other(tmp_path):
    engine = engine_for(tiny(tmp_path / "model"))
    engine.step({1: [1, 2, 3], 2: [4]})
    with pytest.raises(LoadError, match="Rank 0 raised IndexError"):
        engine.step({2: [257]})
    assert engine.held() == [3]


def test_a_tensor_that_no_shard_filled_is_refused(tmp_path):
    load_plan = read_load_plan(spec_for(tiny(tmp_path / "model")))
    sources = {name: source for name, source in load_plan.sources.items() if name != "lm_head.weight"}
    with pytest.raises(LoadError, match=r"lm_head\.weight") as raised:
        map_weights(empty_model(load_plan.config, torch.float32), replace(load_plan, sources=sources))
    assert raised.value.failures[0].kind is Kind.META_TENSOR


def test_weights_that_give_nan_are_refused(tmp_path):
    shard = tiny(tmp_path / "model") / "model.safetensors"
    save_file(load_file(shard) | {"model.norm.weight": torch.full([64], torch.nan)}, tmp_path / "new")
    (tmp_path / "new").replace(shard)
    with pytest.raises(LoadError, match="NaN"):
        engine_for(shard.parent)
