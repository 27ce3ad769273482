"""The engine on two real ranks, without TorchServe. Rank 0 is a child, since it joins a group for good."""

import gc
import json
import multiprocessing
import random
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from benchmarks.families import generated, outcome, read_table
from benchmarks.tiny_families import save_tiny
from loadbay.cli import app
from loadbay.engine.follower import start_ranks
from loadbay.failures import LoadError
from loadbay.host.telemetry.progress import on_progress
from loadbay.models.llm import model_shard
from tests.support.adapters import add_adapter
from tests.support.engines import (
    assert_equals_transformers,
    compare_on_two_ranks,
    engine_for,
    greedy,
    spec_for,
)
from tests.support.llms import tiny
from tests.support.prefixes import compare_warm_with_cold

FILES = ["*.json", "*.txt", "model.safetensors"]


def two_ranks():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_ranks, [2])


@pytest.fixture(scope="module")
def ranks():
    with two_ranks() as pool:
        yield pool


def load_and_step_at_once(models):
    def run(model):
        engine = engine_for(model, ranks=2, ds_config={"replace_with_kernel_inject": True})
        return engine, greedy(engine)[0]

    with ThreadPoolExecutor(len(models)) as threads:
        results = list(threads.map(run, models))
    for model, (engine, written) in zip(models, results, strict=True):
        assert_equals_transformers(engine, model)
        assert written == greedy(engine)[0]
        engine.step({7: [1, 2, 3]})
        assert engine.held() == [3] * engine.facts()["ranks"]
        engine.close()
    return [(engine.facts()["ranks"], engine.facts()["communication"]) for engine, _ in results]


def test_models_that_load_and_step_at_once_equal_plain_transformers(ranks, tmp_path):
    """As the file's first test, it also has these loads race to form the process group."""
    models = [tiny(tmp_path / family / "model", family) for family in ("llama", "opt", "gpt_neox", "gpt2")]
    assert ranks.submit(load_and_step_at_once, models).result() == [*[(2, "shm")] * 3, (1, None)]


def test_text_is_the_same_warm_cold_at_once_and_after_eviction(ranks, tmp_path):
    assert ranks.submit(compare_warm_with_cold, tiny(tmp_path / "model"), 2).result() > 0


def outcomes(folder, family, settings):
    expected = generated(save_tiny(folder, family, **settings))
    return [outcome(folder, ranks, expected) for ranks in (1, 2)]


SERVED = {family: cells for family, cells in read_table().items() if cells[0].startswith("equal")}


@pytest.mark.parametrize("family", random.Random(0).sample(sorted(SERVED), 4))
def test_a_sample_of_families_is_as_the_docs_say(ranks, tmp_path, family):
    assert ranks.submit(outcomes, tmp_path, family, {}).result() == SERVED[family]


@pytest.mark.parametrize(
    ("family", "settings", "split"),
    [
        ("persimmon", {}, "rows"),  # AutoTP gives it the right shapes, and wrong numbers.
        ("falcon", {"alibi": True, "multi_query": False, "num_kv_heads": 4}, "rows"),
        ("cohere", {"use_qk_norm": True}, "rows"),
        ("phi3", {}, "rows"),
        ("bloom", {}, "rows"),
        ("mixtral", {}, "heads and experts"),
    ],
)
def test_what_autotp_alone_gets_wrong_is_split_right(ranks, tmp_path, family, settings, split):
    assert ranks.submit(outcomes, tmp_path, family, settings).result()[1] == f"equal, by {split}"


def models_held(state):
    """How many models this rank has in memory, once the loads that were given up have ended."""
    for _ in range(100):
        gc.collect()
        if (count := sum(type(one) is model_shard.ModelShard for one in gc.get_objects())) == 1:
            break
        time.sleep(0.1)
    return count


def load_beside_failures(healthy, doomed):
    def give_up(progress):
        if "shards_loaded" in progress:
            raise OSError("Rank 0 gives up, while rank 1 goes on.")

    def fail():
        on_progress.set(give_up)
        with pytest.raises(OSError, match="gives up"):
            engine_for(doomed, ranks=2)

    with ThreadPoolExecutor(1) as thread:
        failing = [thread.submit(fail) for _ in range(3)]
        engine = engine_for(healthy, ranks=2)
    assert [one.result() for one in failing] == [None] * 3
    assert_equals_transformers(engine, healthy)
    held = engine._channels.call_together(models_held)
    engine.close()
    return held


