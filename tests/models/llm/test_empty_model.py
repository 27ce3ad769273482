"""A model without weights: what building it does to other threads, and the buffers that it computes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from loadbay.models.llm.empty_model import empty_model

SHAPE = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 300}
# Its Mamba layers' buffer is filled by the model, and not by the layer.
FALCON = {"num_key_value_heads": 4, "intermediate_size": 64, "mamba_d_ssm": 64, "mamba_n_heads": 4}
FALCON |= {"mamba_d_state": 8, "mamba_chunk_size": 8}


def config_for(family, **settings):
    return transformers.AutoConfig.for_model(family, **SHAPE | settings)


def test_building_changes_nothing_for_other_threads():
    def observe():
        weight = torch.nn.Linear(2, 2).weight
        return weight.device.type, weight.dtype, torch.nn.init.normal_

    seen, before = set(), observe()

    def look_from_another_thread(owner, name, module):
        if type(owner).__name__.startswith("Llama"):
            seen.add(other.submit(observe).result())

    hook = torch.nn.modules.module.register_module_module_registration_hook(look_from_another_thread)
    with ThreadPoolExecutor(1) as other, hook:
        model = empty_model(config_for("llama"), torch.bfloat16)
    assert seen == {before}
    assert all(weight.is_meta for weight in model.parameters())


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("falcon_h1", FALCON), ("gemma", {"num_key_value_heads": 4}), ("xglm", {})],
)
def test_buffers_equal_those_of_a_model_built_whole(family, settings):
    config = config_for(family, **settings)
    whole = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model = empty_model(config, torch.bfloat16)
    model.load_state_dict(whole.state_dict(), assign=True)
    tokens = torch.arange(3, 19)[None]
    assert list(model.buffers())
    assert torch.equal(model(tokens).logits, whole(tokens).logits)
