"""The tests that take `model` run on both backends, with the same weights."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jsonschema
import psutil
import pytest
import transformers  # noqa: F401 (scripts/test-oldest leaves out the files that import it)

from tests.support.archives import Archive, entry_of, eventually, failure_of
from tests.support.ggufs import ascii_model, write_gguf
from tests.support.llms import TOOLS_TEMPLATE
from tests.support.reference import greedy
from tests.support.small_address_space import start_limited

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Köln", "Zürich"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
HI = [{"role": "user", "content": "Hi"}]
both = pytest.mark.parametrize("model", ["torch", "gguf"])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = ascii_model(tmp_path_factory.mktemp("source"), max_position_embeddings=65536)
    write_gguf(folder, folder.parent / "tiny.gguf")
    return folder


@pytest.fixture(scope="module")
def file(source):
    return source.parent / "tiny.gguf"


@pytest.fixture(scope="module")
def client(tmp_path_factory, source, file):
    with ExitStack() as clients:
        archive = Archive(tmp_path_factory.mktemp("gguf"), clients)
        archive.classes("""
            class Twice(Model):
                def inference(self, inputs):
                    return [self.uses["gguf"].predict(["Hi there"] * 2) for _ in inputs]
        """)
        archive.config(f"""
            batchSize: 3
            models:
              torch: {{path: {source}, dtype: float32, max_length: 512, max_new_tokens: 8}}
              gguf: {{path: {file}, max_length: 512, max_new_tokens: 8}}
              twice: {{class: "mine:Twice", uses: gguf}}
        """)
        yield archive.client()


def complete(client, model, key="", **asked):
    body = {"model": model, "prompt": "Hi there", "temperature": 0} | asked
    return client.post("v1/completions", json=body, headers={"Authorization": key} if key else {})


def text(client, model, **asked):
    reply = complete(client, model, **asked)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["text"]


def chat(client, model, **asked):
    reply = client.post(
        "v1/chat/completions", json={"model": model, "messages": HI, "temperature": 0} | asked
    )
    assert reply.status_code == 200, reply.text
    return reply


def process_of(name):
    [found] = [one for one in psutil.Process().children(recursive=True) if _name_of(one) == name]
    return found


def _name_of(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE and process.name()
    except psutil.Error:
        return None


@both
def test_greedy_text_is_that_of_transformers(client, source, model):
    prompts = [f"Prompt {'x' * count}" for count in (0, 3, 6, 7, 10, 11, 12)]  # no near ties; 3 run at once
    choices = complete(client, model, prompt=prompts).json()["choices"]
    assert [one["text"] for one in choices] == [greedy(source, prompt, 8) for prompt in prompts]
    assert client.post(model, "Hi there").text == greedy(source, "Hi there", 8)


@both
def test_chat_goes_through_the_template_whole_or_streamed(client, source, model):
    whole = chat(client, model, max_tokens=5).json()
    assert whole["choices"][0]["message"]["content"] == greedy(source, "Hi", 5, chat=True)
    assert (whole["choices"][0]["finish_reason"], whole["usage"]["completion_tokens"]) == ("length", 5)
    streamed = chat(client, model, max_tokens=5, stream=True, stream_options={"include_usage": True})
    *chunks, last = (json.loads(one.removeprefix("data: ")) for one in streamed.text.split("\n\n")[:-2])
    pieces = [chunk["choices"][0]["delta"].get("content", "") for chunk in chunks]
    assert "".join(pieces) == whole["choices"][0]["message"]["content"]
    assert last["usage"]["total_tokens"] == len("user: Hi" + "$" + "assistant: ") + 5


@both
def test_an_answer_ends_at_a_stop_string_a_stop_token_or_the_end_token(client, model):
    def ending(**asked):
        reply = complete(client, model, **asked).json()
        return (
            reply["choices"][0]["text"],
            reply["choices"][0]["finish_reason"],
            reply["usage"]["completion_tokens"],
        )

    full = text(client, model)
    before = full.partition(full[-1])[0]
    assert ending(stop=full[-1]) == (before, "stop", len(before) + 1)
    assert ending(stop_token_ids=[ord(full[-1]) - ord("!")]) == (before, "stop", len(before) + 1)
    assert ending(logit_bias={"256": 100}) == ("", "stop", 1)


@both
def test_sampling_settings_are_honoured(client, model):
    sample = partial(text, client, model, temperature=1.5, max_tokens=12)
    assert sample(seed=7) == sample(seed=7) != sample(seed=8)
    plain = text(client, model, max_tokens=12)
    assert sample(top_k=1) == sample(top_p=0.001) == sample(min_p=1) == plain
    penalised = partial(text, client, max_tokens=12, prompt=plain * 2, repetition_penalty=2)
    assert penalised(model) == penalised("torch") != text(client, model, max_tokens=12, prompt=plain * 2)


@both
def test_an_answer_fits_its_schema_and_a_call_its_function(client, model):
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}
    choices = chat(client, model, response_format=wanted, temperature=2, seed=0, n=6, max_tokens=60).json()[
        "choices"
    ]
    assert {json.loads(one["message"]["content"])["city"] for one in choices} <= {"Köln", "Zürich"}
    assert {one["finish_reason"] for one in choices} == {"stop"}
    [choice] = chat(client, model, tools=[WEATHER], tool_choice="required", max_tokens=80).json()["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "weather")
    jsonschema.validate(json.loads(call["function"]["arguments"]), CITY)


@both
def test_a_prompt_is_never_cut(client, model):
    assert complete(client, model, prompt="x" * 512).json()["error"]["code"] == "context_length_exceeded"
    assert complete(client, model, prompt="x" * 509).json()["usage"]["completion_tokens"] == 3


@both
def test_a_prompt_is_cached_only_for_its_own_key_and_salt(client, model):
    def cached(key="", **more):
        usage = complete(client, model, key, prompt="secret", max_tokens=1, **more).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("ann"), cached("ann")] == [0, 5]
    assert [cached("bob"), cached(), cached("ann", cache_salt="a"), cached("eve")] == [0, 0, 0, 0]
    assert cached("ann", cache_salt="a") == 5


@pytest.mark.parametrize(
    "asked",
    [
        {"frequency_penalty": 1},
        {"presence_penalty": 1},
        {"min_tokens": 2},
        {"ignore_eos": True},
        {"logprobs": 1},
    ],
)
def test_what_llama_cpp_cannot_honour_is_refused_by_name(client, asked):
    reply = complete(client, "gguf", **asked)
    assert (reply.status_code, min(asked) in reply.text) == (400, True)


def test_generations_that_share_a_small_cache_wait_for_room(archive, source, file):
    archive.config(f"batchSize: 8\nmodels: {{m: {{path: {file}, cache_tokens: 256}}}}")
    # Each next token of these leads by 0.14 or more. With a 16-bit cache, a near tie depends on the batch.
    client, prompts = archive.client(), [f"{count} {'x' * 70}" for count in (4, 7, 9, 12, 15, 19, 20, 21)]
    assert (entry_of(client, "m")["max_sequences"], entry_of(client, "m")["cache_tokens"]) == (8, 256)
    choices = complete(client, "m", prompt=prompts, max_tokens=6).json()["choices"]
    assert [one["text"] for one in choices] == [greedy(source, prompt, 6) for prompt in prompts]


def test_a_class_can_use_it(client, source):
    assert client.post("twice", json=1).json() == [greedy(source, "Hi there", 8)] * 2


def test_its_process_listens_only_on_a_private_socket_that_needs_a_key(client):
    process = process_of("gguf")
    assert process.net_connections("inet") == []
    [path] = Path(process.cwd()).glob("*.sock")
    assert path.parent.stat().st_mode & 0o077 == 0
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"/proc/{process.pid}/cwd/{path.name}")
        connection.sendall(b"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{}")
        assert connection.recv(12) == b"HTTP/1.1 401"


def test_special_tokens_are_written_on_request_and_tools_may_be_optional(archive, source):
    def change(writer):
        writer.add_token_types([3, *[1] * 26, 3, *[1] * 228, 3])  # "!" and "<" are special too
        writer.add_chat_template(TOOLS_TEMPLATE)

    write_gguf(source, archive.folder / "m.gguf", change=change)
    archive.config("models: {m: {path: m.gguf, max_length: 256, max_new_tokens: 3}}")
    client, asked = archive.client(), {"logit_bias": {"0": 100}}
    assert [text(client, "m", **asked, skip_special_tokens=skip) for skip in (True, False)] == ["", "!!!"]
    assert chat(client, "m", tools=[WEATHER], **asked).json()["choices"][0]["message"]["content"] == "!!!"
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    reply = client.post("v1/chat/completions", json={"messages": HI, "tools": [strict]})
    assert (reply.status_code, "`strict`" in reply.text) == (400, True)


def test_a_request_that_is_given_up_frees_its_slot(archive, file):
    archive.config(f"models: {{slow: {{path: {file}, timeout: 1.5}}}}")
    client = archive.client()
    pid = process_of("slow").pid
    assert complete(client, "slow", max_tokens=65000).status_code == 504
    assert (len(text(client, "slow", max_tokens=2)), process_of("slow").pid) == (2, pid)


def test_a_crash_fails_its_requests_and_the_model_comes_back(archive, file):
    archive.config(f"models: {{frail: {{path: {file}}}}}")
    client = archive.client()
    process = process_of("frail")
    idle = sum(process.cpu_times()[:2])
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(complete, client, "frail", max_tokens=65000)
        eventually(lambda: sum(process.cpu_times()[:2]) > idle + 0.2)
        os.kill(process.pid, signal.SIGKILL)
    error = reply.result().json()["error"]
    assert (error["code"], "SIGKILL" in error["message"]) == ("model_crashed", True)
    eventually(lambda: complete(client, "frail", max_tokens=2).status_code == 200)


def test_what_only_the_library_finds_is_a_structured_failure(archive, source):
    write_gguf(source, archive.folder / "odd.gguf", change=lambda writer: writer.add_block_count(3))
    archive.config("models: {odd: {path: odd.gguf}}")
    failure = failure_of(archive.client().post("odd", "Hi"))
    assert (failure["kind"], "blk.2" in failure["message"]) == ("artifact_format", True)


def test_a_failed_allocation_is_a_structured_failure(archive, source, monkeypatch):
    """The cache needs 4 GiB, which is hidden from the plan."""
    monkeypatch.setattr("loadbay.models.backends.llamacpp.model_file._bytes_a_token", lambda *_: 0)
    monkeypatch.setattr("loadbay.models.backends.llamacpp.server.start", start_limited)
    wide = ascii_model(
        archive.folder / "wide", max_position_embeddings=65536, head_dim=4096, num_attention_heads=2
    )

    def widen(writer):
        writer.add_key_length(4096)
        writer.add_value_length(4096)

    write_gguf(wide, archive.folder / "huge.gguf", change=widen)
    archive.config("models: {huge: {path: huge.gguf}}")
    failure = failure_of(archive.client().post("huge", "Hi"))
    assert (failure["kind"], "llama.cpp" in failure["message"]) == ("host_memory", True)


def test_lazy_models_take_turns_and_a_new_file_replaces_the_old(archive, source, file):
    for name in "ab":
        archive.write(f"{name}.gguf", file.read_bytes())
    archive.config(f"""
        loadbay: {{memory_budget: {file.stat().st_size * 3 // 2}}}
        models:
          lazy-a: {{path: a.gguf, load: lazy, max_length: 64}}
          lazy-b: {{path: b.gguf, load: lazy, max_length: 64}}
    """)
    client = archive.client()
    wanted = text(client, "lazy-a", max_tokens=4)
    first = process_of("lazy-a")
    assert text(client, "lazy-b", max_tokens=4) == wanted
    assert entry_of(client, "lazy-a")["state"] == "idle"
    eventually(lambda: not _name_of(first))
    end = ord(wanted[0]) - ord("!")
    new = write_gguf(source, archive.folder / ".new", change=lambda writer: writer.add_eos_token_id(end))
    new.replace(archive.folder / "b.gguf")
    eventually(lambda: text(client, "lazy-b", max_tokens=4) == "")


def test_a_split_set_is_served_from_a_url_and_from_the_hubs_cache(archive, source, tmp_path, monkeypatch):
    snapshot = tmp_path / "hub/models--owner--name/snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    write_gguf(source, snapshot / "m.gguf", split_max_tensors=11)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    site = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=snapshot))
    with site, ThreadPoolExecutor(1) as thread, ExitStack() as stack:
        thread.submit(site.serve_forever)
        stack.callback(site.shutdown)
        archive.config(f"""
            models:
              url: {{path: "http://127.0.0.1:{site.server_port}/m-00001-of-00002.gguf", max_length: 64}}
              hub: {{path: owner/name@{snapshot.name}/m-00001-of-00002.gguf, max_length: 64}}
              absent: {{path: owner/name/other.gguf}}
        """)
        client = archive.client()
        assert [text(client, name, max_tokens=8) for name in ("url", "hub")] == [
            greedy(source, "Hi there", 8)
        ] * 2
        assert failure_of(client.post("absent", "Hi"))["kind"] == "download_failed"
