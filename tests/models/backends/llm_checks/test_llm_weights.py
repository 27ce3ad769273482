"""The shards against the model: each way in which DeepSpeed loads a hollow model, or fails on a sound one."""

import json
import os

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from loadbay.failures import LoadError
from loadbay.models.backends.deepspeed.checkpoints_json import read_checkpoint
from loadbay.models.llm.empty_model import empty_model

QUICK = settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def rewrite(llm, change):
    for name in llm.shards:
        tensors = {key: tensor.clone() for key, tensor in load_file(llm.model / name).items()}
        save_file(change(tensors), llm.model / name, {"format": "pt"})


def assert_same_logits(llm, load_plan):
    model = empty_model(load_plan.config, torch.float32)
    read = {".safetensors": load_file, ".bin": torch.load}
    state = {name: read[at.path.suffix](at.path)[at.key] for name, at in load_plan.sources.items()}
    model.load_state_dict(state, assign=True)
    tokens = torch.arange(20)[None]
    assert torch.equal(model(tokens).logits, AutoModelForCausalLM.from_pretrained(llm.model)(tokens).logits)


@pytest.mark.parametrize("family", ["llama", "opt", "gpt_neox", "gpt2"])
@pytest.mark.parametrize("options", [{}, {"safe_serialization": False, "max_shard_size": "100KB"}])
def test_sources_fill_the_empty_model_with_rotary_buffers_ties_and_renames(llm, family, options):
    llm.use(family, **options)
    assert_same_logits(llm, llm.load_plan())


def test_keys_without_the_models_prefix_are_found(llm):
    llm.use("opt")
    rewrite(llm, lambda tensors: {key.removeprefix("model."): value for key, value in tensors.items()})
    load_plan = llm.load_plan()
    assert load_plan.sources["lm_head.weight"].key == "decoder.embed_tokens.weight"
    assert_same_logits(llm, load_plan)


@pytest.mark.parametrize(
    "name", ["model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.up_proj.weight"]
)
def test_tensor_in_no_shard_is_refused_by_name(llm, name):
    rewrite(llm, lambda tensors: {key: value for key, value in tensors.items() if key != name})
    [failure] = llm.errors()
    assert failure.kind == "meta_tensor"
    assert f"1 of the model's 21 tensors ({name})" in failure.message


def test_folder_without_weights_is_refused(llm):
    for path in llm.model.glob("model*"):
        path.unlink()
    assert [failure.kind for failure in llm.errors()] == ["meta_tensor"]


def test_shard_left_out_of_the_list_is_named(llm):
    left_out = llm.shards.pop(2)
    entry = llm.listing(llm.shards)
    before = (llm.folder / "checkpoints.json").read_bytes()
    [failure] = llm.errors(entry)
    assert (failure.kind, failure.where, failure.model) == ("meta_tensor", "checkpoints.json:4", "chat")
    assert failure.details["unlisted"] == [left_out]
    assert (llm.folder / "checkpoints.json").read_bytes() == before


def test_empty_list_is_refused(llm):
    [failure] = llm.errors(llm.listing([]))
    assert (failure.kind, failure.where) == ("meta_tensor", "checkpoints.json:4")


def test_every_fault_of_a_list_is_reported_at_its_line(llm):
    first, second, third, *rest = llm.shards
    os.truncate(llm.model / second, 5000)
    (llm.model / third).unlink()
    entry = llm.listing([first, second, third, first, *rest], type="Megatron")
    assert sorted((failure.where, failure.kind) for failure in llm.errors(entry)) == [
        ("checkpoints.json:2", "config_invalid"),
        ("checkpoints.json:6", "artifact_corrupt"),
        ("checkpoints.json:7", "artifact_missing"),
        ("checkpoints.json:8", "config_invalid"),
    ]


@pytest.mark.parametrize("form", ["beside", "prefixed", "absolute", "base_dir", "bom", "utf-16", "no-index"])
def test_each_way_to_name_the_shards_finds_the_same_sources(llm, form):
    expected = llm.load_plan().sources
    prefix = {"prefixed": "m/", "absolute": f"{llm.model}/"}.get(form, "")
    keys = {"base_dir": "m"} if form == "base_dir" else {}
    entry = llm.listing([prefix + name for name in llm.shards], type="BLOOM", **keys)
    if encoding := {"bom": "utf-8-sig", "utf-16": "utf-16"}.get(form):
        path = llm.folder / "checkpoints.json"
        path.write_text(path.read_text(), encoding, newline="\r\n")
    if form == "no-index":
        (llm.model / "model.safetensors.index.json").unlink()
        entry = ""
    assert llm.load_plan(entry).sources == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "it is empty"),
        ("{\n// mine\n}", "at `// mine`"),
        ("[]", "one object"),
        ('{"a": 1, "a": 2}', "two values"),
    ],
)
def test_file_that_is_not_json_says_why(llm, text, words):
    (llm.folder / "checkpoints.json").write_text(text)
    [failure] = llm.errors("checkpoint: checkpoints.json")
    assert words in failure.message


