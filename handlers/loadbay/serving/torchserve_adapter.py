"""Takes TorchServe's batches to the models' queues, and their answers back."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from http import HTTPStatus
from http.client import responses as PHRASES
from typing import Any, cast

from ts.context import Context
from ts.handler_utils.utils import send_intermediate_predict_response
from ts.utils.util import PredictionException

from loadbay.answer import Answer
from loadbay.failures.request_errors import InferenceTimeout, RequestError
from loadbay.serving.calls import Call, Transport, read_call
from loadbay.serving.frontend import Frontend
from loadbay.serving.grpc_calls import GrpcCalls
from loadbay.serving.pacing import Pacer
from loadbay.serving.pending import Gathered, Pending
from loadbay.serving.responses import inference_failure
from loadbay.serving.router import Router
from loadbay.serving.worker import Worker

_CLIENT_LEFT = 499  # as nginx counts it
_TOKEN_SECONDS = 0.03  # Tokens are gathered for this long, since a round costs milliseconds.


@dataclass(eq=False)
class _Row:
    """One request of the frontend's batch."""

    model: str | None
    answer: Answer | Pending
    transport: Transport
    arrived: float
    rewrite: Callable[[Answer], Answer] | None = None
    index: int = 0
    """Its place in this round's batch."""

    @property
    def is_done(self) -> bool:
        return isinstance(self.answer, Answer) or self.answer.is_done

    @property
    def has_part(self) -> bool:
        return (
            isinstance(self.answer, Pending) and self.answer.job.is_streamed and bool(self.answer.job.parts)
        )

    @property
    def has_begun(self) -> bool:
        return isinstance(self.answer, Pending) and self.answer.has_begun


