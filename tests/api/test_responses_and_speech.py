"""`v1/responses`, `v1/audio/transcriptions` and chat histories, through real clients and the own server."""

import asyncio
import json
from typing import Literal

import openai
import pytest
import requests
from openai.types.audio import Transcription
from openai.types.responses import Response, ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from pydantic import BaseModel, TypeAdapter

from loadbay.models.llm.tool_calls import CALL_FORMATS
from tests.support import hf_models
from tests.support.archives import Archive
from tests.support.ggufs import write_gguf
from tests.support.llms import END, TOOLS_TEMPLATE, tiny, tokenizer, tool_caller, word_chain
from tests.support.own_server import serve_own

OSLO = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
SCRIPTS = {
    "Go": OSLO,
    "Cold": "Wear a hat.",
    "Both": f'Wait.{OSLO}\n<tool_call>{{"name": "clock", "arguments": {{}}}}</tool_call>',
}
CHAINS = [
    [
        f"Go{END}assistant: ",
        "<tool_call>",
        '{"name": "weather", "arguments": {"city": "Oslo"}}',
        "</tool_call>",
    ],
    ["}", "</tool_call>"],
    [f"Cold{END}assistant: ", "Wear a hat."],
]
both = pytest.mark.parametrize("name", ["torch", "gguf"])
THINKING = "{% if enable_thinking is false %}Briefly: {% endif %}"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
CLOCK = {"type": "function", "name": "clock"}
GO = {"role": "user", "content": "Go"}
GREEDY = {"model": "plain", "temperature": 0}
EVENT = TypeAdapter(ResponseStreamEvent)
SOUND = ("speech.wav", hf_models.SPEECH.read_bytes())


class Place(BaseModel):
    city: Literal["Paris", "Zürich"]


def scripted(folder):
    """A model that answers each of `SCRIPTS`."""
    tool_caller(folder, "")
    biases = []
    for question, answer in SCRIPTS.items():
        cue = tokenizer().encode(f"{question}{END}assistant: ")
        tokens = cue + tokenizer().encode(answer + END)
        biases += [[tokens[: end + 1], 100.0] for end in range(len(cue), len(tokens))]
    (folder / "generation_config.json").write_text(json.dumps({"sequence_bias": biases}))


def thinker(folder):
    """Its template opens the reasoning, and its format of calls marks it."""
    tiny(folder)
    (folder / "chat_template.jinja").write_text(TOOLS_TEMPLATE + "<think>")
    reasoning = {"open": "<think>", "close": "</think>", "content": "text"}
    fields = CALL_FORMATS[0]["fields"] | {"reasoning_content": reasoning}
    file = folder / "tokenizer_config.json"
    template = {"start_anchor": "assistant: ", "fields": fields}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"response_template": template}))


def multilingual_whisper(folder):
    """Two of its letters stand for languages."""
    file = hf_models.whisper(folder) / "generation_config.json"
    languages = {"lang_to_id": {"<|en|>": 1, "<|de|>": 2}, "task_to_id": {"transcribe": 3}}
    file.write_text(json.dumps(json.loads(file.read_text()) | languages | {"max_new_tokens": 8}))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("clients")
    (home / "zoo").mkdir()
    archive = Archive(home / "zoo")
    scripted(archive.folder / "caller")
    (tiny(archive.folder / "plain") / "chat_template.jinja").write_text(TOOLS_TEMPLATE + THINKING)
    thinker(archive.folder / "thinker")
    write_gguf(word_chain(archive.folder / "agent", CHAINS), archive.folder / "agent.gguf")
    hf_models.wav2vec(archive.folder / "ctc", "ForCTC")
    multilingual_whisper(archive.folder / "whisper")
    archive.config("""
        models:
          plain: {path: plain, task: text-generation, dtype: float32}
          thinker: {path: thinker, task: text-generation, dtype: float32}
          caller: {path: caller, task: text-generation, dtype: float32}
          torch: {path: agent, dtype: float32}
          gguf: {path: agent.gguf}
          alias: {split: {caller: 1}}
          ctc: {path: ctc, task: automatic-speech-recognition}
          whisper: {path: whisper, task: automatic-speech-recognition}
    """)
    with serve_own(archive.folder, home) as server:
        yield server


@pytest.fixture(scope="module")
def options(server):
    return {"base_url": f"{server.inference}/v1", "api_key": "none", "max_retries": 0}


