"""One request of the frontend's batch, for as many rounds as it takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus

from loadbay.answer import Answer
from loadbay.api.job import Job
from loadbay.api.call import Transport
from loadbay.api.pending import EVENT_STREAM, Pending


@dataclass(eq=False)
class BatchRow:
    model: str | None
    answer: Answer | Pending
    transport: Transport
    arrived: float
    rewrite: Callable[[Answer], Answer] | None = None
    index: int = 0
    """Its place in this round's batch."""
    is_submitted: bool = False
    last: Answer | None = None
    """The whole response or its last part, once that is known."""
    ended: float = 0

    @property
    def jobs(self) -> Sequence[Job]:
        return self.answer.jobs if isinstance(self.answer, Pending) else ()

    @property
    def has_part(self) -> bool:
        return not self.last and any(job.is_streamed and job.parts for job in self.jobs)

    @property
    def has_begun(self) -> bool:
        return isinstance(self.answer, Pending) and self.answer.has_begun

    @property
    def needs_exception(self) -> bool:
        """It has failed, and no status can tell its client: gRPC drops it, and a stream has sent its own."""
        if not self.last or self.last.status < HTTPStatus.BAD_REQUEST:
            return False
        if isinstance(self.answer, Pending) and self.answer.has_begun:
            return not (self.answer.has_error_events and self.last.media_type == EVENT_STREAM)
        return self.transport == "grpc"
