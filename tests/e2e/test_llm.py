"""Real models on 2 real DeepSpeed ranks under both frontends, through OpenAI's client and LangChain's."""

import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pytest
import requests
from pydantic import BaseModel, Field

from tests.support import hf_models
from tests.support.archives import Archive, eventually
from tests.support.grpc_client import GrpcClient
from tests.support.llms import tiny, tool_caller
from tests.support.reference import greedy

pytestmark = pytest.mark.long_under("torchserve")

PROMPTS = [
    "The capital of France is",
    "def add(a, b):",
    "Ünïcödé and 日本語",
    "One, two, three, four, five, six,",
]
TOKENS, LONG = 10, 2000
CALL = '<tool_call>{"name": "Weather", "arguments": {"city": "Rome"}}</tool_call>'
# Runs in every Python of the server. On rank 1, each normalisation layer raises while the flag file exists.
SABOTAGE = """
import os
if os.environ.get("RANK") == "1":
    import torch
    def trip(module, inputs):
        if "Norm" in type(module).__name__ and os.path.exists(os.environ["FLAG"]):
            raise RuntimeError("sabotage")
    torch.nn.modules.module.register_module_forward_pre_hook(trip)
"""
CONFIG = """
    minWorkers: 1
    maxWorkers: 1
    parallelType: tp
    torchrun: {{nproc-per-node: 2, rdzv-endpoint: "127.0.0.1:0"}}
    continuousBatching: {continuous}
    batchSize: 16
    maxBatchDelay: 20
    loadbay: {{grpc_streams: true}}
    models:
      double: {{path: double.pt}}
      held: {{class: "mine:Held", uses: opt}}
      embed: {{path: embed, task: text-embedding}}
"""


class Zoo:
    def __init__(self, server, sources, flag):
        self.server, self.sources, self.flag = server, sources, flag
        self.client = openai.OpenAI(base_url=f"{server.base}/v1", api_key="unused", max_retries=0)

    def complete(self, model, prompt, **more):
        settings = {"temperature": 0, "max_tokens": TOKENS} | more
        return self.client.completions.create(model=model, prompt=prompt, **settings)

    def text(self, model, prompt):
        return self.complete(model, prompt).choices[0].text

    def streamed(self, model, prompt):
        return "".join(chunk.choices[0].text for chunk in self.complete(model, prompt, stream=True))

    def wanted(self, model, prompt):
        return greedy(self.sources[model], prompt, TOKENS)

    def held(self):
        """The tokens of unfinished generations, on each rank."""
        return self.server.post("held", json=[0]).json()


def served(frontend, home, continuous, **others):
    archive = Archive(home / "archive")
    archive.scaler("double.pt")
    hf_models.bert(archive.folder / "embed")
    tiny(home / "opt", "opt", config={"max_position_embeddings": 2048})
    sources = {"opt": home / "opt", **others}
    archive.classes("""
        class Held(Model):
            def inference(self, inputs):
                from loadbay.models.llm.scheduler import scheduler_for

                engine = self.uses["opt"].module
                kept = scheduler_for("opt", engine).kept_tokens
                return [[tokens - kept for tokens in engine.held()] for _ in inputs]
    """)
    entry = "      {}: {{path: {}, task: text-generation, dtype: float32, max_new_tokens: {}}}\n"
    archive.config(
        CONFIG.format(continuous=continuous) + "".join(entry.format(*one, TOKENS) for one in sources.items())
    )
    (home / "sitecustomize.py").write_text(SABOTAGE)
    path = os.pathsep.join(filter(None, [str(home), os.environ.get("PYTHONPATH")]))
    with frontend.serve(archive.folder, home, env={"PYTHONPATH": path, "FLAG": str(home / "flag")}) as server:
        report = server.wait_until_loaded()
        assert report["state"] == "ready", json.dumps(report)
        yield Zoo(server, sources, home / "flag")


@pytest.fixture(scope="module")
def continuous(frontend, tmp_path_factory):
    from huggingface_hub import snapshot_download

    names = {"smol": "HuggingFaceTB/SmolLM2-135M-Instruct", "pythia": "EleutherAI/pythia-70m"}
    for name in names.values():
        snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*")
    home = tmp_path_factory.mktemp("continuous")
    yield from served(frontend, home, True, caller=tool_caller(home / "caller", CALL), **names)