@pytest.fixture(scope="module")
def client(options):
    with openai.OpenAI(**options) as client:
        yield client


def post(client, **body):
    return requests.post(f"{client.base_url}responses", json=body)


def events(client, **asked):
    """Checked against the package's types, which its own client does not do."""
    found = []
    for block in post(client, stream=True, **asked).text.split("\n\n")[:-1]:
        name, data = block.split("\n")
        found.append(EVENT.validate_json(data.removeprefix("data: "), strict=True))
        assert (name, found[-1].sequence_number) == (f"event: {found[-1].type}", len(found) - 1)
    return found


def summary(response):
    return [
        (item.name, item.arguments) if item.type == "function_call" else item.content[0].text
        for item in response.output
    ]


def respond(client, **asked):
    """The whole answer, once the stream has been found to say the same."""
    reply = post(client, **asked)
    assert reply.status_code == 200, reply.text
    whole, streamed = Response.model_validate_json(reply.text, strict=True), events(client, **asked)
    last = streamed[-1]
    assert (last.type, summary(last.response)) == (f"response.{whole.status}", summary(whole))
    assert [one.item for one in streamed if one.type == "response.output_item.done"] == last.response.output
    for index, item in enumerate(summary(whole)):
        deltas = [one.delta for one in streamed if one.type.endswith(".delta") and one.output_index == index]
        assert "".join(deltas) == (item if isinstance(item, str) else item[1])
    return whole


def continued(client, prompt):
    """The text and the prompt's length, which together tell what the model has read."""
    reply = client.completions.create(prompt=prompt, max_tokens=8, **GREEDY)
    return reply.choices[0].text, reply.usage.prompt_tokens


def test_a_text_is_answered_with_its_usage(client):
    response = respond(client, model="alias", input="Cold", store=False, metadata={"a": "b"})
    assert (response.output_text, response.status, response.model) == ("Wear a hat.", "completed", "caller")
    read = len(tokenizer().encode(f"user: Cold{END}assistant: "))
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (read, 12, read + 12)


def test_the_events_come_in_openais_order(client):
    asked = {"model": "caller", "input": "Cold", "extra_headers": {"X-Request-ID": "mine"}}
    with client.responses.create(stream=True, **asked) as stream:
        kinds = list(dict.fromkeys(one.type.removeprefix("response.") for one in stream))
    assert stream.response.headers["X-Request-ID"] == "mine"
    assert kinds == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]


def test_an_answer_at_its_limit_is_incomplete(client):
    response = respond(client, model="caller", input="Cold", max_output_tokens=4)
    assert (response.output_text, response.incomplete_details.reason) == ("Wear", "max_output_tokens")
    assert response.status == response.output[0].status == "incomplete"


def test_items_reach_the_model_as_a_chat(client):
    items = [
        {"role": "developer", "content": "B"},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Go"}]},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait.", "annotations": []}]},
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": '{"city":"Oslo"}'},
        {"type": "function_call_output", "call_id": "1", "output": "Cold"},
    ]
    asked = {"instructions": "A", "input": items, "reasoning": {"effort": "none"}, "max_output_tokens": 8}
    response = respond(client, **asked, **GREEDY)
    prompt = f"system: A\nB{END}user: Go{END}assistant: Wait.{OSLO}{END}tool: Cold{END}assistant: Briefly: "
    assert (response.output_text, response.usage.input_tokens) == continued(client, prompt)


@pytest.mark.parametrize(
    ("asked", "wanted"),
    [
        ({}, ["Wait.", ("weather", '{"city": "Oslo"}'), ("clock", "{}")]),
        ({"parallel_tool_calls": False}, ["Wait.", ("weather", '{"city": "Oslo"}')]),
        ({"tool_choice": "none"}, [SCRIPTS["Both"]]),
        ({"tool_choice": CLOCK}, [("clock", "{}")]),
        ({"tool_choice": "required", "tools": [CLOCK]}, [("clock", "{}")]),
    ],
)
def test_calls_are_items(client, asked, wanted):
    asked = {"model": "caller", "input": "Both", "tools": [WEATHER, CLOCK], "temperature": 0} | asked
    assert summary(respond(client, **asked)) == wanted


