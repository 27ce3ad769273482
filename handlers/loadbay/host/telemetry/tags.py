"""Tags each log line with its rank, its model and its requests: `[rank1 chat request=ID]: ...`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple
from urllib.parse import quote

MOST_IDS = 8
"""In one tag. The other requests of a batch are only counted."""


class RequestTag(NamedTuple):
    id: str
    span: Any = None
    """The OpenTelemetry span that further work belongs under, if the request is traced."""


subject: ContextVar[str | None] = ContextVar("subject", default=None)
"""The model that this thread is working on."""
current_requests: ContextVar[Sequence[RequestTag]] = ContextVar("current_requests", default=())
"""The requests that this thread is working for, in the order of their batch."""

_rank: int | None = None
_is_tagging = False


@contextmanager
def about(model: str | None, requests: Sequence[RequestTag] | None = None) -> Iterator[None]:
    """Attribute this thread's log lines and trace spans to `model`, and to `requests` if they are given."""
    model_token = subject.set(model)
    requests_token = None if requests is None else current_requests.set(requests)
    try:
        yield
    finally:
        subject.reset(model_token)
        if requests_token:
            current_requests.reset(requests_token)


def tag_lines(rank: int | None = None) -> None:
    """Tag log records as they are made, which also covers libraries with their own handlers.

    Ranks share one pipe, so with `rank` every line is tagged. Without it, only those of requests are.
    """
    global _rank, _is_tagging
    _rank, make_record = rank, logging.getLogRecordFactory()

    def make_tagged(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        if _rank is not None or current_requests.get():
            _tag(record)
        return record

    if not _is_tagging:
        _is_tagging = True
        logging.setLogRecordFactory(make_tagged)


def tagged(text: str) -> str:
    """The text, with the tag on each line that lacks it."""
    requests, lines = current_requests.get(), text.splitlines(True)
    if _rank is None and not requests:
        return text
    tag = tag_for(subject.get(), requests, _rank)
    return "".join(line if not requests and f"[rank{_rank}" in line else tag + line for line in lines)


def tag_for(model: str | None, requests: Sequence[RequestTag], rank: int | None = None) -> str:
    """Ids are percent-encoded, so that a client's can neither end the tag nor read as a line of its own."""
    words = [] if rank is None else [f"rank{rank}"]
    if model:
        words.append(model)
    if ids := list(dict.fromkeys(request.id for request in requests)):
        words.append("request=" + ",".join(quote(one, safe=":/=+@;") for one in ids[:MOST_IDS]))
    if len(ids) > MOST_IDS:
        words.append(f"+{len(ids) - MOST_IDS}")
    return f"[{' '.join(words)}]: "


def _tag(record: logging.LogRecord) -> None:
    if isinstance(record.msg, Mapping):  # A structured logger's formatter needs it as it is.
        return
    with suppress(Exception):  # Logging itself reports a message that does not format.
        message = record.getMessage()
        # The frontend reads metrics from the log, by how their lines begin.
        if not message.startswith("[METRICS]"):
            record.msg, record.args = tagged(message), ()
    if isinstance(record.exc_info, tuple):
        record.exc_text = tagged(logging.Formatter().formatException(record.exc_info))
    if record.stack_info:
        record.stack_info = tagged(record.stack_info)
