"""Ranks share one pipe, so each log line is tagged with its rank and model: `[rank1 chat]: ...`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

subject: ContextVar[str | None] = ContextVar("subject", default=None)
"""The model that this thread is working on."""

_rank: int | None = None


@contextmanager
def about(model: str) -> Iterator[None]:
    """Attribute this thread's log lines and trace spans to `model`."""
    token = subject.set(model)
    try:
        yield
    finally:
        subject.reset(token)


def tag_lines(rank: int) -> None:
    """Tag log records as they are made, which also covers libraries with their own handlers."""
    global _rank
    _rank, make_record = rank, logging.getLogRecordFactory()

    def make_tagged(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        # The frontend reads metrics from the log, by how their lines begin.
        if not str(record.msg).startswith("[METRICS]"):
            _tag(record)
        return record

    logging.setLogRecordFactory(make_tagged)


def tagged(text: str) -> str:
    """The text, with the tag on each line that lacks it. It is unchanged in a worker of one rank."""
    if _rank is None:
        return text
    model = subject.get()
    tag = f"[rank{_rank} {model}]: " if model else f"[rank{_rank}]: "
    return "".join(line if f"[rank{_rank}" in line else tag + line for line in text.splitlines(True))


def _tag(record: logging.LogRecord) -> None:
    with suppress(Exception):  # Logging itself reports a message that does not format.
        record.msg, record.args = tagged(record.getMessage()), ()
    if record.exc_info:
        record.exc_text = tagged(logging.Formatter().formatException(record.exc_info))