def test_reasoning_is_an_item_that_can_be_sent_back(client):
    only_m = dict.fromkeys(tokenizer().encode("m"), 100)
    asked = {"model": "thinker", "tools": [CLOCK], "logit_bias": only_m, "max_output_tokens": 3}
    response = respond(client, input="Hi", **asked)
    [item] = response.output
    assert (item.type, summary(response)) == ("reasoning", ["mmm"])
    assert response.usage.output_tokens_details.reasoning_tokens == 3
    assert post(client, input=[GO, item.model_dump(), GO], **asked).status_code == 200


def test_structured_output_is_parsed_whole_or_streamed(client):
    asked = {"input": "Hi", "text_format": Place, **GREEDY}
    whole = client.responses.parse(**asked)
    with client.responses.stream(**asked) as stream:
        assert stream.get_final_response().output_parsed == whole.output_parsed
    assert isinstance(whole.output_parsed, Place)
    text = {
        "format": {
            "type": "json_schema",
            "schema": Place.model_json_schema() | {"additionalProperties": False},
        }
    }
    assert respond(client, input="Hi", text=text, **GREEDY).output_text == whole.output_text


def test_a_failure_in_mid_stream_is_a_numbered_event_that_the_client_raises(client):
    text = {"format": {"type": "json_schema", "name": "a", "schema": {"const": "a long way to the end"}}}
    *before, last = events(client, input="Hi", text=text, stop="end", **GREEDY)
    assert (before[-1].type, last.type, last.code) == ("response.output_text.delta", "error", "bad_request")
    with pytest.raises(openai.APIError, match="does not fit its schema"):
        list(
            client.responses.create(input="Hi", text=text, stream=True, extra_body={"stop": "end"}, **GREEDY)
        )


@pytest.mark.parametrize(
    ("asked", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores no"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "stores no"),
        ({"background": True}, "background", "stores no"),
        ({"tools": [CLOCK, {"type": "web_search"}]}, "tools.1.type", "web_search"),
        ({"tools": [CLOCK | {"defer_loading": True}]}, "tools.0.defer_loading", "not support"),
        ({"tools": [CLOCK | {"parameters": json.loads('{"a":' * 300 + "1" + "}" * 300)}]}, None, "deeply"),
        ({"tools": [WEATHER], "tool_choice": CLOCK}, "tool_choice", "no such function"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "a function"),
        ({"input": [GO | {"content": [{"type": "input_image"}]}]}, "input.0.content", "input_image"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input.0.type", "item_reference"),
        ({"input": [GO | {"colour": "red"}]}, "input.0.colour", "not support"),
        ({"input": []}, "input", "at least 1"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "text.format", "not"),
        ({"truncation": "auto"}, "truncation", "not support"),
        ({"include": ["message.output_text.logprobs"]}, "include.0", "should be"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort", "'none'"),
        ({"model": "thinker", "reasoning": {"effort": "none"}}, "reasoning.effort", "always"),
        ({"max_output_tokens": 9999, "stream": True}, None, "may have 256"),
    ],
)
def test_what_a_response_cannot_honour_is_named(client, asked, param, words):
    reply = post(client, **{"model": "plain", "input": "Hi"} | asked)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert words in reply.json()["error"]["message"]


def test_no_value_of_a_parameter_is_a_server_error(client):
    odd = [True, "a", [{"type": []}], {"format": {}}, [GO | {"content": [1]}]]
    for name in ResponseCreateParamsBase.__annotations__:
        for value in odd:
            reply = post(client, **{"model": "plain", "input": "Hi", "max_output_tokens": 1} | {name: value})
            assert reply.status_code in (200, 400, 404), (name, value, reply.text)


@both
def test_a_strict_call_keeps_to_its_schema_though_the_model_chooses_to_call(client, name):
    place = {"type": "object", "properties": {"city": {"const": "Zürich"}}, "required": ["city"]}
    asked = {"model": name, "tools": [WEATHER | {"parameters": place, "strict": True}]}
    assert summary(respond(client, input="Go", **asked)) == [("weather", '{"city": "Zürich"}')]
    assert summary(respond(client, input="Cold", **asked)) == ["Wear a hat."]


@both
def test_the_openai_package_completes_a_call(client, name):
    asked = {"model": name, "tools": [WEATHER]}
    with client.responses.stream(input=[GO], **asked) as stream:
        [call] = stream.get_final_response().output
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Cold"}
    for sent in (call, call.model_dump()):
        assert client.responses.create(input=[GO, sent, result], **asked).output_text == "Wear a hat."


def weather(city: str) -> str:
    """The weather in a city."""
    return {"Oslo": "Cold"}[city]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("use_responses_api", [False, True])
@both
def test_langchain_completes_a_call(name, options, use_responses_api, streaming):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=name, use_responses_api=use_responses_api, streaming=streaming, **options)
    model = model.bind_tools([weather])
    answer = model.invoke([GO])
    [call] = answer.tool_calls
    assert model.invoke([GO, answer, tool(weather).invoke(call)]).text == "Wear a hat."


@both
def test_the_agents_sdk_completes_a_call(options, name):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)

    async def answers():
        async with openai.AsyncOpenAI(**options) as client:
            model = agents.OpenAIResponsesModel(name, client)
            agent = agents.Agent(
                "a", instructions="Help.", model=model, tools=[agents.function_tool(weather)]
            )
            whole = await agents.Runner.run(agent, "Go")
            streamed = agents.Runner.run_streamed(agent, [*whole.to_input_list(), GO])
            async for _ in streamed.stream_events():
                pass
            return whole.final_output, streamed.final_output

    assert asyncio.run(answers()) == ("Wear a hat.", "Wear a hat.")


