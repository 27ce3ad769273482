"""A request's parameters and a model's generation_config.json, against transformers' own results."""

import json
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from huggingface_hub import InferenceClient
from transformers import AutoModelForCausalLM

from tests.support.archives import Archive
from tests.support.llms import TOOLS_TEMPLATE, tiny, tokenizer
from tests.support.reference import greedy

PROMPT, COUNT = "Hi there", 30
TOKENS = tokenizer().encode(PROMPT)
SAVED = {"do_sample": False, "repetition_penalty": 1.8, "no_repeat_ngram_size": 2, "max_new_tokens": COUNT}
BOUNDED = {"min_length": 12, "max_length": 40, "eos_token_id": 0, "sequence_bias": [[[0], 100.0]]}


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    with ExitStack() as clients:
        archive = Archive(tmp_path_factory.mktemp("settings"), clients)
        (tiny(archive.folder / "plain") / "chat_template.jinja").write_text(TOOLS_TEMPLATE)
        for name, saved in {
            "tuned": SAVED,
            "narrow": {"top_k": 1, "num_beams": 4},
            "bounded": BOUNDED,
        }.items():
            (tiny(archive.folder / name) / "generation_config.json").write_text(json.dumps(saved))
        archive.config(f"""
            models:
              plain: &plain {{path: plain, task: text-generation, dtype: float32, max_new_tokens: {COUNT}}}
              tuned: {{path: tuned, task: text-generation, dtype: float32}}
              narrow: {{<<: *plain, path: narrow, generation_config: {{num_beams: 1}}}}
              bounded: {{path: bounded, task: text-generation, dtype: float32}}
              short: {{path: bounded, task: text-generation, generation_config: {{max_length: 10}}}}
              forced:
                <<: *plain
                path: bounded
                max_new_tokens: 4
                generation_config: {{forced_eos_token_id: 0}}
        """)
        yield archive.client(), archive.folder


def complete(zoo, model="plain", **asked):
    reply = zoo[0].post("v1/completions", json={"model": model, "prompt": PROMPT} | asked)
    assert reply.status_code == 200, reply.text
    return reply.json()


def text(zoo, model="plain", **asked):
    return complete(zoo, model, **asked)["choices"][0]["text"]


def test_generation_config_gives_the_defaults(zoo):
    plain, tuned = (greedy(zoo[1] / name, PROMPT, COUNT) for name in ("plain", "tuned"))
    assert text(zoo, "tuned") == zoo[0].post("tuned", PROMPT).text == tuned != plain
    assert text(zoo, "narrow") == plain != text(zoo, "narrow", top_k=-1, seed=0)


def test_saved_lengths_and_end_tokens_are_those_of_transformers(zoo):
    model = AutoModelForCausalLM.from_pretrained(zoo[1] / "bounded")
    for name, settings, ends in [("bounded", {}, 1), ("short", {"max_length": 10}, 0)]:
        written = model.generate(torch.tensor([TOKENS]), **settings)[0, len(TOKENS) :].tolist()
        reply = zoo[0].post(name, PROMPT)
        assert reply.text == tokenizer().decode(written[: len(written) - ends], skip_special_tokens=True)
        assert reply.headers.get("X-Truncated") == (None if ends else "true")


def test_a_forced_end_token_takes_the_last_place_and_the_answer_counts_as_cut(zoo):
    model = AutoModelForCausalLM.from_pretrained(zoo[1] / "bounded")
    written = model.generate(torch.tensor([TOKENS]), max_new_tokens=4, forced_eos_token_id=0)[0].tolist()
    [choice] = complete(zoo, "forced", temperature=0)["choices"]
    assert written[-1] == 0
    assert (choice["text"], choice["finish_reason"]) == (tokenizer().decode(written[-4:-1]), "length")


