"""A model's chat template, and what it can do with tools, which is found by rendering a sample."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from inspect import signature
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from jinja2 import TemplateError

from loadbay.files.formats.json_file import read_json
from loadbay.model import BadRequest
from loadbay.models.llm.imports import importing
from loadbay.models.llm.tool_calls import CALL_FORMATS, ParsedCalls
from loadbay.models.llm.tools_as_text import with_calls_as_text, with_results_as_text, with_tools_as_text

Message = dict[str, Any]
Tool = dict[str, Any]

_NAME, _ARGUMENTS, _ID = "sample_function", {"place": "sample_place"}, "sample123"
_PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "A place"}}}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A", "parameters": _PARAMETERS}}]
_QUESTION: Message = {"role": "user", "content": "A question"}
_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}],
}
_RESULT: Message = {"role": "tool", "content": "sample_result", "tool_call_id": _ID, "name": _NAME}


class ChatTemplate:
    def __init__(self, name: str, tokenizer: Any, folder: Path | None) -> None:
        self._name, self._tokenizer, self._folder = name, tokenizer, folder

    def render(
        self,
        messages: list[Message],
        tools: Sequence[Tool],
        variables: Mapping[str, Any],
        *,
        add_generation_prompt: bool,
        continue_final_message: bool,
    ) -> str:
        """Tools, calls and results that the template would leave out are written into the messages' text."""
        if not self._tokenizer.chat_template:
            raise BadRequest(f"{self._name} has no chat template. Use `v1/completions`.")
        reserved = {"messages", "conversations", *signature(self._tokenizer.apply_chat_template).parameters}
        if taken := reserved & variables.keys():
            raise BadRequest(f"`chat_template_kwargs` may not set `{min(taken)}`.")
        try:
            if any(one["role"] == "tool" for one in messages) and not self._shows_results:
                messages = with_results_as_text(messages)
            if any("tool_calls" in one for one in messages) and not self._shows_calls:
                messages = with_calls_as_text(messages)
            if tools and not self.shows_tools:
                messages, tools = with_tools_as_text(messages, tools), ()
            return self._rendered(
                messages,
                tools,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **variables,
            )
        except (TemplateError, TypeError, ValueError, RecursionError) as error:
            raise BadRequest(f"The model's chat template refused these messages: {error!s:.300}") from None

    @cached_property
    def shows_tools(self) -> bool:
        return _NAME in self._sample([_QUESTION])

    @cached_property
    def _shows_calls(self) -> bool:
        return _ARGUMENTS["place"] in self._sample([_QUESTION, _CALL, _RESULT])

    @cached_property
    def _shows_results(self) -> bool:
        return self.shows_tools and _RESULT["content"] in self._sample([_QUESTION, _CALL, _RESULT])

    @cached_property
    def response_template(self) -> dict[str, Any] | None:
        """How transformers' parser finds the calls in this model's answers, if that is known."""
        if not (self.shows_tools and hasattr(self._tokenizer, "get_response_parser")):
            return None
        if own := getattr(self._tokenizer, "response_template", None):
            return dict(own) if "tool_calls" in own.get("fields", ()) else None
        return next(filter(self._finds_the_sample_call, self._known_formats()), None)

    def calls_reader(self, prompt: str, tools: Sequence[Tool]) -> ParsedCalls:
        parser = self._tokenizer.get_response_parser(self.response_template, prefix=prompt, tools=list(tools))
        return ParsedCalls(parser)

    def _known_formats(self) -> Iterator[dict[str, Any]]:
        """transformers keeps those of some families with its own server, which is no stable interface."""
        if not self._folder:
            return iter(CALL_FORMATS)
        family = None
        with importing, suppress(ImportError, AttributeError, TypeError):
            from transformers.cli.serving.utils import get_response_template

            config: Any = SimpleNamespace(**read_json(self._folder / "config.json").data)
            family = get_response_template(self._tokenizer, config)
        return filter(None, [family, *CALL_FORMATS])

    def _finds_the_sample_call(self, response_template: dict[str, Any]) -> bool:
        """The tools' description may hold an example of a call, so only what the call adds is read."""
        before, after = self._sample([_QUESTION]), self._sample([_QUESTION, _CALL])
        answer = after[len(before) :].rstrip().removesuffix(self._tokenizer.eos_token or "")
        with suppress(ValueError, TypeError, LookupError):
            [call] = self._tokenizer.parse_response(answer, response_template, prefix="")["tool_calls"]
            return bool(call["function"] == _CALL["tool_calls"][0]["function"])
        return False

    def _sample(self, messages: list[Message]) -> str:
        with suppress(TemplateError, TypeError, ValueError):
            return self._rendered(messages, _TOOLS)
        return ""

    def _rendered(self, messages: list[Message], tools: Sequence[Tool], **options: Any) -> str:
        return str(
            self._tokenizer.apply_chat_template(messages, list(tools) or None, tokenize=False, **options)
        )