def broken_call(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    written = json.dumps({"name": "f", "arguments": {"invalid_arguments": arguments}})
    return {"tool_calls": [call]}, f"<tool_call>{written}</tool_call>"


@pytest.mark.parametrize(
    ("message", "written"),
    [
        ({"content": None, "refusal": "No."}, "No."),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, "No."),
        broken_call('{"city": "Os'),
        broken_call("[1]"),
    ],
)
def test_a_chat_takes_refusals_broken_calls_and_no_reasoning(client, message, written):
    messages = [{"role": "assistant", **message}, GO]
    reply = client.chat.completions.create(messages=messages, reasoning_effort="none", max_tokens=8, **GREEDY)
    wanted = continued(client, f"assistant: {written}{END}user: Go{END}assistant: Briefly: ")
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == wanted


def own_text(server, model, **parameters):
    form = {"data": SOUND, "parameters": (None, json.dumps(parameters))}
    return requests.post(f"{server.inference}/predictions/{model}", files=form).json()["text"].strip()


def test_a_transcription_is_the_models_own(server, client):
    wanted = own_text(server, "ctc")
    asked = {"model": "ctc", "file": SOUND, "temperature": 0, "stream": False}
    reply = client.audio.transcriptions.with_raw_response.create(**asked)
    assert Transcription.model_validate_json(reply.text).text == wanted != ""
    assert client.audio.transcriptions.create(response_format="text", **asked) == f"{wanted}\n"


def test_language_and_temperature_reach_whisper(server, client):
    def text(**asked):
        return client.audio.transcriptions.create(model="whisper", file=SOUND, **asked).text

    assert text(language="de") == own_text(server, "whisper", language="de")
    assert any(text(language="de", temperature=1) != text(language="de") for _ in range(20))


@pytest.mark.parametrize(
    ("asked", "param"),
    [
        ({"language": "de"}, "language"),
        ({"model": "whisper", "language": "xx"}, "language"),
        ({"temperature": 0.5}, "temperature"),
        ({"temperature": "nan"}, "temperature"),
        ({"prompt": "Names"}, "prompt"),
        ({"stream": True}, "stream"),
        ({"response_format": "srt"}, "response_format"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities[]"),
        ({"file": ("a.wav", b"")}, "file"),
        ({"file": ("a.wav", b"no sound")}, None),
    ],
)
def test_what_a_transcription_cannot_honour_is_named(client, asked, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.audio.transcriptions.create(**{"model": "ctc", "file": SOUND} | asked)
    assert refusal.value.param == param


def test_the_routes_and_their_models_are_listed(server, client):
    assert {"ctc", "whisper"} <= {card.id for card in client.models.list()}
    paths = requests.get(f"{server.inference}/openapi.json").json()["paths"]
    form = paths["/v1/audio/transcriptions"]["post"]["requestBody"]["content"]["multipart/form-data"]
    assert form["schema"]["properties"]["model"] == {"enum": ["ctc", "whisper"]}
    assert "/v1/responses" in paths
    reply = requests.post(f"{server.inference}/v1/audio/transcriptions", json={"model": "ctc"})
    assert (reply.status_code, "multipart form" in reply.text) == (400, True)
