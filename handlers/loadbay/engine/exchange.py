"""One call from its routing to its end. It turns the progress of the call's jobs into events."""

import logging
import threading
from collections.abc import Callable, Mapping

from loadbay.answer import Answer
from loadbay.api.call import REQUEST_ID, Call, Done, Part
from loadbay.api.job import Job
from loadbay.api.pending import Pending
from loadbay.api.responses import inference_failure, within_limit
from loadbay.engine.options import EngineOptions
from loadbay.failures import summary, traceback_text
from loadbay.host.telemetry.spans import RequestSpan, Spans
from loadbay.host.telemetry.tags import RequestTag, about
from loadbay.model import Headers

log = logging.getLogger("loadbay")


class Exchange:
    def __init__(
        self,
        call: Call,
        model: str | None,
        pending: Pending,
        options: EngineOptions,
        on_part: Callable[[Part], None],
        on_done: Callable[[Done], None],
    ) -> None:
        self.jobs, self.is_started = pending.jobs, False
        self.is_streamed = call.may_stream and pending.can_stream
        self._id, self._model, self._pending = call.id, model, pending
        self._max_bytes, self._on_run = options.max_response_bytes, options.on_run
        self._on_part, self._on_done = on_part, on_done
        self._unsent_bytes = 0
        self._unfinished = list(self.jobs)
        self._is_done = False
        self._lock = threading.RLock()
        self._has_room: threading.Condition | None = None
        """Made only for a stream, since it costs a small request much."""
        self._tag, self._span = RequestTag(call.request_id), _span_of(call, model)
        if self._span:
            self._span.enter("queue", {"loadbay.model": self.jobs[0].model})
        for job in self.jobs:
            job.listener, job.wants_tokens = self, self.is_streamed and call.wants_tokens
            job.tag, job.span = self._tag, self._span

    def add_part(self, job: Job, part: Answer) -> bool:
        room = max(0, self._max_bytes - len(part.body))
        with self._lock:
            if part.is_error:  # It becomes the status of the whole answer.
                self.is_streamed = False
            if self.is_streamed:
                self._has_room = self._has_room or threading.Condition(self._lock)
                self._has_room.wait_for(lambda: self._is_done or self._unsent_bytes <= room)
            fits = self._unsent_bytes + len(part.body) <= self._max_bytes
            self.is_streamed &= fits
            self._add(job, part)
        return fits

    def add_tokens(self, job: Job, text: bytes) -> None:
        with self._lock:
            if text or self.is_streamed:
                self._add(job, Answer(text, job.media_type))

    def acknowledge(self, size: int) -> None:
        with self._lock:
            self._unsent_bytes -= size
            self._wake_stream()

    def job_will_run(self) -> None:
        self._on_run(self._id)

    def job_has_ended(self) -> None:
        """It may be told twice, and a timeout may interrupt it. `Done` is sent once all the same."""
        with self._lock:
            while self._unfinished and self._unfinished[-1].outcome is not None:
                self._unfinished.pop()
            if self._unfinished or self._is_done:
                return
            answer = self._answer()
            if self._span or answer.status >= 500:
                self._record(answer.status)
            self._on_done(Done(self._id, answer, self._model, self._pending.error_event(answer)))
            self._is_done = True
            self._wake_stream()
            for job in self.jobs:
                job.parts = []
            # The jobs refer to this, and in a cycle their bodies would last until a garbage collection.
            self.jobs = ()
            del self._pending, self._on_done

    def _wake_stream(self) -> None:
        if self._has_room:
            self._has_room.notify_all()

    def _add(self, job: Job, part: Answer) -> None:
        if self._is_done:
            return
        job.has_parts = True
        self._unsent_bytes += len(part.body)
        if self.is_streamed:
            self._on_part(Part(self._id, _identified(part, self._tag.id, job.answered_by)))
        else:
            job.parts.append(part)

    def _answer(self) -> Answer:
        try:
            answer = within_limit(self._pending.answer(), self._max_bytes)
        except Exception as error:
            with about(self._model, [self._tag]):
                log.error("loadbay: an answer could not be written%s", traceback_text(error))
            answer = inference_failure(f"The answer could not be written: {summary(error)}")
        return _identified(answer, self._tag.id, self.jobs[0].answered_by)

    def _record(self, status: int) -> None:
        errors = (type(job.outcome).__name__ for job in self.jobs if isinstance(job.outcome, Exception))
        if self._span:
            self._span.end(status, next(errors, None))
        # A large batch's lines name only some of its requests. Refusals are left out, as they come in floods.
        if status >= 500 and self.jobs[0].answered_by:
            with about(self.jobs[0].model, [self._tag]):
                log.warning("loadbay: the request ended with status %d", status)


def done_at_once(call: Call, model: str | None, answer: Answer) -> Done:
    """For a call that needs no model to run."""
    if span := _span_of(call, model):
        span.end(answer.status)
    return Done(call.id, _identified(answer, call.request_id, {}), model)


def _span_of(call: Call, model: str | None) -> RequestSpan | None:
    """Probes and other questions about the server have none."""
    if not Spans.current or model is None:
        return None
    attributes = {"loadbay.request.id": call.request_id}
    if call.client:
        attributes["loadbay.client"] = call.client
    return Spans.current.request(model, Headers(call.headers), attributes)


def _identified(answer: Answer, request_id: str, answered_by: Mapping[str, str]) -> Answer:
    """The id takes the place of any that a model has set, in whatever letter case."""
    own = {name: value for name, value in answer.headers.items() if name.lower() != "x-request-id"}
    headers = {**own, **answered_by, REQUEST_ID: request_id}
    return Answer(answer.body, answer.media_type, answer.status, headers, answer.phrase)
