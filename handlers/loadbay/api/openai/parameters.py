"""The bodies of completion and chat requests."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import orjson
from pydantic import BeforeValidator, Field, ValidationError, model_validator

from loadbay.model import BadRequest
from loadbay.models.llm.request_fields import Fields, Fraction, RepetitionPenalty, StopStrings, first_problem
from loadbay.models.tasks import fields

MAX_CHOICES = 64
MAX_MESSAGES = 10_000
MAX_TOOLS = 128
# Keys that are ignored. The router reads `model`, and OpenAI's extra keys concern billing, logs or speed.
BOOKKEEPING = {
    *fields.BOOKKEEPING - {"model_name", "options"},
    *("safety_identifier", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
# OpenAI's and vLLM's parameters that a route may lack, each with the value that asks for nothing.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(["echo", "use_beam_search", "continue_final_message"], False),
    **dict.fromkeys(["return_token_ids", "return_tokens_as_token_ids"], False),
    **dict.fromkeys(["best_of", "length_penalty"], 1),
    **dict.fromkeys(["top_logprobs", "priority"], 0),
    **{key: [] for key in ["tools", "functions", "documents", "bad_words", "logits_processors"]},
    **dict.fromkeys(["tool_choice", "function_call"], "none"),
    **dict.fromkeys(
        ["audio", "moderation", "reasoning_effort", "thinking_token_budget", "web_search_options"]
    ),
    **dict.fromkeys(["guided_choice", "guided_grammar", "guided_json", "guided_regex"]),
    **dict.fromkeys(["guided_whitespace_pattern", "structural_tag", "structured_outputs"]),
    **dict.fromkeys(["allowed_token_ids", "prompt_embeds", "prompt_logprobs", "logprob_token_ids"]),
    **dict.fromkeys(["truncate_prompt_tokens", "repetition_detection", "chat_template"]),
    **{key: {} for key in ["chat_template_kwargs", "mm_processor_kwargs", "vllm_xargs"]},
    "include_reasoning": True,
    "modalities": ["text"],
    "suffix": "",
    "verbosity": "medium",
}
_CACHE_MARKS = {"cache_control", "prompt_cache_breakpoint"}

_Read = TypeVar("_Read", bound=Fields)


class BadParameter(BadRequest):
    def __init__(self, param: str | None, message: str) -> None:
        super().__init__(f"`{param}`: {message}" if param else message)
        self.param, self.problem = param, message


def _as_prompts(value: Any) -> Any:
    is_one = isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int))
    return [value] if is_one else value


def as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        match part:
            case {"type": "refusal", "refusal": str(), **others} if not others:
                pass
            case {"text": str(), **others} if others.get("type", "text") in ("text", "input_text"):
                if unread := others.keys() - {"type", "id", *_CACHE_MARKS}:
                    raise ValueError(f"a text part cannot have `{min(map(str, unread)):.80}`")
            case _:
                raise ValueError("only text parts are supported")
    return "\n".join(part.get("text", part.get("refusal")) for part in content)


def _as_object(arguments: Any) -> Any:
    """A client sends a broken call back so that the model can try again. Templates need an object."""
    if not isinstance(arguments, str):
        return arguments
    try:
        parsed = orjson.loads(arguments or "{}")
    except orjson.JSONDecodeError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"invalid_arguments": arguments}


def _as_token_keys(biases: Any) -> Any:
    if not isinstance(biases, dict):
        return biases
    if len(biases) > 1024 or not all(key.isdecimal() and len(key) < 10 for key in biases):
        raise ValueError("the keys should be up to 1,024 token ids")
    return {int(key): bias for key, bias in biases.items()}


def _as_tool_choice(choice: Any) -> Any:
    match choice:
        case "none" | "auto" | "required":
            return {"mode": choice}
        # It may repeat the whole tool, as `tools` has it.
        case {"type": "function", "function": {"name": str(name), **rest}, **others} if (
            not others and rest.keys() <= Function.model_fields.keys()
        ):
            return {"mode": "required", "name": name}
    raise ValueError('this should be "none", "auto", "required" or a function by its name')


class StreamOptions(Fields):
    bookkeeping: ClassVar[Collection[str]] = {"include_obfuscation"}
    unsupported: ClassVar[Mapping[str, Any]] = {"continuous_usage_stats": False}

    include_usage: bool = False


class JsonSchema(Fields):
    """The schema is always strict, and the model does not see it."""

    bookkeeping: ClassVar[Collection[str]] = {"name", "description", "strict"}

    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> "ResponseFormat":
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("the type json_schema and the key `json_schema` go together")
        return self


class SamplingParameters(Fields):
    """The fields of `Sampling` that a request sets directly. One left out has the model's default."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: Fraction | None = None
    top_k: int | None = Field(None, ge=-1)
    min_p: Fraction | None = None
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: RepetitionPenalty | None = None
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_as_token_keys)
    ] = Field({})
    seed: int | None = None
    min_tokens: int | None = Field(None, ge=0)
    stop: StopStrings = Field([])
    include_stop_str_in_output: bool = False
    stop_token_ids: list[int] = Field([], max_length=1024, fail_fast=True)
    ignore_eos: bool = False
    skip_special_tokens: bool = True


