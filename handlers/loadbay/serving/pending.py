"""A request from its routing until its response has been sent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from http import HTTPStatus

from loadbay.answer import Answer
from loadbay.failures.request_errors import RequestError
from loadbay.model import BadRequest
from loadbay.scheduling.job import Job, Outcome
from loadbay.serving.responses import inference_failure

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

    def labelled(self, answer: Answer) -> Answer:
        headers = {**answer.headers, **self.job.answered_by}
        return Answer(answer.body, answer.media_type, answer.status, headers, answer.phrase)

    def take(self) -> tuple[Answer, bool] | None:
        """What can be sent now, and whether that is the end."""
        outcome = self.job.outcome  # It is read first, since it comes after every part.
        if self.rewrite:
            return None if outcome is None else (self._rewritten(self.rewrite, outcome), True)
        parts = self.job.take_parts()
        if outcome is None:
            return (parts, False) if parts else None
        body = parts.body if parts else b""
        if isinstance(outcome, Answer):
            if not parts or (outcome.status >= HTTPStatus.BAD_REQUEST > parts.status and not self.has_begun):
                return outcome, True
            return replace(parts, body=body + outcome.body), True
        error = self.describe_error(outcome, self.has_begun)
        return replace(error, body=body + error.body) if self.has_begun else error, True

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

    def take(self) -> tuple[Answer, bool] | None:
        if not self.is_done:
            return None
        answers = [taken[0] for one in self._each if (taken := one.take())]
        if failed := [one for one in answers if one.status >= HTTPStatus.BAD_REQUEST]:
            return failed[0], True
        try:
            return self._close(answers), True
        except (TypeError, ValueError) as error:
            return inference_failure(f"The answer does not fit the request's envelope: {error}."), True


Routed = tuple[str | None, Answer | Pending]
"""The model under which a request is counted, or `None` for a question about the server, and its answer."""
