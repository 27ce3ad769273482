"""TorchServe's `InferenceAPIsService` for a deployment, whose calls name a registered model."""

import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from grpc import StatusCode

from loadbay.answer import Answer
from loadbay.api.call import Call, Field
from loadbay.frontends.server.deployment.errors import ApiError, bad_request, error_in, indented
from loadbay.frontends.server.deployment.registry import Registry
from loadbay.frontends.server.http_request import new_call_id
from loadbay.frontends.server.rpc.predictions import MESSAGES, SERVICE
from loadbay.frontends.server.rpc.service import Aborted, Method, Methods, Rpc
from loadbay.frontends.server.rpc.stock_statuses import aborted

_ID, _START, _END = (f"ts_request_sequence_{part}" for part in ("id", "start", "end"))


class DeploymentPredictions:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def methods(self) -> Methods:
        return {
            f"{SERVICE}/Ping": Method(self._ping),
            f"{SERVICE}/Predictions": Method(self._predict),
            f"{SERVICE}/StreamPredictions": Method(self._stream_one, streams=True),
            f"{SERVICE}/StreamPredictions2": Method(self._stream_each, streams=True),
        }

    async def _ping(self, rpc: Rpc) -> Any:
        status = "Healthy" if self._registry.is_healthy() else "Unhealthy"
        return MESSAGES["Health"](health=indented({"status": status}).body.decode().rstrip())

    async def _predict(self, rpc: Rpc) -> Any:
        request = await rpc.read(MESSAGES["Request"])
        return _response(request, await self._answer(rpc, request))

    async def _stream_one(self, rpc: Rpc) -> None:
        await self._stream(rpc, await rpc.read(MESSAGES["Request"]))

    async def _stream_each(self, rpc: Rpc) -> None:
        """An error is a message with a `status`, and the stream goes on."""
        async for request in rpc.read_each(MESSAGES["Request"]):
            try:
                if not request.sequence_id and not _is_set(request, _START):
                    raise aborted(bad_request("Parameter sequenceId is required."), StatusCode.INTERNAL)
                request.sequence_id = request.sequence_id or f"ts-seq-{uuid.uuid4()}"
                await self._stream(rpc, request)
            except Aborted as error:
                await rpc.write(_error_response(request, error))

    async def _stream(self, rpc: Rpc, request: Any) -> None:
        send = partial(_send, rpc, request)
        await send(await self._answer(rpc, request, send))

    async def _answer(
        self, rpc: Rpc, request: Any, on_part: Callable[[Answer], Awaitable[None]] | None = None
    ) -> Answer:
        """Raises `Aborted`."""
        try:
            call = _call(rpc, request, may_stream=bool(on_part))
            result = await self._registry.predict(call, request.model_name, request.model_version or None)
        except ApiError as refusal:  # An unknown model too is INTERNAL under TorchServe.
            raise aborted(refusal, StatusCode.INTERNAL) from None
        answer = await rpc.last_answer(result, on_part)
        if error := error_in(answer):
            raise aborted(error, StatusCode.INTERNAL if error.type == "ServiceUnavailableException" else None)
        return answer


def _call(rpc: Rpc, request: Any, *, may_stream: bool) -> Call:
    if not request.model_name:
        raise bad_request("Parameter model_name is required.")
    if len(request.input) > rpc.limits.form_fields:
        raise bad_request(f"A call may have {rpc.limits.form_fields:,} inputs.")
    headers = dict(rpc.headers)
    if request.sequence_id:
        headers[_ID] = request.sequence_id
        headers |= {flag: "true" for flag in (_START, _END) if _is_set(request, flag)}
    fields = {name: Field(request.input[name]) for name in sorted(request.input)}
    call = Call(new_call_id(), "", headers, b"", fields, "grpc")
    call.may_stream = call.wants_tokens = may_stream
    return rpc.own(call)


def _is_set(request: Any, flag: str) -> bool:
    return flag in request.input and request.input[flag].lower() == b"true"


async def _send(rpc: Rpc, request: Any, answer: Answer) -> None:
    await rpc.write(_response(request, answer))


def _response(request: Any, answer: Answer) -> Any:
    return MESSAGES["Response"](prediction=answer.body, sequence_id=request.sequence_id or None)


def _error_response(request: Any, error: Aborted) -> Any:
    message, _, reason = error.details.rpartition("\n")
    info = MESSAGES["ErrorInfo"](reason=reason).SerializeToString()
    details = [{"type_url": "type.googleapis.com/google.rpc.ErrorInfo", "value": info}]
    status = {"code": error.status.value[0], "message": message, "details": details}
    return MESSAGES["Response"](status=status, sequence_id=request.sequence_id or None)
