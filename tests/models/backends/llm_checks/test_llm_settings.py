"""An LLM's settings against its architecture and the machine, and its place in the memory plan."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import loadbay
from loadbay.checks import plan
from loadbay.cli import app
from loadbay.engine.lifecycle import ledger
from loadbay.host.memory import Room
from loadbay.models.backends.deepspeed import DeepSpeed, machine
from loadbay.models.backends.deepspeed.ds_config import read_ds_config
from loadbay.models.backends.deepspeed.model_check import read_load_plan
from tests.support.configs import inspect

EXAMPLE = """\
minWorkers: 1
maxWorkers: 1
parallelType: "tp"
deviceType: "cpu"
torchrun:
    nproc-per-node: 2
deepspeed:
    config: ds-config.json
    checkpoint: checkpoints.json
handler:
    model_name: "facebook/opt-30b"
    model_path: "m"
    max_length: {length}
    max_new_tokens: 10
    manual_seed: 40
"""


def example(llm, length=50):
    llm.use("opt")
    ds_config = {
        "dtype": "torch.float32",
        "replace_with_kernel_inject": True,
        "tensor_parallel": {"tp_size": 2},
    }
    llm.write("ds-config.json", ds_config)
    (llm.folder / "model-config.yaml").write_text(EXAMPLE.format(length=length))
    return inspect(llm.folder)


def test_torchserves_example_is_one_model_and_runs_without_kernel_injection(llm):
    findings = example(llm)
    spec = findings.config.specs["opt-30b"]
    load_plan = read_load_plan(spec)
    assert (spec.echo, spec.max_new_tokens, load_plan.max_length) == (True, 10, 60)
    assert (load_plan.ranks, read_ds_config(spec).engine_options) == (2, {})
    assert ("warning", "ds-config.json:3") in [(f.severity, f.where) for f in findings.failures]
    assert not list(llm.folder.rglob("checkpoints.json"))


@pytest.mark.parametrize("length", [250, "many"])
def test_faults_in_the_example_are_at_its_own_lines(llm, length):
    errors = [failure for failure in example(llm, length).failures if failure.severity == "error"]
    assert [failure.where for failure in errors] == ["model-config.yaml:13"]


@pytest.mark.parametrize(
    ("entry", "options", "kind", "words"),
    [
        ("ds_config: {dtpe: half}", {}, "config_invalid", "Did you mean `dtype`?"),
        ("ds_config: {zero_optimization: {}}", {}, "config_invalid", "for training"),
        ("ds_config: {dtype: int8}", {}, "config_invalid", "should be float32"),
        ("ds_config: {dtype: bf16}, dtype: float32", {}, "config_invalid", "Keep one"),
        ("ds_config: {max_tokens: 5, max_out_tokens: 6}", {}, "config_invalid", "two names"),
        ("ds_config: gone.json", {}, "artifact_missing", "does not exist"),
        ("ds_config: {tp: {tp_size: 4}}", {"ranks": 2}, "parallelism", "is 4, but a worker has 2"),
        ("", {"head": "torchrun: {nproc-per-node: 2}"}, "parallelism", "starts one process"),
        ("", {"head": "parallelType: pp"}, "parallelism", "must be tp"),
        ("max_length: 300", {}, "config_invalid", "256 positions"),
        ("max_length: 100, cache_tokens: 50", {}, "config_invalid", "cannot hold one sequence"),
        ("tokenizer: .", {}, "artifact_missing", "holds no tokenizer"),
        ("task: text-generation", {"path": "m/config.json"}, "artifact_format", "not a folder"),
        ("task: text-generation", {"path": "m/typo"}, "artifact_missing", "does not exist"),
    ],
)
def test_wrong_setting_is_one_error_with_its_fix(llm, entry, options, kind, words):
    [failure] = llm.errors(entry, **options)
    assert (failure.kind, failure.model) == (kind, "chat")
    assert words in str(failure)


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"model_type": "newer"}, "version_mismatch"),
        ({"model_type": "t5"}, "artifact_format"),
        ({"quantization_config": {"bits": 4}}, "artifact_format"),
        ({"hidden_size": "wide"}, "config_invalid"),
    ],
)
def test_config_json_that_cannot_be_built_is_named(llm, change, kind):
    llm.edit_config(**change)
    [failure] = llm.errors()
    assert (failure.kind, failure.where.partition(":")[0]) == (kind, "config.json")


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json"])
def test_code_that_auto_map_names_is_refused_until_the_entry_declines_it(llm, name):
    code = {"AutoModelForCausalLM": "modeling_mine.Mine"}
    llm.write(f"m/{name}", json.loads((llm.model / name).read_text()) | {"auto_map": code})
    [failure] = llm.errors()
    assert "modeling_mine.Mine" in failure.message and "trust_remote_code: false" in failure.hint
    assert not llm.check("trust_remote_code: false").failures
    assert any("never runs code" in one.message for one in llm.errors("trust_remote_code: true"))


@pytest.mark.parametrize(
    "saved",
    [
        {"num_beams": 4},
        {"num_return_sequences": 2},
        {"forced_bos_token_id": 5},
        {"typical_p": 0.5, "do_sample": True},
        {"top_p": 7},
        {"bad_words_ids": [[999]]},
    ],
    ids=str,
)
def test_a_generation_setting_that_cannot_be_honoured_is_refused_as_its_hint_says(llm, saved):
    llm.write("m/generation_config.json", saved)
    [failure] = llm.errors()
    assert (failure.where, next(iter(saved)) in failure.message) == ("generation_config.json:2", True)
    assert not llm.check(failure.hint.split("`")[1]).failures


def test_an_older_models_generation_settings_are_in_its_config(llm):
    (llm.model / "generation_config.json").unlink()
    llm.edit_config(num_beams=4, typical_p=0.5, length_penalty=2)
    beams, typo = llm.errors("generation_config: {num_beam: 1}")
    assert ("`num_beams: 4`" in beams.message, "Did you mean `num_beams`" in typo.message) == (True, True)


def test_a_folder_with_modules_is_not_taken_for_a_language_model(llm):
    backend = DeepSpeed("deepspeed")
    assert backend.implied_task(llm.model) == "text-generation"
    llm.write("m/modules.json", [])
    assert backend.implied_task(llm.model) is None


@pytest.mark.parametrize(
    ("entry", "path"),
    [("task: text-generation", "g"), ("backend: deepspeed", "g/chat.gguf")],
)
def test_a_gguf_file_is_named(llm, entry, path):
    (llm.folder / "g").mkdir()
    (llm.folder / "g/chat.gguf").write_bytes(b"GGUF\x03" + bytes(99))
    [failure] = llm.errors(entry, path=path)
    assert (failure.kind, "GGUF" in failure.message) == ("artifact_format", True)


def test_more_ranks_than_key_value_heads_are_each_planned_the_whole_cache(llm):
    alone, checked = llm.check(), llm.check(ranks=3)
    assert [one.severity for one in checked.failures if "whole cache" in one.message] == ["warning"]
    whole, part = (one["plan"]["models"]["chat"] for one in (alone, checked))
    assert part["cache_bytes"] == whole["cache_bytes"]
    assert part["bytes"] < whole["bytes"]


def test_model_that_no_split_suits_is_planned_whole_on_rank_0(llm, monkeypatch):
    llm.use("gpt2")
    alone, checked = llm.check(), llm.check(ranks=2)
    [warning] = checked.failures
    assert (alone.failures, warning.severity) == ((), "warning")
    assert "whole on rank 0" in warning.message
    whole = alone["plan"]["models"]["chat"]["bytes"]
    assert checked["plan"]["models"]["chat"]["bytes"] == whole
    assert checked.plan.required_bytes == checked.plan.runtime_bytes + whole

    config = inspect(llm.folder).config
    wanted = plan.estimate(spec := config.specs["chat"])
    for free, failures in ((whole, 0), (whole - 1, 1)):
        monkeypatch.setattr(ledger, "free_memory", lambda free=free: Room(free, "here"))
        assert len(list(ledger.Ledger().shortages(spec, wanted, config))) == failures


def test_damaged_or_foreign_tokenizer_is_refused(llm):
    llm.use("llama", config={"vocab_size": 100, "bos_token_id": 1, "eos_token_id": 1})
    assert [failure.kind for failure in llm.errors()] == ["weights_mismatch"]
    os.truncate(llm.model / "tokenizer.json", 900)
    assert [failure.kind for failure in llm.errors()] == ["artifact_corrupt"]


def test_float16_is_refused_where_deepspeed_refuses_it(llm):
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    assert llm.check("dtype: float16").ok == bool(CPU_Accelerator().is_fp16_supported())


def test_no_compiler_and_a_small_dev_shm_only_slow_cpu_ranks(llm, monkeypatch):
    monkeypatch.setenv("CXX", "absent-compiler")
    monkeypatch.setattr(machine.shutil, "disk_usage", lambda _: SimpleNamespace(free=64 << 20))
    assert llm.check().failures == ()
    compiler, shm = llm.check(ranks=2).failures
    assert (compiler.severity, shm.severity) == ("warning", "warning")
    assert "C++ compiler" in compiler.message and "DS_BUILD_OPS" in compiler.hint
    assert "134 MiB in /dev/shm" in shm.message


@pytest.mark.parametrize(
    ("free", "entry", "head", "expected"),
    [
        ((900, 900), "", "", []),
        ((), "", "", ["device_unavailable"]),
        ((900, 900, 900), "", "deviceIds: [0, 7]", ["device_unavailable"]),
        ((900, 1), "cache_tokens: 9000", "", ["device_memory"]),
        ((900, 900), "dtype: bfloat16", "", ["device_unavailable"]),
        ((900, 900), "ds_config: {kernel_inject: true}", "", []),
    ],
)
def test_ranks_are_held_against_the_gpus(llm, gpus, free, entry, head, expected):
    gpus(*free, capability=7.5)
    assert [failure.kind for failure in llm.errors(entry, head, ranks=2, device="gpu")] == expected


@pytest.mark.parametrize(
    ("device", "ranks", "expected"),
    [
        ("cpu", 2, []),
        ("'cuda:1'", 1, []),
        ("'cuda:2'", 1, ["device_unavailable"]),
        ("'cuda:1'", 2, ["config_invalid"]),
        ("none", 1, ["config_invalid"]),
    ],
)
def test_models_own_device_wins_over_device_type(llm, gpus, device, ranks, expected):
    gpus(900, 900)
    assert [
        failure.kind for failure in llm.errors(f"device: {device}", ranks=ranks, device="gpu")
    ] == expected


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize(
    "given", ["{replace_with_kernel_inject: true}", "{kernel_inject: true, max_tokens: 99}", "ds.json"]
)
def test_kernel_injection_is_accepted_with_a_warning(llm, gpus, device, given):
    gpus(900, 900)
    llm.write("ds.json", {"replace_with_kernel_inject": True})
    failures = llm.check(f"ds_config: {given}", ranks=2, device=device).failures
    [warning] = [failure for failure in failures if "without kernel injection" in failure.message]
    assert warning.where.startswith("ds.json:2" if given == "ds.json" else "model-config.yaml")
    assert {failure.severity for failure in failures} == {"warning"}


def test_gpu_model_takes_no_host_memory_in_the_plan(llm):
    found = llm.check(ranks=2, device="gpu").plan
    assert found.to_dict()["models"]["chat"]["device"] == "cuda"
    assert found.required_bytes == found.runtime_bytes


def test_plan_counts_each_ranks_share_and_cache(llm):
    found = llm.check(head="batchSize: 4", ranks=2).plan
    cache = 4 * 256 * (2 * 2 * 16 * 4)  # sequences x tokens x (key and value x layers x one head x float32)
    split, whole = 2 * 64 * (64 + 32 + 32 + 64 + 3 * 128), 2 * 257 * 64 + 5 * 64
    size = 4 * (split // 2 + whole) + cache
    assert found.to_dict()["models"]["chat"] == {
        "bytes": size,
        "device": "cpu",
        "shared": False,
        "cache_bytes": cache,
    }
    assert found.required_bytes == found.runtime_bytes + 2 * size


def test_default_cache_stops_at_a_gibibyte(llm):
    assert llm.load_plan(head="batchSize: 100000").cache_tokens == (1 << 30) // (2 * 2 * 2 * 16 * 4)


def test_worker_admits_a_model_only_if_all_its_ranks_fit(llm, monkeypatch):
    llm.check(ranks=2)
    config = inspect(llm.folder).config
    wanted = plan.estimate(spec := config.specs["chat"])
    monkeypatch.setattr(ledger, "free_memory", lambda: Room(2 * wanted.bytes - 1, "here"))
    [failure] = ledger.Ledger().shortages(spec, wanted, config)
    assert failure.details["requested_bytes"] == 2 * wanted.bytes


def test_continuous_batching_warns_of_its_traps(llm):
    head = "continuousBatching: true"
    [alone] = llm.check(head=head).failures
    assert "`batchSize` of 1" in alone.message
    assert not llm.check(head=f"{head}\nbatchSize: 4").failures


def test_hub_name_is_checked_from_the_cache_once_it_is_whole(llm, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/models--owner--tiny"
    (repository / "snapshots").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    snapshot = llm.model.rename(repository / "snapshots" / ("a" * 40))
    listing = {file.name: {"size": 1, "blob_id": "0"} for file in snapshot.iterdir()}
    (repository / "trees").mkdir()
    (repository / f"trees/{snapshot.name}.json").write_text(
        json.dumps({"format_version": 1, "files": listing})
    )
    assert llm.load_plan("backend: deepspeed", path="owner/tiny").folder == snapshot
    (snapshot / llm.shards[1]).unlink()
    [failure] = llm.check("backend: deepspeed", path="owner/tiny").failures
    assert failure.severity == "warning" and "will download" in failure.message


def test_init_pack_and_check_take_a_model_folder(llm, monkeypatch):
    monkeypatch.chdir(llm.folder)
    llm.use("llama", safe_serialization=False)
    for command in (["init", "m"], ["pack", "."]):
        result = CliRunner().invoke(app, command)
        assert result.exit_code == 0, result.output
    [packed] = llm.folder.glob("model_store/*")
    checked = loadbay.check(packed)
    assert checked.failures == ()
    assert checked["plan"]["models"]["m"]["cache_bytes"] == 8 * 256 * 512


def test_check_of_one_rank_does_not_import_deepspeed(llm):
    llm.check()
    code = "import loadbay, sys; assert loadbay.check(sys.argv[1]).ok and 'deepspeed' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, llm.folder], check=True)


def test_any_ds_config_gives_settings_that_deepspeed_takes_or_a_failure(llm):
    from deepspeed.inference.config import DeepSpeedInferenceConfig

    llm.check("ds_config: ds.json")
    spec = inspect(llm.folder).config.specs["chat"]
    keys = st.sampled_from(
        ["dtype", "tp", "tp_size", "tp_grain_size", "enabled", "max_tokens", "tm", "mp_size"]
    )
    leaves = st.none() | st.booleans() | st.integers(-1, 2) | st.sampled_from(["auto", "half", "", [1]])

    @settings(max_examples=200, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.dictionaries(keys, leaves | st.dictionaries(keys, leaves, max_size=2), max_size=3))
    def read(data):
        llm.write("ds.json", data)
        found = read_ds_config(spec)
        DeepSpeedInferenceConfig(**found.engine_options)
        assert all(failure.where.startswith("ds.json:") for failure in found.failures)

    read()


def test_a_hub_model_is_downloaded_and_pythias_renamed_head_is_found(llm):
    llm.check("task: text-generation", path="EleutherAI/pythia-70m")
    load_plan = read_load_plan(inspect(llm.folder).config.specs["chat"], download=True)
    assert load_plan.sources["lm_head.weight"].key == "embed_out.weight"