class Parameters(SamplingParameters):
    bookkeeping: ClassVar[Collection[str]] = BOOKKEEPING
    unsupported: ClassVar[Mapping[str, Any]] = _NEUTRAL

    cache_salt: str = ""
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None


class Completion(Parameters):
    prompt: Annotated[
        list[str | Annotated[list[int], Field(fail_fast=True)]],
        Field(min_length=1, max_length=MAX_CHOICES),
        BeforeValidator(_as_prompts),
    ]
    logprobs: Annotated[
        Annotated[int, Field(ge=0, le=20)] | None,
        BeforeValidator(lambda value: None if value is False else value),
    ] = None
    add_special_tokens: bool = True


class Function(Fields):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")
    description: str = ""
    parameters: dict[str, Any] = Field({"type": "object", "properties": {}, "additionalProperties": False})
    strict: bool = Field(False, exclude=True)


class Tool(Fields):
    bookkeeping: ClassVar[Collection[str]] = _CACHE_MARKS

    type: Literal["function"]
    function: Function


class ToolChoice(Fields):
    mode: Literal["none", "auto", "required"]
    name: str | None = None


class FunctionCall(Fields):
    bookkeeping: ClassVar[Collection[str]] = {"parsed_arguments"}

    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_as_object)]


class ToolCall(Fields):
    bookkeeping: ClassVar[Collection[str]] = {"index"}

    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Fields):
    """Clients send an answer back with the fields that they have given it."""

    bookkeeping: ClassVar[Collection[str]] = {
        "id",
        "annotations",
        "parsed",
        "provider_specific_fields",
        *_CACHE_MARKS,
    }
    unsupported: ClassVar[Mapping[str, Any]] = dict.fromkeys(["audio", "function_call", "reasoning"])

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(as_text)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = Field(None, exclude=True)
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _says_something(self) -> "Message":
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant's message may have `tool_calls`")
        if self.refusal and self.role != "assistant":
            raise ValueError("only an assistant's message may have a `refusal`")
        if "content" not in self.model_fields_set and not self.tool_calls and not self.refusal:
            raise ValueError("a message needs `content` or `tool_calls`")
        return self


class Chat(Parameters):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Annotated[ToolChoice, BeforeValidator(_as_tool_choice)] | None = None
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    reasoning_effort: Literal["none"] | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False


def read_parameters(kind: type[_Read], data: dict[str, Any], within: str = "") -> _Read:
    """`within` is the path of `data`, if that is a part of the request."""
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        path, problem = first_problem(error)
        is_for_schema = path.startswith(("guided_", "structur"))
        advice = " Use `response_format`." if is_for_schema and issubclass(kind, Parameters) else ""
        raise BadParameter(".".join(filter(None, [within, path])), problem + advice) from None
