"""Turns a request's parameters into the model's prompts, and says how to read their answers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from loadbay.api.openai.parameters import (
    MAX_CHOICES,
    BadParameter,
    Chat,
    Completion,
    Message,
    SamplingParameters,
    Tool,
)
from loadbay.model import BadRequest
from loadbay.models.llm.generation import Prompt
from loadbay.models.llm.grammar import Grammar
from loadbay.models.llm.sampling import Sampling
from loadbay.models.llm.schemas import Schema
from loadbay.models.llm.tool_calls import CALL_TAG, ForcedCall, Reader, has_tagged_json_calls

if TYPE_CHECKING:
    from loadbay.models.tasks.text_generation import TextGeneration

_OBJECT = {"type": "object"}


@dataclass(frozen=True)
class Choices:
    prompts: list[Prompt]
    """There is one for each choice, so each of the request's prompts appears `n` times."""
    new_reader: Callable[[], Reader] = Reader


def choices_for(task: TextGeneration, asked: Completion | Chat) -> Choices:
    if isinstance(asked, Chat):
        return _chat(task, asked)
    if len(asked.prompt) * asked.n > MAX_CHOICES:
        raise BadParameter("n", f"A request may have {MAX_CHOICES} choices, over all its prompts.")
    task.check_characters(sum(len(one) for one in asked.prompt if isinstance(one, str)))
    encode = partial(task.encode, special_tokens=asked.add_special_tokens)
    prompts = [encode(one) if isinstance(one, str) else one for one in asked.prompt]
    sampling = _formatted(task, asked, _sampling(task, asked), len(prompts) * asked.n)
    return Choices(_prompts(task, asked, prompts, sampling))


def _chat(task: TextGeneration, asked: Chat) -> Choices:
    if asked.top_logprobs and not asked.logprobs:
        raise BadParameter("top_logprobs", "This needs `logprobs: true`.")
    if asked.continue_final_message and asked.add_generation_prompt:
        raise BadParameter("continue_final_message", "This cannot go with `add_generation_prompt`.")
    tools = _offered_tools(asked)
    described = [tool.model_dump() for tool in tools]
    text = task.chat_template.render(
        list(_messages(asked.messages)),
        described,
        _template_variables(asked),
        add_generation_prompt=asked.add_generation_prompt is not False and not asked.continue_final_message,
        continue_final_message=asked.continue_final_message,
    )
    if asked.reasoning_effort and text.rstrip().endswith("<think>"):
        raise BadParameter("reasoning_effort", f"{task.spec.name}'s chat template always makes it reason.")
    tokens = task.encode(text, special_tokens=asked.add_special_tokens)
    sampling = _sampling(task, asked)
    if not asked.ignore_eos:
        sampling = replace(sampling, stop_token_ids={*asked.stop_token_ids, *task.end_of_turn})
    new_reader: Callable[[], Reader]
    if not tools:
        sampling, new_reader = _formatted(task, asked, sampling, asked.n), Reader
    elif asked.tool_choice and asked.tool_choice.mode == "required":
        with _blaming_parameter("tools"):
            schemas = {one.function.name: _arguments(one) for one in tools}
            grammar = task.vocabulary.call_grammar(schemas, asked.n)
        sampling = _constrained(asked, sampling, grammar)
        new_reader = partial(ForcedCall, [tool.function.name for tool in tools])
    else:
        # Some models mark their calls with special tokens.
        sampling = replace(sampling, grammar=_optional_calls(task, asked), skip_special_tokens=False)
        new_reader = partial(task.chat_template.calls_reader, text, described)
    return Choices(_prompts(task, asked, [tokens], sampling), new_reader)


def _template_variables(asked: Chat) -> dict[str, Any]:
    if not asked.reasoning_effort:
        return asked.chat_template_kwargs
    if asked.chat_template_kwargs.get("enable_thinking"):
        raise BadParameter("reasoning_effort", "`enable_thinking` says otherwise. Send one of the two.")
    return asked.chat_template_kwargs | {"enable_thinking": False}


def _messages(messages: Sequence[Message]) -> Iterator[dict[str, Any]]:
    called: dict[str, str] = {}
    for message in messages:
        plain = message.model_dump(exclude_none=True, exclude=None if message.tool_calls else {"tool_calls"})
        if message.refusal:  # Templates know only `content`.
            plain["content"] = "\n".join(filter(None, [message.content, message.refusal]))
        called |= {call.id: call.function.name for call in message.tool_calls}
        if message.tool_call_id in called:  # Some templates need a result's function by its name.
            plain["name"] = called[message.tool_call_id]
        # `developer` is OpenAI's newer name, which templates do not know.
        yield plain | {"role": "system"} if message.role == "developer" else plain