def test_a_failed_load_leaves_nothing_behind_on_any_rank(ranks, tmp_path):
    healthy, doomed = save_tiny(tmp_path / "glm/model", "glm"), tiny(tmp_path / "doomed/model", "mixtral")
    assert ranks.submit(load_beside_failures, healthy, doomed).result() == [1, 1]


def compare_with_merged(model, merged):
    assert_equals_transformers(engine := engine_for(model, ranks=2), merged)
    engine.close()
    return engine.facts()["split_by"]


def test_an_adapter_is_applied_on_every_rank(ranks, tmp_path):
    model = tiny(tmp_path / "model")
    assert ranks.submit(compare_with_merged, model, add_adapter(model, model)).result() == "heads"


def replace_while_generating(old_model, new_model):
    old = engine_for(old_model, ranks=2)
    expected = greedy(old)[0]
    paused, resumed = threading.Event(), threading.Event()

    def pause(progress):
        if "shards_loaded" in progress:
            paused.set()
            resumed.wait()

    def load_slowly():
        on_progress.set(pause)
        return engine_for(new_model, ranks=2)

    with ThreadPoolExecutor(1) as thread:
        loading = thread.submit(load_slowly)
        try:
            while not (paused.is_set() or loading.done()):
                assert greedy(old)[0] == expected
            assert greedy(old)[0] == expected
            compare_on_two_ranks(old_model, old_model.parent)
            assert not loading.done()
        finally:
            resumed.set()
        while not loading.done():
            assert greedy(old)[0] == expected
    assert_equals_transformers(old, old_model)
    old.close()
    assert_equals_transformers(new := loading.result(), new_model)
    assert greedy(new)[0] != expected
    new.close()


def test_a_slow_load_of_a_new_revision_stalls_neither_the_old_one_nor_another_load(ranks, tmp_path):
    old, new = tiny(tmp_path / "old/model"), tiny(tmp_path / "new/model", config={"num_hidden_layers": 3})
    ranks.submit(replace_while_generating, old, new).result()


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"])
def test_pretrained_models_equal_plain_transformers(ranks, tmp_path, name):
    model = Path(snapshot_download(name, allow_patterns=FILES))
    assert ranks.submit(compare_on_two_ranks, model, tmp_path).result()["ranks"] == 2


def test_without_a_compiler_the_ranks_use_gloo(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))
    monkeypatch.setenv("CXX", "/bin/false")
    with two_ranks() as pool:
        facts = pool.submit(compare_on_two_ranks, tiny(tmp_path / "model"), tmp_path).result()
    assert facts["communication"] == "gloo"


def load_while_deepspeed_lacks_a_name(model):
    def lack(*_):
        raise AttributeError("inference_all_reduce_")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("loadbay.models.backends.deepspeed.communication.use_shared_memory", lack)
        with pytest.raises(LoadError) as raised:
            engine_for(model, ranks=2)
    return raised.value.failures[0].kind, compare_on_two_ranks(model, model.parent)["ranks"]


def test_ranks_that_failed_to_form_their_group_form_it_at_the_next_load(tmp_path):
    with two_ranks() as pool:
        outcome = pool.submit(load_while_deepspeed_lacks_a_name, tiny(tmp_path / "model")).result()
    assert outcome == ("version_mismatch", 2)


def test_check_load_fails_on_what_only_the_second_rank_holds(tmp_path):
    shard = tiny(tmp_path / "model") / "model.safetensors"
    state = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    state["lm_head.weight"][-1] = torch.nan
    save_file(state, shard)
    spec_for(shard.parent, ranks=2)
    result = CliRunner().invoke(app, ["check", str(tmp_path), "--load", "--json"])
    (failure,) = [one for one in json.loads(result.stdout)["failures"] if one["severity"] == "error"]
    assert (result.exit_code, failure["kind"], failure["rank"]) == (1, "artifact_corrupt", 1)
