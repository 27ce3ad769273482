"""A request from its routing until its response has been sent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import cast

from loadbay.answer import Answer
from loadbay.failures.request_errors import RequestError
from loadbay.model import BadRequest
from loadbay.api.job import Job, Outcome
from loadbay.api.responses import inference_failure

EVENT_STREAM = "text/event-stream"

DescribeError = Callable[[Exception, bool], Answer]
"""Takes an error, and whether the response has begun."""


@dataclass(eq=False)
class Pending:
    job: Job
    describe_error: DescribeError
    rewrite: Callable[[Answer], Answer] | None = None
    """For a route whose answer has another form than the model's own. It may raise as a model does."""
    has_begun: bool = False
    """Its status and headers have been sent."""

    @property
    def jobs(self) -> Sequence[Job]:
        return (self.job,)

    @property
    def is_done(self) -> bool:
        return self.job.outcome is not None

    @property
    def has_error_events(self) -> bool:
        """OpenAI's streams have a way of their own to end with an error."""
        return self.job.is_generating and self.job.media_type.startswith(EVENT_STREAM)

    def labelled(self, answer: Answer) -> Answer:
        headers = {**answer.headers, **self.job.answered_by}
        return Answer(answer.body, answer.media_type, answer.status, headers, answer.phrase)

    def last(self) -> Answer:
        """Once it is done: the whole response, or the rest of one that has begun."""
        outcome = cast(Outcome, self.job.outcome)
        if self.rewrite:
            return self._rewritten(self.rewrite, outcome)
        parts = self.job.take_parts()
        if isinstance(outcome, Answer):
            if not parts or outcome.status >= HTTPStatus.BAD_REQUEST > parts.status:
                return outcome
            return replace(parts, body=parts.body + outcome.body)
        error = self.describe_error(outcome, self.has_begun)
        if self.has_begun and self.has_error_events:
            return replace(error, body=(parts.body if parts else b"") + error.body, media_type=EVENT_STREAM)
        return error

    def _rewritten(self, rewrite: Callable[[Answer], Answer], outcome: Outcome) -> Answer:
        if not isinstance(outcome, Answer):
            return self.describe_error(outcome, False)
        try:
            return rewrite(outcome) if outcome.status == HTTPStatus.OK else outcome
        except (BadRequest, RequestError) as error:
            return self.describe_error(error, False)


class Gathered(Pending):
    """Several jobs, which `close` makes one answer of. If any fails, the first such error is the answer."""

    def __init__(
        self, jobs: Sequence[Job], describe_error: DescribeError, close: Callable[[Sequence[Answer]], Answer]
    ) -> None:
        super().__init__(jobs[0], describe_error)
        self._each, self._close = [Pending(job, describe_error) for job in jobs], close

    @property
    def jobs(self) -> Sequence[Job]:
        return [one.job for one in self._each]

    @property
    def is_done(self) -> bool:
        return all(one.is_done for one in self._each)

    def last(self) -> Answer:
        answers = [one.last() for one in self._each]
        if failed := [one for one in answers if one.status >= HTTPStatus.BAD_REQUEST]:
            return failed[0]
        try:
            return self._close(answers)
        except (TypeError, ValueError) as error:
            return inference_failure(f"The answer does not fit the request's envelope: {error}.")


Routed = tuple[str | None, Answer | Pending]
"""The model under which a request is counted, or `None` for a question about the server, and its answer."""
