import json
from contextlib import ExitStack

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from loadbay.api.openai.parameters import BOOKKEEPING, Chat, Completion
from tests.support.archives import Archive
from tests.support.llms import tiny
from tests.support.reference import greedy

CHAT = {"model": "llm", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
TEXT = {"model": "llm", "prompt": "Hi there", "temperature": 0}


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    with ExitStack() as clients:
        archive = Archive(tmp_path_factory.mktemp("openai"), clients)
        tiny(archive.folder / "llm")
        archive.scaler("double.pt")
        archive.classes("""
            class Twice(Model):
                def preprocess(self, request):
                    return request.text
                def inference(self, inputs):
                    return [self.uses["llm"].predict([text, text]) for text in inputs]
            class Shouting(Model):
                def postprocess(self, output):
                    return output.upper()
        """)
        archive.config("""
            batchSize: 2
            models:
              llm: &llm {path: llm, task: text-generation, dtype: float32, max_length: 60, max_new_tokens: 8}
              echoing: {<<: *llm, echo: true}
              shouting: {<<: *llm, class: "mine:Shouting"}
              gone: {path: ./gone, task: text-generation}
              twice: {class: "mine:Twice", uses: llm}
              double: {path: double.pt}
        """)
        yield archive.client(), archive.folder / "llm"


def events(reply):
    assert reply.headers["content-type"].startswith("text/event-stream")
    *chunks, done, rest = (event.removeprefix("data: ") for event in reply.text.split("\n\n"))
    assert (done, rest) == ("[DONE]", "")
    return list(map(json.loads, chunks))


def test_plain_text_is_continued_also_through_classes(zoo):
    client, folder = zoo
    wanted = greedy(folder, "Hi there", 8)
    assert client.post("llm", "Hi there").text == wanted != ""
    assert client.post("echoing", "Hi there").text == "Hi there" + wanted
    assert client.post("shouting", "Hi there").text == wanted.upper()
    assert client.post("twice", "Hi there").json() == [wanted, wanted]


@pytest.mark.parametrize("model", ["llm", "shouting"])
def test_a_plain_answer_that_reaches_its_limit_says_so(zoo, model):
    assert zoo[0].post(model, "Hi there").headers["X-Truncated"] == "true"
    stop = greedy(zoo[1], "Hi there", 8)[0]
    stopped = zoo[0].post(model, json={"inputs": "Hi there", "parameters": {"stop": stop}})
    assert (list(stopped.json()[0]), "X-Truncated" in stopped.headers) == (["generated_text"], False)


def test_a_prompt_is_cached_only_for_its_own_key_and_salt(zoo):
    def headers(key):
        return {"Authorization": f"Bearer {key}"} if key else {}

    def cached(prompt, key="", **more):
        body = TEXT | {"prompt": prompt, "max_tokens": 1} | more
        usage = zoo[0].post("v1/completions", json=body, headers=headers(key)).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("secret", "ann"), cached("secret", "ann")] == [0, 5]
    assert [cached("secret", "bob"), cached("secret"), cached("secret", "ann", cache_salt="a")] == [0, 0, 0]
    assert [cached("secret", "ann", cache_salt="a"), cached("secret", "bob", cache_salt="a")] == [5, 0]
    zoo[0].post("llm", json={"text": "plain", "cache_salt": "a"}, headers=headers("ann"))
    assert [cached("plain", "ann", cache_salt="a"), cached("plain", "ann"), cached("plain")] == [4, 0, 0]
    zoo[0].post("twice", "through a class", headers=headers("ann"))
    assert cached("through a class") == 0