def _offered_tools(asked: Chat) -> list[Tool]:
    if len({tool.function.name for tool in asked.tools}) < len(asked.tools):
        raise BadParameter("tools", "Two tools have the same name.")
    if not (choice := asked.tool_choice) or choice.mode == "auto":
        return asked.tools
    if choice.mode == "none":
        return []
    if not (tools := [tool for tool in asked.tools if choice.name in (None, tool.function.name)]):
        raise BadParameter("tool_choice", "`tools` holds no such function.")
    return tools


def _arguments(tool: Tool) -> Schema:
    """Where the schema plainly lists the arguments, the model may not make up others."""
    schema = tool.function.parameters
    is_plain = "properties" in schema and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    return {"additionalProperties": not is_plain} | schema | _OBJECT


def _optional_calls(task: TextGeneration, asked: Chat) -> Grammar | None:
    """Refuses what `tool_choice: auto` cannot honour. Only `strict` needs a grammar."""
    name, advice = task.spec.name, 'Set `tool_choice` to "required", "none" or a function.'
    if not task.chat_template.shows_tools:
        raise BadParameter(
            "tool_choice", f"{name}'s chat template has no tools, so it cannot choose. {advice}"
        )
    if not (response_template := task.chat_template.response_template):
        problem = f"{name}'s tokenizer has no `response_template`, so its calls cannot be told from its text."
        raise BadParameter("tool_choice", f"{problem} {advice}")
    if asked.response_format and asked.response_format.type != "text":
        raise BadParameter("response_format", f"This would leave the model no way to call a tool. {advice}")
    if not any(tool.function.strict for tool in asked.tools):
        return None
    if not has_tagged_json_calls(response_template):
        raise BadParameter("tools", f"{name}'s own format of calls cannot be kept `strict`. {advice}")
    schemas = {one.function.name: _arguments(one) if one.function.strict else _OBJECT for one in asked.tools}
    with _blaming_parameter("tools"):
        return task.vocabulary.call_grammar(schemas, asked.n, CALL_TAG)


def _sampling(task: TextGeneration, asked: Completion | Chat) -> Sampling:
    for key in ("logit_bias", "stop_token_ids"):
        with _blaming_parameter(key):
            task.check_tokens(getattr(asked, key))
    if asked.min_tokens and asked.stop:
        raise BadParameter("min_tokens", "A `stop` string could end the answer sooner. Send one of the two.")
    if isinstance(asked, Completion):
        logprobs = asked.logprobs
    else:
        logprobs = asked.top_logprobs if asked.logprobs else None
    if logprobs is not None:
        with _blaming_parameter("logprobs"):
            task.vocabulary.bytes_of(0)  # If the reply could not spell its tokens, refuse now.
    given = asked.model_fields_set & SamplingParameters.model_fields.keys()
    return replace(task.defaults.sampling, logprobs=logprobs, **{key: getattr(asked, key) for key in given})


def _formatted(task: TextGeneration, asked: Completion | Chat, sampling: Sampling, choices: int) -> Sampling:
    if not (wanted := asked.response_format) or wanted.type == "text":
        return sampling
    with _blaming_parameter("response_format"):
        grammar = task.vocabulary.json_grammar(
            wanted.json_schema.definition if wanted.json_schema else _OBJECT, choices
        )
    return _constrained(asked, sampling, grammar)


def _constrained(asked: Completion | Chat, sampling: Sampling, grammar: Grammar) -> Sampling:
    for key in ("min_tokens", "ignore_eos", "stop_token_ids"):
        if getattr(asked, key):
            raise BadParameter(key, "An answer that must fit a schema ends where its JSON does.")
    return replace(sampling, grammar=grammar, stop=asked.stop)


def _prompts(
    task: TextGeneration, asked: Completion | Chat, prompts: list[list[int]], sampling: Sampling
) -> list[Prompt]:
    if asked.max_tokens and asked.max_completion_tokens not in (None, asked.max_tokens):
        raise BadParameter("max_tokens", "`max_completion_tokens` says otherwise. Send one of the two.")
    seeds = [None if asked.seed is None else asked.seed + index for index in range(asked.n)]
    checked = [task.prompt(one, asked.max_completion_tokens or asked.max_tokens, sampling) for one in prompts]
    most = min(prompt.max_tokens for prompt in checked)
    if (asked.min_tokens or 0) > most:
        raise BadParameter("min_tokens", f"The answer may have at most {most} tokens.")
    return [replace(prompt, sampling=replace(sampling, seed=seed)) for prompt in checked for seed in seeds]


@contextmanager
def _blaming_parameter(param: str) -> Iterator[None]:
    try:
        yield
    except BadRequest as error:
        raise BadParameter(param, str(error)) from None