def test_named_checkpoint_must_exist(llm):
    assert [failure.kind for failure in llm.errors("checkpoint: gone.json")] == ["artifact_missing"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"intermediate_size": 96}, "where config.json makes it"),
        ({"num_hidden_layers": 1}, "has no place in the model"),
    ],
)
def test_another_models_config_is_refused(llm, change, words):
    llm.edit_config(**change)
    [failure] = llm.errors()
    assert failure.kind == "weights_mismatch"
    assert words in failure.message


@pytest.mark.parametrize("lost", ["experts.1.w1.weight", "experts.1.", "experts."])
def test_experts_that_transformers_fuses_on_load_must_all_be_there(llm, lost):
    llm.use("mixtral")
    assert llm.errors() == []
    rewrite(llm, lambda tensors: {key: value for key, value in tensors.items() if lost not in key})
    assert "experts.gate_up_proj" in " ".join(failure.message for failure in llm.errors())


def test_two_sets_of_shards_are_refused(llm):
    torch.save(load_file(llm.model / llm.shards[0]), llm.model / "again.bin")
    [failure] = llm.errors(llm.listing([*llm.shards, "again.bin"]))
    assert "is in again.bin too" in failure.message


def test_integer_weights_are_refused(llm):
    rewrite(llm, lambda tensors: {key: value.to(torch.int8) for key, value in tensors.items()})
    assert ["quantised" in failure.message for failure in llm.errors()] == [True]


def test_pickle_that_calls_a_function_is_refused_without_the_call(llm):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(llm.folder / "called"),)

    torch.save({"weight": Marker()}, llm.model / "code.bin")
    [failure] = llm.errors(llm.listing([*llm.shards, "code.bin"]))
    assert failure.kind == "artifact_format"
    assert not (llm.folder / "called").exists()


def test_pickle_from_before_the_zip_format_is_read_and_its_truncation_found(llm):
    llm.use("opt", safe_serialization=False)
    path = llm.model / "pytorch_model.bin"
    state = torch.load(path)
    state["lm_head.weight"] = state["model.decoder.embed_tokens.weight"].detach()
    torch.save(state, path, _use_new_zipfile_serialization=False)
    assert len(llm.load_plan().sources) == 37
    os.truncate(path, path.stat().st_size // 2)
    assert [failure.kind for failure in llm.errors()] == ["artifact_corrupt"]


def test_files_split_by_rank_are_refused(llm):
    llm.use("opt")
    tensors = load_file(llm.model / "model.safetensors")
    torch.save(
        {key: value for key, value in tensors.items() if ".layers." not in key}, llm.model / "non-tp.pt"
    )
    for rank in range(2):
        layers = {f"model.decoder.layers.{n}.attention.attn_qkvw": torch.ones(2) for n in range(2)}
        torch.save(layers, llm.model / f"tp_{rank}.pt")

    files = {"tp": ["tp_0.pt", "tp_1.pt"], "non_tp": ["non-tp.pt"]}
    [failure] = llm.errors(llm.listing(files, tp_size=2), ranks=2)
    assert "split by rank" in failure.message
    first, *_ = llm.errors(llm.listing(["tp_0.pt", "tp_1.pt"], parallelization="tp"), ranks=2)
    assert "split by rank" in first.message
    assert llm.errors(llm.listing(["model.safetensors"], parallelization="tp"), ranks=2) == []


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 4) | st.text(max_size=5) | st.just("x" * 300),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["tp", "non_tp"]), inner),
    max_leaves=5,
)
KEYS = st.sampled_from(
    ["type", "checkpoints", "version", "base_dir", "parallelization", "mp_size", "tp_size"]
)


@settings(QUICK, max_examples=300)
@given(st.dictionaries(KEYS, VALUES))
def test_any_checkpoints_json_gives_shards_or_a_failure(tmp_path, data):
    (path := tmp_path / "checkpoints.json").write_text(json.dumps(data))
    try:
        assert read_checkpoint(path, tmp_path).shards
    except LoadError as error:
        assert error.failures
        assert all(failure.where.startswith("checkpoints.json:") for failure in error.failures)


@pytest.mark.parametrize("safe", [True, False])
def test_shard_cut_anywhere_is_corrupt(llm, safe):
    llm.use("llama", safe_serialization=safe)
    path = llm.model / llm.shards[0]
    content = path.read_bytes()

    @settings(QUICK, max_examples=15)
    @given(st.integers(9, len(content) - 1))
    def cut(length):
        path.write_bytes(content[:length])
        assert [failure.kind for failure in llm.errors()] == ["artifact_corrupt"]

    cut()
