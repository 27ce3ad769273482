import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadbay.models.llm.chat_template import ChatTemplate
from loadbay.models.llm.grammar import call_opening
from loadbay.models.llm.tool_calls import ForcedCall
from tests.support.llms import TOOLS_TEMPLATE, tokenizer

TAGGED = "<tool_call>{{ call.function | tojson }}</tool_call>"
LLAMA = '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}'
QWEN_XML = (
    "<tool_call><function={{ call.function.name }}>{% for key, value in call.function.arguments.items() %}"
    "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function></tool_call>"
)
BRACKETS = "[[{{ call.function | tojson }}]]"
CALLS = {"open": "[[", "close": "]]", "content": "json", "repeats": True}
OWN = {
    "start_anchor": "assistant: ",
    "fields": {
        "content": {"content": "text"},
        "tool_calls": CALLS | {"transform": {"type": "function", "function": "{content}"}},
    },
}


def template(folder, call=TAGGED, family="llama", own=None):
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    made = tokenizer()
    made.chat_template, made.response_template = TOOLS_TEMPLATE.replace(TAGGED, call), own
    return ChatTemplate("chat", made, folder)


def read(reader, text, size=1):
    parts = [(text[start : start + size], None) for start in range(0, len(text), size)]
    found = {}
    for part in [*parts, ("", "stop")]:
        for piece in reader.read(*part):
            found[piece.kind] = found.get(piece.kind, "") + piece.text
    return found


@pytest.mark.parametrize(
    ("model", "answer"),
    [
        ({}, '<tool_call>\n{"name": "f", "arguments": {"a": "b"}}\n</tool_call>'),
        ({"call": LLAMA}, '{"name": "f", "parameters": {"a": "b"}}'),
        (
            {"call": QWEN_XML, "family": "qwen3_5"},
            "<tool_call>\n<function=f>\n<parameter=a>\nb\n</parameter>\n</function>\n</tool_call>",
        ),
        ({"call": BRACKETS, "own": OWN}, '[[{"name": "f", "arguments": {"a": "b"}}]]'),
    ],
)
def test_a_models_format_is_found_from_its_files(tmp_path, model, answer):
    reader = template(tmp_path, **model).calls_reader("assistant: ", [])
    assert read(reader, answer) == {"name": "f", "arguments": '{"a": "b"}'}


def test_an_unknown_format_is_not_guessed(tmp_path):
    assert template(tmp_path, BRACKETS, "qwen3").response_template is None


@pytest.mark.parametrize("call", ["{oops", "[1]", '{"name": 3}', '{"name": "f", "arguments": {"a": NaN}}'])
def test_a_call_that_cannot_be_read_is_content(tmp_path, call):
    answer = f"Wait. <tool_call>{call}</tool_call> Done."
    assert read(template(tmp_path).calls_reader("", []), answer, 5) == {"content": answer}


@given(st.dictionaries(st.text("a}"), st.dictionaries(st.text("a}"), st.text('}{"é'))), st.integers(1, 50))
def test_a_forced_calls_arguments_are_the_same_however_they_arrive(arguments, size):
    text = json.dumps(arguments)
    found = read(ForcedCall(["f", "fg"]), call_opening("fg") + text + "}", size)
    assert found == {"name": "fg", "arguments": text}