@pytest.fixture(scope="module")
def by_batch(frontend, tmp_path_factory):
    yield from served(frontend, tmp_path_factory.mktemp("by_batch"), False)


@pytest.fixture
def zoo(frontend, request):
    return request.getfixturevalue(request.param)


# Only TorchServe has this mode. It is the one that CI runs there.
BY_BATCH = [pytest.mark.only_under("torchserve"), pytest.mark.long_under()]
EACH_MODEL = pytest.mark.parametrize(
    ("zoo", "model"),
    [
        ("continuous", "smol"),
        pytest.param("continuous", "pythia", marks=pytest.mark.long),
        ("continuous", "opt"),
        pytest.param("by_batch", "opt", marks=BY_BATCH),
    ],
    indirect=["zoo"],
)
EACH_MODE = pytest.mark.parametrize(
    "zoo", ["continuous", pytest.param("by_batch", marks=BY_BATCH)], indirect=True
)


@EACH_MODEL
def test_greedy_text_equals_transformers_alone_concurrent_and_streamed(zoo, model):
    wanted = [zoo.wanted(model, prompt) for prompt in PROMPTS]
    assert zoo.text(model, PROMPTS[0]) == wanted[0]
    assert zoo.server.post(model, data=PROMPTS[2].encode()).text == wanted[2]
    with ThreadPoolExecutor(9) as pool:
        answers = [pool.submit(ask, model, prompt) for ask in (zoo.text, zoo.streamed) for prompt in PROMPTS]
        neighbour = pool.submit(zoo.server.post, "double", json=[[1, 2]])
    assert [answer.result() for answer in answers] == wanted * 2
    assert neighbour.result().json() == [[2, 4]]


@EACH_MODEL
def test_text_is_right_straight_after_bad_requests_and_a_fault_on_one_rank(zoo, model):
    for bad in ({"temperature": 9}, {"max_tokens": 10**6}):
        with pytest.raises(openai.BadRequestError):
            zoo.complete(model, PROMPTS[0], **bad)
    assert zoo.text(model, PROMPTS[1]) == zoo.wanted(model, PROMPTS[1])
    zoo.flag.touch()
    try:
        reply = zoo.server.post("v1/completions", json={"model": model, "prompt": PROMPTS[0]})
    finally:
        zoo.flag.unlink()
    assert (reply.status_code, reply.json()["error"]["failures"][0]["rank"]) == (500, 1)
    assert zoo.text(model, PROMPTS[3]) == zoo.wanted(model, PROMPTS[3])


