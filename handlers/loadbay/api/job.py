"""One request on its way through a model's queue."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from loadbay.answer import Answer
from loadbay.failures.request_errors import RequestError
from loadbay.host.telemetry.tags import RequestTag
from loadbay.model import BadRequest, Request

if TYPE_CHECKING:
    from loadbay.api.stream import Stream
    from loadbay.host.telemetry.spans import RequestSpan
    from loadbay.models.tasks.text_generation import TextGeneration

Outcome = Answer | BadRequest | RequestError


class Listener(Protocol):
    is_streamed: bool

    def add_part(self, job: Job, part: Answer) -> bool:
        """Waits while the client is too far behind. False if the answer has become too long."""

    def add_tokens(self, job: Job, text: bytes) -> None:
        """Never waits, since other generations share the thread."""

    def job_will_run(self) -> None: ...
    def job_has_ended(self) -> None: ...


@dataclass(eq=False)
class Job:
    model: str
    request: Request
    generate: Callable[[TextGeneration], Stream] | None = None
    """For a route that only a language model can answer: starts its generations."""
    version: str | None = None
    """Of an existing archive, if the URL names one. Another may replace it while the job waits."""
    arrived: float = field(default_factory=time.monotonic)
    listener: Listener = field(init=False, repr=False)
    outcome: Outcome | None = None
    parts: list[Answer] = field(default_factory=list)
    """Those of its answer that could not be sent early."""
    has_parts: bool = False
    """Some of its answer exists, so it cannot be run again."""
    is_generating: bool = False
    wants_tokens: bool = False
    """A plain generation gives its text in parts, and not only at its end."""
    media_type: str = "application/json"
    """Of a generation's answer."""
    answered_by: Mapping[str, str] = field(default_factory=dict)
    """The response headers that name the model and the revision that ran it."""
    runs: int = 0
    tag: RequestTag = RequestTag("-")  # noqa: RUF009 (a tuple)
    """What names its request in the log."""
    span: RequestSpan | None = None