class TorchServeAdapter:
    def __init__(
        self, worker: Worker, frontend: Frontend, envelope: str | None, name: str, version: str
    ) -> None:
        self._worker, self._frontend, self._router = worker, frontend, Router(worker, envelope, version)
        self._grpc = GrpcCalls(worker.config, name, version)
        self._dispatcher, self._timeouts = worker.dispatcher, worker.timeouts
        self._is_live = frontend.connection is not None
        self._is_continuous = self._is_live and worker.config.frontend("continuousBatching", False)
        self._sends_parts_early = self._is_live and not self._is_continuous
        self._held: dict[str | None, _Row] = {}
        self._pacer = Pacer()
        self._last_report_for: str | None = None

    def __call__(self, batch: Sequence[Mapping[str, Any]], context: Context) -> list[bytes]:
        """The body of each row's response, or its next part. Statuses and headers are set on the context."""
        began = time.monotonic()
        may_hold = self._is_continuous and not self._worker.has_siblings
        if not may_hold:
            self._worker.wait_for_first_loads()
        rows = self._rows(batch, context, began, may_hold or self._sends_parts_early)
        if may_hold or (self._is_continuous and not rows):
            self._wait_for_any(rows)
        else:
            self._wait_for_all(rows, context, began)
        try:
            return self._respond(rows, len(batch), context)
        finally:  # A gRPC error is raised.
            if self._worker.manager.needs_restart:
                self._worker.restart(is_idle=not self._held)

    def _rows(
        self, batch: Sequence[Mapping[str, Any]], context: Context, now: float, may_stream: bool
    ) -> list[_Row]:
        """Requests that were held come again, and new ones are sent to their queues."""
        rows, new = [], []
        for index, fields in enumerate(batch):
            if not (row := self._held.pop(request_id := context.get_request_id(index), None)):
                call = read_call(fields, context.get_all_request_header(index), request_id)
                if not self._grpc.may_answer(call) or (
                    call.route == "_status" and self._is_repeat(request_id)
                ):
                    del context.request_ids[index]
                    continue
                new.append(row := self._new_row(call, now, may_stream))
            row.index = index
            rows.append(row)
        # The frontend's only sign that a client has gone is that its request is missing from the batch.
        while self._held:
            self._cancel(gone := self._held.popitem()[1], InferenceTimeout("The client has left."))
            self._count(gone, _CLIENT_LEFT)
        self._pacer.begin_round(arrivals=len(new))
        self._dispatcher.forget_progress()
        self._dispatcher.submit(
            [job for row in new if isinstance(row.answer, Pending) for job in row.answer.jobs]
        )
        return rows

    def _is_repeat(self, request_id: str) -> bool:
        """Under `continuousBatching`, the frontend never takes a `?customized=true` call off its queue."""
        is_repeat = self._is_continuous and request_id == self._last_report_for
        self._last_report_for = request_id
        if is_repeat:
            self._worker.report_stall()
        return is_repeat

    def _new_row(self, call: Call, now: float, may_stream: bool) -> _Row:
        asks_for_parts = False
        if call.transport != "http":
            call, asks_for_parts = self._grpc.take_stream_field(call)
            may_stream &= asks_for_parts
        model, answer = self._router.route(call)
        if isinstance(answer, Pending):
            for job in answer.jobs:
                job.most_bytes = self._frontend.max_response_size
            if may_stream and not isinstance(answer, Gathered):
                answer.job.is_streamed, answer.job.wants_tokens = True, asks_for_parts
        return _Row(model, answer, call.transport, now, self._grpc.rewrite(call, model))

    def _wait_for_any(self, rows: Sequence[_Row]) -> None:
        """Under `continuousBatching`, the frontend keeps what is left unanswered, and sends it again."""
        began, longest = time.monotonic(), self._pacer.seconds_to_wait()
        while not any(row.is_done for row in rows):
            streams = [row for row in rows if row.has_part]
            if streams:
                longest = min(longest, _TOKEN_SECONDS if all(row.has_begun for row in streams) else 0)
            if (left := began + longest - time.monotonic()) <= 0:
                return
            self._dispatcher.wait(left)

    def _wait_for_all(self, rows: Sequence[_Row], context: Context, began: float) -> None:
        """Finish the batch before `responseTimeout`. A stream may outlast it while its parts are sent."""
        spoke = began
        while waiting := [row for row in rows if not row.is_done]:
            now = time.monotonic()
            is_overdue, is_silent = now > began + self._timeouts.batch, now > spoke + self._timeouts.batch / 2
            for row in waiting:
                pending = cast(Pending, row.answer)
                can_outlast = pending.job.is_streamed and (pending.job.is_generating or pending.has_begun)
                if is_overdue and not can_outlast:
                    self._cancel(row, InferenceTimeout(f"{row.model} was not done before `responseTimeout`."))
                elif row.has_part or (is_silent and can_outlast):
                    self._send_part(pending, row.index, context)
                    spoke = now
            if not all(row.is_done for row in waiting):
                self._dispatcher.wait(self._timeouts.batch / 50)

    def _respond(self, rows: Sequence[_Row], size: int, context: Context) -> list[bytes]:
        bodies = [b""] * size
        ends: list[bool | None] = [None] * size
        """False if more will follow, True for a last part, and None for a whole response."""
        for row in rows:
            index, had_begun, (response, is_last) = row.index, row.has_begun, self._take(row)
            if is_last and response:
                self._count(row, response.status)
            else:
                self._held[context.get_request_id(index)] = row
            if not response:
                del context.request_ids[index]
                continue
            if row.transport != "http":
                response = self._over_grpc(row, response, size, context)
            elif had_begun and not self._is_continuous:
                # Without `continuousBatching`, the frontend ends such a response with its own last part.
                _send_part(response, index, context)
                response = replace(response, body=b"")
            bodies[index] = _describe(response, index, context)
            ends[index] = is_last if row.has_begun else None
        if self._is_continuous:
            context.stopping_criteria = [lambda _, end=end: end for end in ends]
            self._pacer.end_round(answers=len(rows) - len(self._held), held=len(self._held))
        return bodies

    def _over_grpc(self, row: _Row, response: Answer, size: int, context: Context) -> Answer:
        # gRPC drops a response's status. Only an exception reaches its client, and it fails every row.
        # The frontend survives none on `StreamPredictions2`, nor on a `ModelInfer` whose client has left.
        if size == 1 and row.transport == "grpc" and response.status >= HTTPStatus.BAD_REQUEST:
            raise PredictionException(response.body.decode(errors="replace"), response.status)
        # Without this header `StreamPredictions` ends the worker. The other methods ignore it.
        context.set_response_header(row.index, "ts_stream_next", "false")
        if not row.rewrite:
            return response
        checked = self._within_limit(rewritten := row.rewrite(response))
        return rewritten if checked is rewritten else row.rewrite(checked)

    def _take(self, row: _Row) -> tuple[Answer | None, bool]:
        if isinstance(row.answer, Answer):
            return self._within_limit(row.answer), True
        if not (row.answer.is_done or row.has_part) or not (taken := row.answer.take()):
            return None, False
        response, is_last = taken
        row.answer.has_begun |= not is_last
        return row.answer.labelled(self._within_limit(response)), is_last

    def _send_part(self, pending: Pending, index: int, context: Context) -> None:
        """An empty part keeps the frontend from ending a worker that is silent for `responseTimeout`."""
        part = pending.job.take_parts() or Answer(b"", pending.job.media_type)
        _send_part(pending.labelled(self._within_limit(part)), index, context)
        pending.has_begun = True

    def _cancel(self, row: _Row, error: RequestError) -> None:
        if isinstance(row.answer, Pending):
            for job in row.answer.jobs:
                self._dispatcher.cancel(job, error)

    def _count(self, row: _Row, status: int) -> None:
        if row.model is not None:
            self._worker.traffic.count(row.model, status, time.monotonic() - row.arrived)

    def _within_limit(self, response: Answer) -> Answer:
        """The frontend kills a worker that sends a longer body."""
        if len(response.body) <= (limit := self._frontend.max_response_size):
            return response
        return inference_failure(
            f"The response is {len(response.body)} bytes, over TorchServe's limit of {limit}. "
            "Raise max_response_size in config.properties, or ask for less."
        )


def _send_part(part: Answer, index: int, context: Context) -> None:
    ids = {index: context.get_request_id(index)}
    send_intermediate_predict_response({index: _describe(part, index, context)}, ids, "", 200, context)


def _describe(response: Answer, index: int, context: Context) -> bytes:
    context.set_response_status(response.status, response.phrase or PHRASES.get(response.status, ""), index)
    if response.media_type:
        context.set_response_content_type(index, response.media_type)
    for name, value in response.headers.items():
        context.set_response_header(index, name, value)
    return response.body
