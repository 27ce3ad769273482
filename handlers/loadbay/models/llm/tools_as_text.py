"""Writes tools, calls and their results into a chat's text, for a template that has no place for them."""

import json
from collections.abc import Sequence
from typing import Any

Messages = list[dict[str, Any]]


def with_tools_as_text(messages: Messages, tools: Sequence[dict[str, Any]]) -> Messages:
    """They go in the first message, since some templates refuse a system message."""
    lines = [
        'Call one of these functions, by answering {"name": ..., "arguments": {...}}.',
        *(_json(tool["function"]) for tool in tools),
    ]
    first, *others = messages
    return [{**first, "content": "\n".join([*lines, "", first["content"]])}, *others]


def with_calls_as_text(messages: Messages) -> Messages:
    written = []
    for message in map(dict, messages):
        if calls := [_json(call["function"]) for call in message.pop("tool_calls", ())]:
            message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        written.append(message)
    return written


def with_results_as_text(messages: Messages) -> Messages:
    """Results are the user's words. They join the user's next ones, since some templates need turns."""
    written: Messages = []
    results: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            results.append(f"Result of {message.get('name', 'the function')}: {message['content']}")
            continue
        if results and message["role"] == "user":
            message = {**message, "content": "\n".join([*results, message["content"]])}
        elif results:
            written.append({"role": "user", "content": "\n".join(results)})
        written.append(message)
        results = []
    return [*written, {"role": "user", "content": "\n".join(results)}] if results else written


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
