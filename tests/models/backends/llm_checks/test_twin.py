"""What the twin proves of models at their real sizes, from config.json alone."""

from functools import partial

import pytest
import transformers

from loadbay.models.backends.deepspeed.autotp import autotp
from loadbay.models.backends.deepspeed.importing import import_deepspeed
from loadbay.models.llm.checks import twin
from loadbay.models.llm.checks.architecture import read_architecture
from loadbay.models.llm.checks.proof import prove


def proof_of(folder, family, ranks, **settings):
    import_deepspeed(for_gpu=False)
    transformers.AutoConfig.for_model(family, **settings).save_pretrained(folder)
    return prove(read_architecture(folder / "config.json"), ranks, partial(autotp, {}))


@pytest.mark.parametrize(
    ("family", "by", "experts"),
    [
        ("phi3", "rows", False),
        ("mixtral", "heads", True),
        ("gemma3", "heads", False),  # It has an encoder of images.
        ("gemma4_text", "rows", False),  # Its layers' heads differ in size.
    ],
)
def test_a_model_of_billions_of_parameters_is_split(tmp_path, family, by, experts):
    proof = proof_of(tmp_path, family, 2)
    assert (proof.runner, proof.split.by, proof.split.experts) == ("packed", by, experts)


def test_attention_that_changes_only_past_8192_tokens_is_not_packed(tmp_path):
    assert proof_of(tmp_path, "llama4_text", 1, attention_chunk_size=None).runner == "chunked"


def test_a_model_with_no_twin_is_planned_whole_with_a_warning(llm, monkeypatch):
    monkeypatch.setattr(twin, "MOST_PARAMETERS", 0)
    llm.edit_config(rms_norm_eps=3e-6)  # A proof is kept for each config.
    checked = llm.check(ranks=2)
    [warning] = checked.failures
    assert (warning.severity, "No small twin" in warning.message) == ("warning", True)
    assert checked["plan"]["models"]["chat"]["bytes"] == llm.check()["plan"]["models"]["chat"]["bytes"]
