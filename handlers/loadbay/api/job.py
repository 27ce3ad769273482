"""One request on its way through a model's queue."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from typing import TYPE_CHECKING

from loadbay.answer import Answer
from loadbay.failures.request_errors import RequestError
from loadbay.model import BadRequest, Request

if TYPE_CHECKING:
    from loadbay.api.stream import Stream
    from loadbay.models.tasks.text_generation import TextGeneration

Outcome = Answer | BadRequest | RequestError


@dataclass(eq=False)
class Job:
    model: str
    request: Request
    generate: Callable[[TextGeneration], Stream] | None = None
    """For a route that only a language model can answer: starts its generations."""
    version: str | None = None
    """Of an existing archive, if the URL names one. Another may replace it while the job waits."""
    arrived: float = field(default_factory=time.monotonic)
    parts: deque[Answer] = field(default_factory=deque)
    """What may be sent before the outcome. They are all here by the time that there is one."""
    outcome: Outcome | None = None
    is_generating: bool = False
    media_type: str = "application/json"
    """Of a generation's answer."""
    answered_by: Mapping[str, str] = field(default_factory=dict)
    """The response headers that name the model and the revision that ran it."""
    runs: int = 0
    is_streamed: bool = False
    """Its parts are sent as they come, and not gathered into one answer."""
    wants_tokens: bool = False
    """A plain generation gives its text in parts, and not only at its end."""
    most_bytes: float = math.inf
    """How much can be sent at once."""
    added_bytes: int = 0
    taken_bytes: int = 0

    @property
    def unsent_bytes(self) -> int:
        return self.added_bytes - self.taken_bytes

    def add_part(self, part: Answer) -> None:
        if part.status >= HTTPStatus.BAD_REQUEST:  # The frontend would hang up after that status.
            self.is_streamed = False
        self.added_bytes += len(part.body)
        self.parts.append(part)

    def take_parts(self) -> Answer | None:
        """The parts so far as one, with the status and headers of the first error, or else of the first."""
        if not (taken := [self.parts.popleft() for _ in range(len(self.parts))]):
            return None
        body = b"".join(part.body for part in taken)
        self.taken_bytes += len(body)
        errors = (part for part in taken if part.status >= HTTPStatus.BAD_REQUEST)
        return replace(next(errors, taken[0]), body=body)
