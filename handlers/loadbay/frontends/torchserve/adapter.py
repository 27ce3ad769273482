"""Takes TorchServe's batches to the engine, and its events back."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus
from http.client import responses as PHRASES
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

from ts.context import Context
from ts.handler_utils.utils import send_intermediate_predict_response
from ts.utils.util import PredictionException

from loadbay.answer import Answer, joined
from loadbay.api.call import REQUEST_ID, Call, Done, Part
from loadbay.api.responses import within_limit
from loadbay.engine.engine import Engine
from loadbay.failures.request_errors import InferenceFailure, InferenceTimeout
from loadbay.frontends.torchserve.grpc_calls import GrpcCalls
from loadbay.frontends.torchserve.pacing import Pacer
from loadbay.frontends.torchserve.rounds import RoundWatch
from loadbay.frontends.torchserve.rows import BatchRow, Transport, read_row
from loadbay.frontends.torchserve.slots import admit

_TOKEN_SECONDS = 0.03  # Tokens are gathered for this long, since a round costs milliseconds.
# An exception fails every request that the frontend holds, so the others get this long to finish first.
_GRACE_SECONDS = 1


class Adapter:
    def __init__(self, engine: Engine, watch: RoundWatch) -> None:
        self._engine, self._watch, self._is_continuous = engine, watch, watch.is_continuous
        self._grpc = GrpcCalls(engine.config, engine.options.name, engine.options.version)
        self._timeouts, self._max_bytes = engine.options.timeouts, engine.options.max_response_bytes
        self._slots = engine.config.deployment.batch_size
        self._rows: dict[str, BatchRow] = {}
        """Those that have not had their last answer."""
        self._events: SimpleQueue[Part | Done] = SimpleQueue()
        self._pacer = Pacer()

    @property
    def is_idle(self) -> bool:
        return not self._rows

    def __call__(self, batch: Sequence[Mapping[str, Any]], context: Context) -> list[bytes]:
        """The body of each row's response, or its next part. Statuses and headers are set on the context."""
        began, may_hold = time.monotonic(), self._watch.may_hold
        rows = self._read(batch, context, began, may_stream=may_hold or not self._is_continuous)
        self._submit(rows, began, may_hold)
        may_raise = self._grpc.may_raise(rows, len(batch))
        if may_hold or (self._is_continuous and not rows):
            self._wait_for_any(rows)
        else:
            self._wait_for_all(rows, context, began, may_raise)
        holds_errors = may_hold and self._exception_can_wait(rows)
        if may_raise and not holds_errors and any(row.needs_exception for row in rows):
            self._fail_batch(rows)
        return self._respond(rows, len(batch), context, holds_errors=holds_errors)

    def _read(
        self, batch: Sequence[Mapping[str, Any]], context: Context, now: float, *, may_stream: bool
    ) -> list[BatchRow]:
        """Requests that were held come again, and new ones are routed."""
        held, self._rows = self._rows, {}
        arrivals = 0
        for index, fields in enumerate(batch):
            request_id = context.get_request_id(index)
            row = held.pop(request_id, None)
            if not row:
                call, transport = read_row(fields, context.get_all_request_header(index), request_id)
                if not self._grpc.may_answer(request_id, transport) or self._watch.is_repeat(call):
                    del context.request_ids[index]
                    continue
                row = self._accept(call, transport, now, may_stream)
                arrivals += 1
            row.index, self._rows[request_id] = index, row
        # The frontend's only sign that a client has gone is that its request is missing from the batch.
        for request_id in held:
            self._engine.cancel(request_id)
        self._pacer.begin_round(arrivals)
        return list(self._rows.values())

    def _accept(self, call: Call, transport: Transport, now: float, may_stream: bool) -> BatchRow:
        if transport != "http":
            call = self._grpc.without_stream_field(call)
        call.may_stream = may_stream and (transport == "http" or call.wants_tokens)
        model = self._engine.accept(call, self._events.put)
        return BatchRow(call.id, transport, now, model, self._grpc.rewrite(call, model))

    def _submit(self, rows: Sequence[BatchRow], now: float, may_hold: bool) -> None:
        if may_hold:
            self._collect(0)
            admitted = admit(rows, self._slots, now, self._has_max_queue, self._engine.cancel)
        else:
            admitted = [row for row in rows if not row.is_submitted]
        for row in admitted:
            row.is_submitted = True
        self._engine.run([row.id for row in admitted])

    def _has_max_queue(self, model: str) -> bool:
        spec = self._engine.models[model].spec
        return bool(spec and spec.max_queue)

    def _collect(self, seconds: float) -> None:
        """Note the events that have come, and wait this long for the first."""
        with suppress(Empty):
            self._note(self._events.get(timeout=seconds) if seconds > 0 else self._events.get_nowait())
            while not self._events.empty():
                self._note(self._events.get())

    def _note(self, event: Part | Done) -> None:
        if not (row := self._rows.get(event.id)):
            return
        if isinstance(event, Done):
            row.done, row.ended = event, time.monotonic()
        elif event.answer.body or row.opening:
            row.parts.append(event.answer)
        else:
            row.opening = event.answer

    def _wait_for_any(self, rows: Sequence[BatchRow]) -> None:
        """Under `continuousBatching`, the frontend keeps what is left unanswered, and sends it again."""
        began, longest = time.monotonic(), self._pacer.seconds_to_wait()
        # An error that waits for the others to finish is no reason to end the round.
        awaited = [row for row in rows if not row.needs_exception] or rows
        self._collect(0)
        while not any(row.done for row in awaited):
            if streams := [row for row in rows if row.parts]:
                longest = min(longest, _TOKEN_SECONDS if all(row.has_begun for row in streams) else 0)
            left = began + longest - time.monotonic()
            if left <= 0:
                return
            self._collect(left)

    def _wait_for_all(
        self, rows: Sequence[BatchRow], context: Context, began: float, may_raise: bool
    ) -> None:
        """Finish the batch before `responseTimeout`. A stream may outlast it while its parts are sent."""
        spoke = began
        while not (all(row.done for row in rows) or (may_raise and any(row.needs_exception for row in rows))):
            self._collect(self._timeouts.batch / 50)
            now = time.monotonic()
            is_overdue, is_silent = now > began + self._timeouts.batch, now > spoke + self._timeouts.batch / 2
            for row in [row for row in rows if not row.done]:
                can_outlast = row.opening or row.has_begun
                if is_overdue and not can_outlast:
                    message = f"{row.model} was not done before `responseTimeout`."
                    self._engine.cancel(row.id, InferenceTimeout(message))
                elif row.parts or (is_silent and can_outlast):
                    # An empty part keeps the frontend from ending a silent worker.
                    _send_part(self._take_parts(row), row.index, context)
                    spoke = now

    def _take_parts(self, row: BatchRow) -> Answer:
        """As many as the frontend takes at once."""
        taken: list[Answer] = []
        size = 0
        for part in row.parts:
            if taken and size + len(part.body) > self._max_bytes:
                break
            taken.append(part)
            size += len(part.body)
        del row.parts[: len(taken)]
        self._engine.acknowledge(row.id, size)
        row.has_begun = True
        return joined(taken, row.opening or Answer(b""))

    def _exception_can_wait(self, rows: Sequence[BatchRow]) -> bool:
        failed_at = [row.ended for row in rows if row.needs_exception]
        if len(failed_at) in (0, len(rows)) or len(rows) >= self._slots:
            return False
        return time.monotonic() < min(failed_at) + _GRACE_SECONDS

    def _fail_batch(self, rows: Sequence[BatchRow]) -> NoReturn:
        """The frontend breaks each stream's connection, and gives every other client the same error."""
        errors = [row.done.answer for row in rows if row.done and row.needs_exception]
        error, collateral = errors[0], InferenceFailure("Its batch has failed.")
        collateral.status = int(HTTPStatus.SERVICE_UNAVAILABLE)
        self._rows = {}
        for row in rows:
            self._engine.cancel(row.id, collateral)
        if len(errors) == len(rows) and len({(one.status, one.body) for one in errors}) == 1:
            raise PredictionException(error.body.decode(errors="replace"), error.status)
        # An error may quote its request, which the others must not see.
        raise PredictionException(
            f"This request or another in its batch failed with status {error.status}. For a gRPC call or a "
            "stream, TorchServe can only report that to the whole batch. Send the request again.",
            collateral.status,
        )

    def _respond(
        self, rows: Sequence[BatchRow], size: int, context: Context, *, holds_errors: bool
    ) -> list[bytes]:
        bodies = [b""] * size
        ends: list[bool | None] = [None] * size
        """False if more will follow, True for a last part, and None for a whole response."""
        for row in rows:
            response = self._next_response(row, context, holds_errors)
            if not response:
                del context.request_ids[row.index]
                continue
            if row.transport != "http":
                response = self._over_grpc(row, response, context)
            elif row.has_begun and not self._is_continuous:
                # Without `continuousBatching`, the frontend ends such a response with its own last part.
                _send_part(response, row.index, context)
                response = replace(response, body=b"")
            bodies[row.index] = _describe(response, row.index, context)
            ends[row.index] = row.id not in self._rows if row.has_begun else None
        if self._is_continuous:
            context.stopping_criteria = [lambda _, end=end: end for end in ends]
            self._pacer.end_round(answers=len(rows) - len(self._rows), held=len(self._rows))
        return bodies

    def _next_response(self, row: BatchRow, context: Context, holds_errors: bool) -> Answer | None:
        """The row's last answer, or else its next part, if it has one."""
        if not row.done:
            return self._take_parts(row) if row.parts else None
        if holds_errors and row.needs_exception:
            return None
        while row.parts and len(row.last(row.done).body) > self._max_bytes:
            if self._is_continuous:
                return self._take_parts(row)
            _send_part(self._take_parts(row), row.index, context)
        del self._rows[row.id]
        return row.last(row.done)

    def _over_grpc(self, row: BatchRow, response: Answer, context: Context) -> Answer:
        # Without this header `StreamPredictions` ends the worker. The other methods ignore it.
        context.set_response_header(row.index, "ts_stream_next", "false")
        if not row.rewrite:
            return response
        rewritten = row.rewrite(response)
        checked = within_limit(rewritten, self._max_bytes)
        return rewritten if checked is rewritten else row.rewrite(checked)


def _send_part(part: Answer, index: int, context: Context) -> None:
    ids = {index: context.get_request_id(index)}
    send_intermediate_predict_response({index: _describe(part, index, context)}, ids, "", 200, context)


def _describe(response: Answer, index: int, context: Context) -> bytes:
    context.set_response_status(response.status, response.phrase or PHRASES.get(response.status, ""), index)
    if response.media_type:
        context.set_response_content_type(index, response.media_type)
    for name, value in response.headers.items():
        if name != REQUEST_ID:
            context.set_response_header(index, name, value)
        elif value != context.get_request_id(index):
            # The frontend overwrites X-Request-ID with the id that it has made itself.
            context.set_response_header(index, "X-Client-Request-ID", value)
    return response.body