def test_chat_streams_what_transformers_says(continuous):
    question = "What is the capital of France?"
    chunks = list(
        continuous.client.chat.completions.create(
            model="smol", messages=[{"role": "user", "content": question}], temperature=0, stream=True
        )
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == greedy(continuous.sources["smol"], question, TOKENS, chat=True)
    assert "Paris" in text
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_next_turn_of_a_chat_reads_only_what_is_new(continuous):
    def ask(messages):
        return continuous.client.chat.completions.create(
            model="smol", messages=messages, temperature=0, max_tokens=TOKENS
        )

    first = ask(messages := [{"role": "user", "content": "Name a colour."}])
    messages.append({"role": "assistant", "content": first.choices[0].message.content})
    second = ask(messages := [*messages, {"role": "user", "content": "And another?"}])
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
    turns = tuple(message["content"] for message in messages)
    assert second.choices[0].message.content == greedy(continuous.sources["smol"], turns, TOKENS, chat=True)


def test_short_request_passes_a_long_one_whose_client_then_leaves(frontend, continuous):
    with continuous.complete("opt", "Long", max_tokens=LONG, stream=True) as long:
        next(long)
        assert continuous.text("opt", PROMPTS[0]) == continuous.wanted("opt", PROMPTS[0])
        assert min(continuous.held()) > 0
    eventually(lambda: continuous.held() == [0, 0])
    if frontend.is_torchserve:
        assert "Connection to client got closed" in continuous.server.log()


@EACH_MODE
def test_error_in_mid_stream_ends_it_with_an_error_event(zoo):
    stream = zoo.complete("opt", "Long", max_tokens=LONG, stream=True)
    next(stream)
    zoo.flag.touch()
    try:
        with pytest.raises(openai.APIError, match="sabotage"):
            list(stream)
    finally:
        zoo.flag.unlink()
    assert zoo.held() == [0, 0]


@EACH_MODE
@pytest.mark.only_under("torchserve")
def test_other_ways_in_keep_working(zoo, tmp_path):
    assert requests.get(f"{zoo.server.base}/_ready", timeout=60).json() == {"ready": True}
    client, fields = GrpcClient(zoo.server, tmp_path), {"model": b"opt", "data": PROMPTS[0].encode()}
    parts = list(client.stream(**fields, stream=b"true"))
    assert client.predict(**fields).decode() == b"".join(parts).decode() == zoo.wanted("opt", PROMPTS[0])
    assert (len(parts) > 1) == ("smol" not in zoo.sources)  # `continuousBatching` allows one message


class Weather(BaseModel):
    """Get a city's weather."""

    city: Literal["Paris", "Rome"]


class Note(BaseModel):
    text: str = Field(max_length=4)
    stars: int = Field(ge=-3, le=12)
    flags: list[bool | None] = Field(max_length=2)


def chat_model(zoo, model):
    from langchain_openai import ChatOpenAI

    url = f"{zoo.server.base}/v1"
    return ChatOpenAI(model=model, base_url=url, api_key="unused", temperature=0, max_tokens=100)


def test_a_hundred_sampled_answers_all_fit_their_schema(continuous):
    asked = {"model": "opt", "messages": [{"role": "user", "content": "Hi"}], "n": 50, "max_tokens": 100}
    replies = [
        continuous.client.chat.completions.parse(**asked, response_format=Note, temperature=2, seed=seed)
        for seed in (0, 50)
    ]
    answers = [choice.message.content for reply in replies for choice in reply.choices]
    assert len(answers) == 100 and len(set(answers)) > 90
    for answer in answers:
        jsonschema.validate(json.loads(answer), Note.model_json_schema())


def test_streamed_log_probabilities_spell_the_answer(continuous):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    asked = {"model": "smol", "temperature": 0, "logprobs": True, "top_logprobs": 2}
    with continuous.client.chat.completions.stream(messages=messages, **asked) as stream:
        [choice] = stream.get_final_completion().choices
    assert "".join(one.token for one in choice.logprobs.content) == choice.message.content
    for one in choice.logprobs.content:
        first, second = one.top_logprobs
        assert (first.token, first.logprob) == (one.token, one.logprob)
        assert 0.1 < math.exp(first.logprob) + math.exp(second.logprob) < 1.001


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output_from_a_model_without_tools(continuous, method):
    structured = chat_model(continuous, "smol").with_structured_output(Weather, method=method)
    assert structured.invoke("What is the weather in the city of Rome?") == Weather(city="Rome")


def test_langchain_gets_a_streamed_call_and_sends_back_its_result(continuous):
    model = chat_model(continuous, "caller").bind_tools([Weather])
    first, *others = model.stream("Go")
    [call] = (reply := sum(others, first)).tool_calls
    assert (call["name"], call["args"]) == ("Weather", {"city": "Rome"})
    assert (reply.content, reply.response_metadata["finish_reason"]) == ("", "tool_calls")

    result = {"role": "tool", "tool_call_id": call["id"], "content": "Sun"}
    prompt = f"tool: Weather<|end|>user: Go<|end|>assistant: {CALL}<|end|>tool: Sun<|end|>assistant: "
    answer = model.invoke([("user", "Go"), reply, result], max_tokens=TOKENS)
    assert answer.content == continuous.wanted("caller", prompt).strip()

    with pytest.raises(openai.BadRequestError, match="chat template has no tools"):
        chat_model(continuous, "smol").bind_tools([Weather]).invoke("Go")


def test_langchain_embeds_once_it_has_the_setting_that_its_400_names(continuous, monkeypatch):
    import tiktoken
    from langchain_openai import OpenAIEmbeddings

    # tiktoken would download OpenAI's vocabulary.
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "encoding_for_model", lambda model: encoding)
    given = {"model": "embed", "base_url": f"{continuous.server.base}/v1", "api_key": "unused"}
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**given).embed_documents(["abc", "de"])
    vectors = OpenAIEmbeddings(**given, check_embedding_ctx_length=False).embed_documents(["abc", "de"])
    hf_models.assert_same(vectors, continuous.server.post("embed", json=["abc", "de"]).json())
