"""The jobs that a call has become, and how their outcomes make its answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import cast

from loadbay.answer import Answer, joined
from loadbay.api.job import Job, Outcome
from loadbay.api.responses import inference_failure
from loadbay.failures.request_errors import RequestError
from loadbay.model import BadRequest

EVENT_STREAM = "text/event-stream"

DescribeError = Callable[[Exception], Answer]


@dataclass(eq=False)
class Pending:
    job: Job
    describe_error: DescribeError
    rewrite: Callable[[Answer], Answer] | None = None
    """For a route whose answer has another form than the model's own. It may raise as a model does."""

    @property
    def jobs(self) -> Sequence[Job]:
        return (self.job,)

    @property
    def can_stream(self) -> bool:
        return not self.rewrite

    def answer(self) -> Answer:
        """Once every job has its outcome."""
        outcome = cast(Outcome, self.job.outcome)
        if not isinstance(outcome, Answer):
            return self.describe_error(outcome)
        whole = joined(self.job.parts, outcome)
        if not self.rewrite or whole.is_error:
            return whole
        try:
            return self.rewrite(whole) if whole.status == HTTPStatus.OK else whole
        except (BadRequest, RequestError) as error:
            return self.describe_error(error)

    def error_event(self, answer: Answer) -> bytes:
        """OpenAI's streams have a way of their own to end with an error."""
        if answer.is_error and self.job.is_generating and self.job.media_type.startswith(EVENT_STREAM):
            return event(answer.body)
        return b""


class Gathered(Pending):
    """Several jobs, which `close` makes one answer of. If any fails, the first such error is the answer."""

    def __init__(
        self, jobs: Sequence[Job], describe_error: DescribeError, close: Callable[[Sequence[Answer]], Answer]
    ) -> None:
        super().__init__(jobs[0], describe_error)
        self._jobs, self._close = jobs, close

    @property
    def jobs(self) -> Sequence[Job]:
        return self._jobs

    @property
    def can_stream(self) -> bool:
        return False

    def answer(self) -> Answer:
        answers = [Pending(job, self.describe_error).answer() for job in self._jobs]
        if failed := [one for one in answers if one.is_error]:
            return failed[0]
        try:
            return self._close(answers)
        except (TypeError, ValueError) as error:
            return inference_failure(f"The answer does not fit the request's envelope: {error}.")


Routed = tuple[str | None, Answer | Pending]
"""The model under which a request is counted, or `None` for a question about the server, and its answer."""


def event(data: bytes) -> bytes:
    """One server-sent event."""
    return b"data: " + data + b"\n\n"
