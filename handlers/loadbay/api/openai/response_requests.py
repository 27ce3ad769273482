"""The body of a request to `v1/responses`, and the chat that it stands for."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import orjson
from pydantic import BeforeValidator, Field

from loadbay.api.openai.parameters import (
    BOOKKEEPING,
    MAX_MESSAGES,
    MAX_TOOLS,
    BadParameter,
    Chat,
    Function,
    JsonSchema,
    SamplingParameters,
    as_text,
    read_parameters,
)
from loadbay.models.llm.request_fields import Fields

Json = dict[str, Any]

_STATELESS = "This server stores no responses. Send the whole conversation in `input`."
_REFUSALS = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "background": "This server stores no responses, so it cannot run one in the background.",
    "prompt": "This server stores no prompts. Send `instructions` and `input`.",
}
# The other fields of a text part that the client has had in an answer.
_ANSWER_NOTES = {"annotations", "logprobs", "parsed"}


def _plain_part(part: Any) -> Any:
    match part:
        case {"type": "output_text" | "reasoning_text"}:
            return {key: value for key, value in part.items() if key not in _ANSWER_NOTES} | {"type": "text"}
        case {"type": str(kind)} if kind not in ("text", "input_text", "refusal"):
            raise ValueError(f"only text parts are supported, and not `{kind:.80}`")
    return part


def _as_text(content: Any) -> Any:
    return as_text(list(map(_plain_part, content))) if isinstance(content, list) else content


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Text = Annotated[str, BeforeValidator(_as_text)]


class Item(Fields):
    bookkeeping: ClassVar[Collection[str]] = {"type", "id", "status"}


class MessageItem(Item):
    bookkeeping: ClassVar[Collection[str]] = {*Item.bookkeeping, "phase"}

    role: Literal["system", "developer", "user", "assistant"]
    content: Text


class ToolItem(Item):
    unsupported: ClassVar[Mapping[str, Any]] = {
        "async": False,
        "async_": False,  # The `openai` package's `model_dump` spells it so.
        "caller": {"type": "direct"},
        "namespace": None,
    }

    call_id: str


class CallItem(ToolItem):
    bookkeeping: ClassVar[Collection[str]] = {*Item.bookkeeping, "parsed_arguments"}

    name: str
    arguments: str


class ResultItem(ToolItem):
    name: str | None = None
    output: Text


class ReasoningItem(Item):
    bookkeeping: ClassVar[Collection[str]] = {*Item.bookkeeping, "summary"}
    unsupported: ClassVar[Mapping[str, Any]] = {"encrypted_content": None}

    content: Text = ""


_ITEMS: Mapping[str, type[Item]] = {
    "message": MessageItem,
    "function_call": CallItem,
    "function_call_output": ResultItem,
    "reasoning": ReasoningItem,
}


class FunctionTool(Function):
    bookkeeping: ClassVar[Collection[str]] = {"type"}
    unsupported: ClassVar[Mapping[str, Any]] = {
        "allowed_callers": ["direct"],
        "async": False,
        "defer_loading": False,
        "output_schema": None,
    }


class SchemaFormat(JsonSchema):
    bookkeeping: ClassVar[Collection[str]] = {*JsonSchema.bookkeeping, "type"}


class PlainFormat(Fields):
    type: Literal["text", "json_object"]


class TextOptions(Fields):
    unsupported: ClassVar[Mapping[str, Any]] = {"verbosity": "medium"}

    format: Json = Field({"type": "text"})


class Reasoning(Fields):
    unsupported: ClassVar[Mapping[str, Any]] = {
        "context": "auto",
        "generate_summary": None,
        "mode": "standard",
        "summary": None,
    }

    effort: Literal["none"] | None = None


class StreamOptions(Fields):
    bookkeeping: ClassVar[Collection[str]] = {"include_obfuscation"}


class Body(SamplingParameters):
    bookkeeping: ClassVar[Collection[str]] = BOOKKEEPING
    unsupported: ClassVar[Mapping[str, Any]] = {
        **dict.fromkeys(_REFUSALS, False),
        **dict.fromkeys(["max_tool_calls", "moderation"]),
        "context_management": [],
        "top_logprobs": 0,
        "truncation": "disabled",
    }

    input: Annotated[
        list[Json],
        Field(min_length=1, max_length=MAX_MESSAGES - 1, fail_fast=True),
        BeforeValidator(_as_items),
    ]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[Json] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: Reasoning | None = None
    # Clients ask for this in order to send reasoning back, which they can do here with its plain text.
    include: list[Literal["reasoning.encrypted_content"]] = Field([], fail_fast=True)
    metadata: dict[str, str] = Field({})
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: str = ""
    chat_template_kwargs: Json = Field({})


@dataclass(frozen=True)
class ResponseRequest:
    chat: Chat
    repeated: Json
    """The parameters that the answer repeats."""

    @classmethod
    def read(cls, data: Json) -> "ResponseRequest":
        for name, reason in _REFUSALS.items():
            if data.get(name):
                raise BadParameter(name, reason)
        body = read_parameters(Body, data)
        text_format = body.text.format if body.text else {"type": "text"}
        same = {*SamplingParameters.model_fields, "stream", "cache_salt", "chat_template_kwargs"}
        chat = {
            **{name: data[name] for name in same & data.keys()},
            "messages": _messages(body.instructions, [_item(*one) for one in enumerate(body.input)]),
            "max_tokens": body.max_output_tokens,
            "tools": [_tool(*one) for one in enumerate(body.tools)],
            "tool_choice": _tool_choice(body.tool_choice),
            "parallel_tool_calls": body.parallel_tool_calls,
            "response_format": _response_format(text_format),
            "reasoning_effort": body.reasoning.effort if body.reasoning else None,
        }
        if text_format["type"] == "json_schema":  # An answer's format must have a name.
            text_format = text_format | {"name": text_format.get("name") or "response"}
        names = (
            "instructions",
            "max_output_tokens",
            "metadata",
            "parallel_tool_calls",
            "tool_choice",
            "tools",
        )
        repeated = {name: getattr(body, name) for name in names} | {"text": {"format": text_format}}
        try:
            orjson.dumps({"response": repeated})  # orjson writes fewer levels than it reads.
        except orjson.JSONEncodeError:
            raise BadParameter(None, "A schema is nested too deeply.") from None
        return cls(read_parameters(Chat, chat), repeated)


def _item(index: int, given: Json) -> Item:
    kind = given.get("type") or "message"
    if not isinstance(kind, str) or kind not in _ITEMS:
        problem = f"`{kind!s:.80}` is not supported. The types are {', '.join(_ITEMS)}."
        raise BadParameter(f"input.{index}.type", problem)
    return read_parameters(_ITEMS[kind], given, f"input.{index}")


def _messages(instructions: str | None, items: Sequence[Item]) -> list[Json]:
    """An answer's reasoning, text and calls are several items, which a template needs as one message."""
    turns: list[tuple[str, list[Item]]] = []
    if instructions:
        turns.append(("system", [MessageItem(role="system", content=instructions)]))
    for item in items:
        role = _role(item)
        # Many templates also take only one system message.
        if turns and turns[-1][0] == role and role in ("assistant", "system"):
            turns[-1][1].append(item)
        else:
            turns.append((role, [item]))
    return [_message(role, members) for role, members in turns]