def test_chat_goes_through_the_template_whole_or_streamed(zoo):
    client, folder = zoo
    whole = client.post("v1/chat/completions", json=CHAT | {"max_completion_tokens": 5}).json()
    assert whole["choices"][0]["message"]["content"] == greedy(folder, "Hi", 5, chat=True)
    assert (whole["choices"][0]["finish_reason"], whole["usage"]["completion_tokens"]) == ("length", 5)
    streamed = CHAT | {"max_tokens": 5, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = events(client.post("v1/chat/completions", json=streamed))
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert deltas[0]["role"] == "assistant"
    assert "".join(delta.get("content", "") for delta in deltas) == whole["choices"][0]["message"]["content"]
    cached = {"prompt_tokens_details": {"cached_tokens": whole["usage"]["prompt_tokens"] - 1}}
    assert all(chunk["usage"] is None for chunk in chunks)
    assert (last["choices"], last["usage"]) == ([], whole["usage"] | cached)


def test_more_prompts_than_the_cache_holds_wait_their_turn(zoo):
    client, folder = zoo
    prompts = [f"Prompt {'x' * count}" for count in range(12)]
    choices = client.post("v1/completions", json=TEXT | {"prompt": prompts}).json()["choices"]
    assert [choice["text"] for choice in choices] == [greedy(folder, prompt, 8) for prompt in prompts]


def test_step_that_is_too_big_is_made_again_one_generation_at_a_time(zoo):
    client, folder = zoo
    prompts, refusals = ["a", "b", "c"], []

    def refuse_once(module, inputs):
        if isinstance(module, torch.nn.Linear) and not refusals:
            refusals.append(inputs[0].shape[1])
            raise torch.OutOfMemoryError

    wanted = [greedy(folder, prompt, 8) for prompt in prompts]
    with torch.nn.modules.module.register_module_forward_pre_hook(refuse_once):
        choices = client.post("v1/completions", json=TEXT | {"prompt": prompts}).json()["choices"]
    assert ([choice["text"] for choice in choices], refusals) == (wanted, [3])


def test_stop_string_ends_the_answer_and_is_not_in_it(zoo):
    client, folder = zoo
    full = greedy(folder, "Hi there", 8)
    [choice] = client.post("v1/completions", json=TEXT | {"stop": full[-1]}).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == (full.partition(full[-1])[0], "stop")


def test_seed_gives_the_same_text_alone_and_in_company(zoo):
    def first(**more):
        body = TEXT | {"temperature": 1.5, "seed": 7} | more
        return zoo[0].post("v1/completions", json=body).json()["choices"][0]["text"]

    assert first() == first(prompt=["Hi there", "Other"]) != first(seed=8)


@pytest.mark.parametrize(
    ("change", "status", "param", "code"),
    [
        ({"temperature": 3}, 400, "temperature", "bad_request"),
        ({"top_p": "1"}, 400, "top_p", "bad_request"),
        ({"max_tokens": 0}, 400, "max_tokens", "bad_request"),
        ({"stop": [""]}, 400, "stop.0", "bad_request"),
        ({"n": 33, "prompt": ["a", "b"]}, 400, "n", "bad_request"),
        ({"logprobs": 21}, 400, "logprobs", "bad_request"),
        ({"logit_bias": {"257": 1}}, 400, "logit_bias", "bad_request"),
        ({"logit_bias": {"word": 1}}, 400, "logit_bias", "bad_request"),
        ({"stop_token_ids": [-1]}, 400, "stop_token_ids", "bad_request"),
        ({"min_tokens": 9}, 400, "min_tokens", "bad_request"),
        ({"min_tokens": 2, "stop": "a"}, 400, "min_tokens", "bad_request"),
        ({"guided_choice": ["a"]}, 400, "guided_choice", "bad_request"),
        ({"prompt_logprobs": 0}, 400, "prompt_logprobs", "bad_request"),
        ({"num_beams": 4}, 400, "num_beams", "bad_request"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, 400, "max_tokens", "bad_request"),
        ({"prompt": ["x" * 20_000] * 60}, 400, None, "context_length_exceeded"),
        ({"echo": True}, 400, "echo", "bad_request"),
        ({"tool_choice": "required"}, 400, "tool_choice", "bad_request"),
        ({"prompt": None}, 400, "prompt", "bad_request"),
        ({"prompt": [10**9]}, 400, None, "bad_request"),
        ({"prompt": [[]]}, 400, None, "bad_request"),
        ({"prompt": ["fine", "word " * 100]}, 400, None, "context_length_exceeded"),
        ({"prompt": "x" * 10**6}, 400, None, "context_length_exceeded"),
        ({"max_tokens": 60}, 400, None, "context_length_exceeded"),
        ({"max_completion_tokens": 60}, 400, None, "context_length_exceeded"),
        ({"model": None}, 400, "model", "bad_request"),
        ({"model": "shouting"}, 400, "model", "bad_request"),
        ({"model": "double"}, 404, "model", "model_not_found"),
        ({"model": "gone"}, 503, None, "model_load_failure"),
    ],
)
def test_error_has_openais_shape(zoo, change, status, param, code):
    reply = zoo[0].post("v1/completions", json=TEXT | change)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"], error["code"]) == (status, param, code)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 70) | st.floats(-3, 3) | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["role", "content", "text"]), inner)
    ),
    max_leaves=5,
)
KEYS = sorted({"model", "echo", *Chat.model_fields, *Completion.model_fields})


@settings(max_examples=120)
@given(st.sampled_from(["v1/completions", "v1/chat/completions"]), st.sampled_from(KEYS), JSON)
def test_no_parameter_is_a_server_error(zoo, route, key, value):
    body = CHAT if "chat" in route else TEXT
    assert zoo[0].post(route, json=body | {key: value}).status_code in (200, 400, 404)


CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
FULL_CHAT = CHAT | {
    "messages": [{"role": "assistant", "content": [{"type": "text", "text": "Hi"}], "tool_calls": [CALL]}],
    "tools": [{"type": "function", "function": {"name": "clock"}}],
    "tool_choice": "none",
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {}}},
    "stream_options": {},
    "max_tokens": 1,
}
VALID = [
    ("v1/completions", TEXT | {"max_tokens": 1}),
    ("v1/chat/completions", FULL_CHAT),
    ("llm", {"text": "Hi"}),
    ("llm", {"inputs": "Hi", "parameters": {"max_new_tokens": 1}}),
]


def with_field(data, name, value):
    """Each copy of the data in which one object, other than a schema, has this field too."""
    if isinstance(data, dict):
        yield data | {name: value}
        for key in data.keys() - {"schema"}:
            yield from (data | {key: one} for one in with_field(data[key], name, value))
    elif isinstance(data, list):
        yield from ([one] for one in with_field(data[0], name, value))


@settings(max_examples=15)
@given(st.from_regex("x[a-hj-z_]{0,9}", fullmatch=True), JSON)
def test_an_unknown_field_anywhere_is_refused(zoo, name, value):
    for route, body in VALID:
        for changed in with_field(body, name, value):
            reply = zoo[0].post(route, json=changed)
            assert (reply.status_code, name in reply.text) == (400, True), changed


def test_bookkeeping_leaves_the_answer_as_it_is(zoo):
    assert [zoo[0].post(route, json=body).status_code for route, body in VALID] == [200] * len(VALID)
    plain, noted = (
        zoo[0].post("v1/completions", json=more | TEXT).json()["choices"]
        for more in ({}, dict.fromkeys(BOOKKEEPING, "a"))
    )
    assert plain == noted


def test_only_language_models_are_listed(zoo):
    names = [card["id"] for card in zoo[0].get("v1/models").json()["data"]]
    assert names == ["llm", "echoing", "shouting", "gone"]
    assert zoo[0].get("v1/images").json()["error"]["code"] == "unknown_url"