def test_hugging_faces_client_gets_its_text(zoo, monkeypatch):
    def post(_, request, stream):
        reply = zoo[0].post("plain", json=request.json)
        assert reply.status_code == 200, reply.text
        return reply.content

    monkeypatch.setattr(InferenceClient, "_inner_post", post)
    generate = partial(InferenceClient("http://127.0.0.1/plain", token="a").text_generation, PROMPT)
    whole = greedy(zoo[1] / "plain", PROMPT, COUNT)
    assert generate() == whole == generate(do_sample=True, top_k=1, details=False, stream=False)
    assert generate(max_new_tokens=5, return_full_text=True) == PROMPT + greedy(zoo[1] / "plain", PROMPT, 5)
    stop = next(one for one in whole[3:] if one.isascii())
    assert generate(stop=[stop]) == whole[: whole.index(stop) + 1]
    assert generate(temperature=2, seed=1) == generate(temperature=2, seed=1) != whole
    for name, value in {"details": True, "stream": True, "truncate": 3, "typical_p": 0.5}.items():
        with pytest.raises(AssertionError, match=f"{name}`: This route does not support"):
            generate(**{name: value})


def test_repetition_penalty_is_that_of_transformers(zoo):
    model = AutoModelForCausalLM.from_pretrained(zoo[1] / "plain")
    tokens = model.generate(torch.tensor([TOKENS]), max_new_tokens=COUNT, repetition_penalty=1.8)
    wanted = tokenizer().decode(tokens[0, len(TOKENS) :], skip_special_tokens=True)
    assert text(zoo, temperature=0, repetition_penalty=1.8) == wanted != text(zoo, temperature=0)


@pytest.mark.parametrize(
    ("asked", "wanted", "reason"),
    [
        ({}, "", "stop"),
        ({"min_tokens": 3}, "!!!", "stop"),
        ({"min_tokens": 3, "stop_token_ids": [0], "logit_bias": {"0": 100, "1": 50}}, '"""', "stop"),
        ({"ignore_eos": True, "max_tokens": 2}, "", "length"),
        ({"ignore_eos": True, "max_tokens": 2, "skip_special_tokens": False}, "<|end|><|end|>", "length"),
    ],
)
def test_where_an_answer_ends(zoo, asked, wanted, reason):
    [choice] = complete(zoo, **{"logit_bias": {"256": 100, "0": 50}} | asked)["choices"]
    assert (choice["text"], choice["finish_reason"]) == (wanted, reason)


def test_log_probabilities_are_the_models_own(zoo):
    logits = AutoModelForCausalLM.from_pretrained(zoo[1] / "plain")(torch.tensor([[*TOKENS, 0]])).logits
    wanted = logits[0, -2:].detach().log_softmax(1)
    reply = complete(zoo, logprobs=2, max_tokens=2, temperature=0.5, logit_bias={"0": 100})
    found = reply["choices"][0]["logprobs"]
    assert (found["tokens"], found["text_offset"]) == (["!", "!"], [0, 1])
    assert found["token_logprobs"] == pytest.approx(wanted[:, 0].tolist(), abs=1e-4)
    for top, row in zip(found["top_logprobs"], wanted, strict=True):
        assert list(top.values())[:2] == pytest.approx(row.topk(2).values.tolist(), abs=1e-4)


def test_each_prompt_has_n_choices_and_counts_once(zoo):
    reply = complete(zoo, prompt=[PROMPT, "Other"], n=2, seed=5, max_tokens=6, ignore_eos=True)
    texts = [choice["text"] for choice in reply["choices"]]
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
    assert len(set(texts)) == 4
    assert texts[2] == text(zoo, prompt="Other", seed=5, max_tokens=6, ignore_eos=True)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (len(TOKENS) + 5, 24)


@pytest.mark.parametrize(
    ("asked", "prompt"),
    [
        ({"chat_template_kwargs": {"speaker": "poet"}}, "user: Hi<|end|>poet: "),
        ({"add_generation_prompt": False}, "user: Hi<|end|>"),
        ({"continue_final_message": True}, "user: Hi"),
        ({"user": "me", "echo": False, "guided_json": None, "best_of": 1}, "user: Hi<|end|>assistant: "),
    ],
)
def test_the_template_gets_its_options(zoo, asked, prompt):
    body = {"model": "plain", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0} | asked
    [choice] = zoo[0].post("v1/chat/completions", json=body).json()["choices"]
    assert choice["message"]["content"] == greedy(zoo[1] / "plain", prompt, COUNT)