def _role(item: Item) -> str:
    if isinstance(item, MessageItem):
        return "system" if item.role == "developer" else item.role
    return "tool" if isinstance(item, ResultItem) else "assistant"


def _message(role: str, items: Sequence[Item]) -> Json:
    if isinstance(result := items[0], ResultItem):
        return {"role": role, "content": result.output, "tool_call_id": result.call_id, "name": result.name}
    reasoning = "\n".join(one.content for one in items if isinstance(one, ReasoningItem))
    return {
        "role": role,
        "content": "\n".join(one.content for one in items if isinstance(one, MessageItem)),
        "reasoning_content": reasoning or None,
        "tool_calls": [
            {"id": one.call_id, "function": {"name": one.name, "arguments": one.arguments}}
            for one in items
            if isinstance(one, CallItem)
        ],
    }


def _tool(index: int, given: Json) -> Json:
    if given.get("type") != "function":
        problem = f"Only `function` tools are supported, and not `{given.get('type')!s:.80}`."
        raise BadParameter(f"tools.{index}.type", problem)
    tool = read_parameters(FunctionTool, given, f"tools.{index}")
    return {"type": "function", "function": dict(tool)}


def _tool_choice(choice: Any) -> Any:
    match choice:
        case {"type": "function", "name": str(name), **others} if not others:
            return {"type": "function", "function": {"name": name}}
        case "none" | "auto" | "required":
            return choice
    raise BadParameter("tool_choice", 'This should be "none", "auto", "required" or a function by its name.')


def _response_format(given: Json) -> Json:
    if given.get("type") != "json_schema":
        return {"type": read_parameters(PlainFormat, given, "text.format").type}
    schema = read_parameters(SchemaFormat, given, "text.format").definition
    return {"type": "json_schema", "json_schema": {"schema": schema}}
