"""PEFT adapters are merged into the weights, or refused."""

import pytest

import loadbay
from loadbay.testing import Client
from tests.support.adapters import add_adapter
from tests.support.engines import assert_equals_transformers, engine_for, generated_text, spec_for
from tests.support.llms import tiny, tokenizer


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"use_rslora": True, "modules_to_save": ["lm_head"]}),
        ("llama", {"use_dora": True, "lora_alpha": 1, "alpha_pattern": {"q_proj|down_proj": 8}}),
        ("gpt2", {"targets": ["c_attn"], "fan_in_fan_out": True}),
    ],
)
def test_an_adapter_in_the_models_folder_is_applied(tmp_path, family, settings):
    model = tiny(tmp_path / "model", family)
    merged = add_adapter(model, model, **settings)
    assert_equals_transformers(engine_for(model), merged)


def test_an_adapter_alone_is_served_over_the_base_that_it_names(tmp_path):
    merged = add_adapter(tmp_path / "lora", base := tiny(tmp_path / "base"), base_model_name_or_path="base")
    tokenizer().save_pretrained(merged)
    (tmp_path / "model-config.yaml").write_text("models: {chat: {path: lora, max_new_tokens: 8}}")
    with Client(tmp_path) as client:
        text = client.post("chat", json={"text": "Hello"}).text
    assert generated_text(base, "Hello", 8) != text == generated_text(merged, "Hello", 8)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "`peft_type` is PREFIX_TUNING"),
        ({"init_lora_weights": "pissa"}, "`init_lora_weights` is pissa"),
        ({"alora_invocation_tokens": [3]}, "`alora_invocation_tokens`"),
        ({"r": 8}, "where the model needs [8, "),
        ({"rank_pattern": {"(": 4}}, "no number above 0"),
        ({"targets": ["lm_head"]}, "ties to another tensor"),
        ({"base_model_name_or_path": "gone"}, "base model gone cannot be found"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused(tmp_path, settings, words):
    add_adapter(tmp_path / "lora", tiny(tmp_path / "base", config={"tie_word_embeddings": True}), **settings)
    spec_for(tmp_path / "lora")
    [failure] = [one for one in loadbay.check(tmp_path).failures if one.severity == "error"]
    assert words in failure.message
