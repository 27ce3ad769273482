"""`response_format` and `tools`, on tiny models whose random text only a grammar can make valid."""

import json
from contextlib import ExitStack

import jsonschema
import pytest

from tests.support.archives import Archive
from tests.support.llms import tiny, tokenizer, tool_caller

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Zürich"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
STRICT = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
ANSWER = (
    'Wait.<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>\n'
    '<tool_call>{"name": "clock", "arguments": {}}</tool_call>'
)
GO = {"role": "user", "content": "Go"}
DOUBLING = {
    "$ref": "#/$defs/0",
    "$defs": {
        str(n): {"properties": {key: {"type": "object", "$ref": f"#/$defs/{n + 1}"} for key in "ab"}}
        for n in range(30)
    }
    | {"30": {}},
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with ExitStack() as clients:
        archive = Archive(tmp_path_factory.mktemp("tools"), clients)
        tiny(archive.folder / "plain", config={"max_position_embeddings": 1024})
        tool_caller(archive.folder / "caller", ANSWER)
        archive.config("""
            models:
              plain: {path: plain, task: text-generation, dtype: float32}
              caller: {path: caller, task: text-generation, dtype: float32}
              isolated: {path: caller, task: text-generation, dtype: float32, isolate: true}
        """)
        yield archive.client()


def post(client, model="plain", **asked):
    body = {"model": model, "messages": [GO], "seed": 0, "max_tokens": 150} | asked
    return client.post("v1/chat/completions", json=body)


def choices(client, model="plain", **asked):
    reply = post(client, model, **asked)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"]


def calls(choice):
    functions = [call["function"] for call in choice["message"]["tool_calls"]]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def streamed_calls(client, model, **asked):
    found = {}
    for event in post(client, model, stream=True, **asked).text.split("\n\n")[:-2]:
        [choice] = json.loads(event.removeprefix("data: "))["choices"]
        for call in choice["delta"].get("tool_calls", ()):
            assert ("id" in call) == (call["index"] not in found)
            parts = found.setdefault(call["index"], [call["function"].get("name")])
            parts.append(call["function"]["arguments"])
    assert choice["finish_reason"] == "tool_calls"
    return [(name, json.loads("".join(parts))) for name, *parts in found.values()]


def under(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


@pytest.mark.parametrize(
    "schema",
    [
        CITY,
        {"type": "integer", "minimum": 5, "maximum": 500},
        {"type": "string", "format": "date"},
        {"type": "array", "items": {"$ref": "#/$defs/a"}, "maxItems": 3, "$defs": {"a": {"type": "boolean"}}},
    ],
)
@pytest.mark.parametrize("model", ["plain", "isolated"])
def test_answers_fit_their_schema(client, model, schema):
    for choice in choices(
        client, model, n=3, messages=[GO | {"content": "Hi"}], logprobs=True, **under(schema)
    ):
        jsonschema.validate(json.loads(choice["message"]["content"]), schema)
        spelt = bytes(byte for one in choice["logprobs"]["content"] for byte in one["bytes"])
        assert (spelt.decode(), choice["finish_reason"]) == (choice["message"]["content"], "stop")


def test_json_object_is_an_object(client):
    closing = dict.fromkeys(tokenizer().encode('"}'), 20)
    for choice in choices(client, n=3, response_format={"type": "json_object"}, logit_bias=closing):
        assert isinstance(json.loads(choice["message"]["content"]), dict)


@pytest.mark.parametrize(
    ("asked", "param", "words"),
    [
        (under({"type": "array", "uniqueItems": True}), "response_format", "uniqueItems"),
        (under({"not": {}, "x-guidance": {"lenient": True}}), "response_format", "`not`"),
        (under({"type": "integer", "minimum": 3, "maximum": 2}), "response_format", "Unsatisfiable"),
        (under({"$ref": "#/$defs/absent"}), "response_format", "not supported"),
        (under({"enum": list(range(20_000))}), "response_format", "may have 32,768"),
        (under(json.loads('{"items":' * 200 + "{}" + "}" * 200)), "response_format", "nested"),
        (under({"const": 9007199254740993}), "response_format", "`const`"),
        (under({"enum": [{"id": [10**19]}]}), "response_format", "`enum`"),
        (under({"type": "integer", "minimum": 2**53 + 1}), "response_format", "`minimum`"),
        (under({"patternProperties": {"^a$": {}}, "minProperties": 2}), "response_format", "`minProperties`"),
        (under({"dependencies": {"a": ["b"]}}), "response_format", "`dependencies`"),
        (under({"$ref": "#/own/a", "own": {"a": {"extends": {}}}}), "response_format", "`extends`"),
        (under({"type": "string", "pattern": "a?" * 15_000}), "response_format", "may have 1,024"),
        (under(DOUBLING), "response_format", "too much to compile"),
        (under(CITY) | {"stop": "city"}, None, "does not fit"),
        ({"tools": [WEATHER], "tool_choice": "required", "stop": "city"}, None, "does not fit"),
        (under(CITY) | {"ignore_eos": True}, "ignore_eos", "ends where"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "go together"),
        ({"tools": [CLOCK]}, "tool_choice", "template has no tools"),
        ({"tools": [CLOCK, CLOCK]}, "tools", "same name"),
        ({"tools": [WEATHER], "tool_choice": CLOCK}, "tool_choice", "no such function"),
        ({"model": "caller", "tools": [CLOCK], **under(CITY)}, "response_format", "no way to call"),
        ({"messages": [{"role": "assistant", "content": None}]}, "messages.0", "needs `content`"),
        ({"chat_template_kwargs": {"tokenize": True}}, None, "may not set `tokenize`"),
        ({"reasoning_effort": "high"}, "reasoning_effort", "'none'"),
        (
            {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}},
            "reasoning_effort",
            "otherwise",
        ),
        ({"messages": [GO | {"refusal": "No"}]}, "messages.0", "only an assistant's"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs: true"),
    ],
)
def test_what_cannot_be_honoured_is_named(client, asked, param, words):
    reply = post(client, **asked)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert words in reply.json()["error"]["message"]


@pytest.mark.parametrize("model", ["plain", "isolated"])
def test_a_call_can_be_required_or_named(client, model):
    asked = {"tools": [WEATHER, CLOCK], "tool_choice": WEATHER}
    [choice] = choices(client, model, **asked)
    assert calls(choice) in ([("weather", {"city": "Paris"})], [("weather", {"city": "Zürich"})])
    assert (choice["message"]["content"], choice["finish_reason"]) == (None, "tool_calls")
    assert streamed_calls(client, model, **asked) == calls(choice)
    favouring_c = {"tool_choice": "required", "logit_bias": dict.fromkeys(tokenizer().encode("c"), 100)}
    assert calls(choices(client, model, **asked | favouring_c)[0]) == [("clock", {})]


@pytest.mark.parametrize("model", ["caller", "isolated"])
def test_the_models_own_calls_are_read_whole_or_streamed(client, model):
    [choice] = choices(client, model, tools=[WEATHER, CLOCK])
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Wait.", "tool_calls")
    assert calls(choice) == [("weather", {"city": "Oslo"}), ("clock", {})]
    assert streamed_calls(client, model, tools=[WEATHER, CLOCK]) == calls(choice)


def test_tool_choice_none_and_one_call_at_most(client):
    assert choices(client, "caller", tools=[CLOCK], tool_choice="none")[0]["message"]["content"] == ANSWER
    [choice] = choices(client, "caller", tools=[WEATHER, CLOCK], parallel_tool_calls=False)
    assert calls(choice) == [("weather", {"city": "Oslo"})]


def test_a_strict_tool_gets_arguments_that_fit(client):
    cut = ANSWER.index("Oslo") + len('Paris"}}')
    favouring_p = dict.fromkeys(tokenizer().encode("P"), 50)
    [choice] = choices(client, "caller", tools=[STRICT], max_tokens=cut, logit_bias=favouring_p)
    assert calls(choice) == [("weather", {"city": "Paris"})]


def test_a_call_that_is_cut_short_comes_back_as_content(client):
    [choice] = choices(client, "caller", tools=[WEATHER], max_tokens=30)
    assert (choice["message"], choice["finish_reason"]) == (
        {"role": "assistant", "content": ANSWER[:30]},
        "length",
    )


@pytest.mark.parametrize(
    ("model", "written"),
    [
        ("caller", '<tool_call>{"name": "clock", "arguments": {"a": 1}}</tool_call><|end|>tool: Noon'),
        ("plain", '{"name": "clock", "arguments": {"a": 1}}<|end|>user: Result of clock: Noon'),
    ],
)
def test_calls_and_results_in_the_history_reach_the_model(client, model, written):
    call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": '{"a":1}'}}
    messages = [
        GO,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Noon"},
    ]
    asked = {"model": model, "max_tokens": 12, "temperature": 0}
    prompt = f"user: Go<|end|>assistant: {written}<|end|>assistant: "
    [wanted] = client.post("v1/completions", json=asked | {"prompt": prompt}).json()["choices"]
    assert choices(client, messages=messages, **asked)[0]["message"]["content"] == wanted["text"]


def test_a_call_has_only_the_arguments_that_its_function_lists(client):
    parameters = {key: value for key, value in CITY.items() if key != "additionalProperties"}
    tool = {"type": "function", "function": {"name": "weather", "parameters": parameters}}
    favouring_commas = dict.fromkeys(tokenizer().encode(","), 100)
    [choice] = choices(client, tools=[tool], tool_choice="required", logit_bias=favouring_commas)
    assert list(calls(choice)[0][1]) == ["city"]
