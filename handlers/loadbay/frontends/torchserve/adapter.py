"""Takes TorchServe's batches to the models' queues, and their answers back."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from http import HTTPStatus
from http.client import responses as PHRASES
from typing import Any, NoReturn, cast

from ts.context import Context
from ts.handler_utils.utils import send_intermediate_predict_response
from ts.utils.util import PredictionException

from loadbay.answer import Answer
from loadbay.failures.request_errors import InferenceFailure, InferenceTimeout, RequestError
from loadbay.frontends.torchserve.batch_row import BatchRow
from loadbay.api.call import Call, read_call
from loadbay.frontends.torchserve.jvm import Frontend
from loadbay.frontends.torchserve.grpc_calls import GrpcCalls
from loadbay.frontends.torchserve.pacing import Pacer
from loadbay.api.pending import Gathered, Pending
from loadbay.api.responses import inference_failure
from loadbay.api.router import Router
from loadbay.frontends.torchserve.slots import admit
from loadbay.engine.engine import Worker

_CLIENT_LEFT = 499  # as nginx counts it
_TOKEN_SECONDS = 0.03  # Tokens are gathered for this long, since a round costs milliseconds.
# An exception fails every request that the frontend holds, so the others get this long to finish first.
_GRACE_SECONDS = 1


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
        self._slots = worker.config.frontend("batchSize", 1)
        self._held: dict[str | None, BatchRow] = {}
        self._pacer = Pacer()
        self._last_report_for: str | None = None

    def __call__(self, batch: Sequence[Mapping[str, Any]], context: Context) -> list[bytes]:
        """The body of each row's response, or its next part. Statuses and headers are set on the context."""
        began = time.monotonic()
        may_hold = self._is_continuous and not self._worker.has_siblings
        if not may_hold:
            self._worker.wait_for_first_loads()
        rows = self._rows(batch, context, began, may_hold or self._sends_parts_early)
        self._submit(rows, began, may_hold)
        may_raise = self._grpc.may_raise(rows, len(batch))
        if may_hold or (self._is_continuous and not rows):
            self._wait_for_any(rows)
        else:
            self._wait_for_all(rows, context, began, may_raise)
        try:
            parts = {row: self._take_part(row) for row in rows if row.has_part}
            waits = may_hold and self._exception_can_wait(rows)
            if may_raise and not waits and any(row.needs_exception for row in rows):
                self._fail_batch(rows)
            return self._respond(rows, parts, len(batch), context, holds_errors=waits)
        finally:
            if self._worker.manager.needs_restart:
                self._worker.restart(is_idle=not self._held)

    def _rows(
        self, batch: Sequence[Mapping[str, Any]], context: Context, now: float, may_stream: bool
    ) -> list[BatchRow]:
        """Requests that were held come again, and new ones are routed."""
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
        return rows

    def _submit(self, rows: Sequence[BatchRow], now: float, may_hold: bool) -> None:
        if may_hold:
            admitted = admit(rows, self._slots, now, self._has_max_queue)
        else:
            admitted = [row for row in rows if not (row.is_submitted or row.last)]
        for row in admitted:
            row.is_submitted = True
        self._dispatcher.forget_progress()
        self._dispatcher.submit([job for row in admitted for job in row.jobs])

    def _has_max_queue(self, model: str) -> bool:
        spec = self._worker.manager.store[model].spec
        return bool(spec and spec.max_queue)

    def _is_repeat(self, request_id: str) -> bool:
        """Under `continuousBatching`, the frontend never takes a `?customized=true` call off its queue."""
        is_repeat = self._is_continuous and request_id == self._last_report_for
        self._last_report_for = request_id
        if is_repeat:
            self._worker.report_stall()
        return is_repeat

    def _new_row(self, call: Call, now: float, may_stream: bool) -> BatchRow:
        asks_for_parts = False
        if call.transport != "http":
            call, asks_for_parts = self._grpc.take_stream_field(call)
            may_stream &= asks_for_parts
        model, answer = self._router.route(call)
        if isinstance(answer, Pending):
            for job in answer.jobs:
                job.most_bytes = self._frontend.max_response_size
            if may_stream and not (answer.rewrite or isinstance(answer, Gathered)):
                answer.job.is_streamed, answer.job.wants_tokens = True, asks_for_parts
        return BatchRow(model, answer, call.transport, now, self._grpc.rewrite(call, model))

    def _wait_for_any(self, rows: Sequence[BatchRow]) -> None:
        """Under `continuousBatching`, the frontend keeps what is left unanswered, and sends it again."""
        began, longest = time.monotonic(), self._pacer.seconds_to_wait()
        while not self._collect(rows):
            streams = [row for row in rows if row.has_part]
            if streams:
                longest = min(longest, _TOKEN_SECONDS if all(row.has_begun for row in streams) else 0)
            if (left := began + longest - time.monotonic()) <= 0:
                return
            self._dispatcher.wait(left)

    def _wait_for_all(
        self, rows: Sequence[BatchRow], context: Context, began: float, may_raise: bool
    ) -> None:
        """Finish the batch before `responseTimeout`. A stream may outlast it while its parts are sent."""
        spoke = began
        while True:
            now = time.monotonic()
            is_overdue, is_silent = now > began + self._timeouts.batch, now > spoke + self._timeouts.batch / 2
            self._collect(rows)
            for row in [row for row in rows if not row.last]:
                job = row.jobs[0]
                can_outlast = job.is_streamed and (job.is_generating or row.has_begun)
                if is_overdue and not can_outlast:
                    self._cancel(row, InferenceTimeout(f"{row.model} was not done before `responseTimeout`."))
                elif row.has_part or (is_silent and can_outlast):
                    self._send_early(row, context)
                    spoke = now
            if all(row.last for row in rows) or (may_raise and any(row.needs_exception for row in rows)):
                return
            self._dispatcher.wait(self._timeouts.batch / 50)

    def _collect(self, rows: Sequence[BatchRow]) -> bool:
        """Note the responses that have become ready, and say whether there are any."""
        found = False
        for row in rows:
            if not row.last and (isinstance(row.answer, Answer) or row.answer.is_done):
                self._end(row, row.answer if isinstance(row.answer, Answer) else row.answer.last())
                found = True
        return found

    def _end(self, row: BatchRow, last: Answer) -> None:
        row.last, row.ended = self._within_limit(last), time.monotonic()
        if isinstance(row.answer, Pending):
            row.last = row.answer.labelled(row.last)

    def _take_part(self, row: BatchRow) -> Answer | None:
        """What a stream has made so far, which may be empty. A part that is an error ends it instead."""
        pending = cast(Pending, row.answer)
        part = self._within_limit(pending.job.take_parts() or Answer(b"", pending.job.media_type))
        if part.status < HTTPStatus.BAD_REQUEST:
            return pending.labelled(part)
        self._cancel(row, InferenceFailure("A part of the stream was an error."))
        self._end(row, part)
        return None

    def _send_early(self, row: BatchRow, context: Context) -> None:
        """An empty part keeps the frontend from ending a worker that is silent for `responseTimeout`."""
        if part := self._take_part(row):
            _send_part(part, row.index, context)
            cast(Pending, row.answer).has_begun = True

    def _exception_can_wait(self, rows: Sequence[BatchRow]) -> bool:
        failed_at = [row.ended for row in rows if row.needs_exception]
        if len(failed_at) in (0, len(rows)) or len(rows) >= self._slots:
            return False
        return time.monotonic() < min(failed_at) + _GRACE_SECONDS

    def _fail_batch(self, rows: Sequence[BatchRow]) -> NoReturn:
        """The frontend breaks each stream's connection, and gives every other client the same error."""
        errors = [row.last for row in rows if row.last and row.needs_exception]
        error = errors[0]
        is_everyones = len(errors) == len(rows) and len({(one.status, one.body) for one in errors}) == 1
        for row in rows:
            self._cancel(row, InferenceFailure("Its batch has failed."))
            own = row.last if row.needs_exception else None
            self._count(row, own.status if own else HTTPStatus.SERVICE_UNAVAILABLE)
        if is_everyones:
            raise PredictionException(error.body.decode(errors="replace"), error.status)
        # An error may quote its request, which the others must not see.
        raise PredictionException(
            f"This request or another in its batch failed with status {error.status}. For a gRPC call or a "
            "stream, TorchServe can only report that to the whole batch. Send the request again.",
            int(HTTPStatus.SERVICE_UNAVAILABLE),
        )

    def _respond(
        self,
        rows: Sequence[BatchRow],
        parts: Mapping[BatchRow, Answer | None],
        size: int,
        context: Context,
        *,
        holds_errors: bool,
    ) -> list[bytes]:
        bodies = [b""] * size
        ends: list[bool | None] = [None] * size
        """False if more will follow, True for a last part, and None for a whole response."""
        for row in rows:
            index, last = row.index, None if holds_errors and row.needs_exception else row.last
            if last:
                self._count(row, last.status)
            else:
                self._held[context.get_request_id(index)] = row
            if not (response := last or parts.get(row)):
                del context.request_ids[index]
                continue
            if not last:
                cast(Pending, row.answer).has_begun = True
            if row.transport != "http":
                response = self._over_grpc(row, response, context)
            elif row.has_begun and not self._is_continuous:
                # Without `continuousBatching`, the frontend ends such a response with its own last part.
                _send_part(response, index, context)
                response = replace(response, body=b"")
            bodies[index] = _describe(response, index, context)
            ends[index] = bool(last) if row.has_begun else None
        if self._is_continuous:
            context.stopping_criteria = [lambda _, end=end: end for end in ends]
            self._pacer.end_round(answers=len(rows) - len(self._held), held=len(self._held))
        return bodies

    def _over_grpc(self, row: BatchRow, response: Answer, context: Context) -> Answer:
        # Without this header `StreamPredictions` ends the worker. The other methods ignore it.
        context.set_response_header(row.index, "ts_stream_next", "false")
        if not row.rewrite:
            return response
        checked = self._within_limit(rewritten := row.rewrite(response))
        return rewritten if checked is rewritten else row.rewrite(checked)

    def _cancel(self, row: BatchRow, error: RequestError) -> None:
        for job in row.jobs if row.is_submitted else ():
            self._dispatcher.cancel(job, error)

    def _count(self, row: BatchRow, status: int) -> None:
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
