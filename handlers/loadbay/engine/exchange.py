"""One call from its routing to its end. It turns the progress of the call's jobs into events."""

import logging
import threading
from collections.abc import Callable

from loadbay.answer import Answer
from loadbay.api.call import Call, Done, Part
from loadbay.api.job import Job
from loadbay.api.pending import Pending
from loadbay.api.responses import inference_failure, within_limit
from loadbay.engine.options import EngineOptions
from loadbay.failures import summary, traceback_text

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
        self._changed = threading.Condition()
        for job in self.jobs:
            job.listener, job.wants_tokens = self, self.is_streamed and call.wants_tokens

    def add_part(self, job: Job, part: Answer) -> bool:
        room = max(0, self._max_bytes - len(part.body))
        with self._changed:
            if part.is_error:  # It becomes the status of the whole answer.
                self.is_streamed = False
            if self.is_streamed:
                self._changed.wait_for(lambda: self._is_done or self._unsent_bytes <= room)
            fits = self._unsent_bytes + len(part.body) <= self._max_bytes
            self.is_streamed &= fits
            self._add(job, part)
        return fits

    def add_tokens(self, job: Job, text: bytes) -> None:
        with self._changed:
            if text or self.is_streamed:
                self._add(job, Answer(text, job.media_type))

    def acknowledge(self, size: int) -> None:
        with self._changed:
            self._unsent_bytes -= size
            self._changed.notify_all()

    def job_will_run(self) -> None:
        self._on_run(self._id)

    def job_has_ended(self) -> None:
        """It may be told twice, and a timeout may interrupt it. `Done` is sent once all the same."""
        with self._changed:
            while self._unfinished and self._unfinished[-1].outcome is not None:
                self._unfinished.pop()
            if self._unfinished or self._is_done:
                return
            answer = self._answer()
            self._on_done(Done(self._id, answer, self._model, self._pending.error_event(answer)))
            self._is_done = True
            self._changed.notify_all()
            for job in self.jobs:
                job.parts = []

    def _add(self, job: Job, part: Answer) -> None:
        if self._is_done:
            return
        job.has_parts = True
        self._unsent_bytes += len(part.body)
        if self.is_streamed:
            self._on_part(Part(self._id, part.with_headers(job.answered_by)))
        else:
            job.parts.append(part)

    def _answer(self) -> Answer:
        try:
            answer = within_limit(self._pending.answer(), self._max_bytes)
        except Exception as error:
            log.error("loadbay: an answer could not be written%s", traceback_text(error))
            answer = inference_failure(f"The answer could not be written: {summary(error)}")
        return answer.with_headers(self.jobs[0].answered_by)
