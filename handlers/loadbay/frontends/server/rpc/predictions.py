"""TorchServe's `InferenceAPIsService`."""

from typing import Any

import orjson

from loadbay.answer import Answer
from loadbay.api.call import Call, Field
from loadbay.frontends.server.http_request import new_call_id
from loadbay.frontends.server.rpc.definitions import define
from loadbay.frontends.server.rpc.service import Method, Methods, Rpc
from loadbay.frontends.server.site import Site
from loadbay.model import BadRequest

SERVICE = "/org.pytorch.serve.grpc.inference.InferenceAPIsService"
MESSAGES = define(
    {
        "Request": {
            1: "string model_name",
            2: "string model_version",
            3: "map bytes input",
            4: "oneof string sequence_id",
        },
        "Response": {1: "bytes prediction", 2: "oneof string sequence_id", 3: "Status status"},
        "Status": {1: "int32 code", 2: "string message", 3: "repeated Any details"},
        "Any": {1: "string type_url", 2: "bytes value"},
        "ErrorInfo": {1: "string reason"},
        "Health": {1: "string health"},
    }
)


class Predictions:
    def __init__(self, site: Site) -> None:
        self._site = site
        settings = site.pool.supervisor.document.top_level("loadbay", {})
        self._drops_stream_field = settings.get("grpc_streams") is True

    def methods(self) -> Methods:
        return {
            f"{SERVICE}/Ping": Method(self._ping, is_probe=True),
            f"{SERVICE}/Predictions": Method(self._predict),
            f"{SERVICE}/StreamPredictions": Method(self._stream_one, streams=True),
            f"{SERVICE}/StreamPredictions2": Method(self._stream_each, streams=True),
        }

    async def _ping(self, rpc: Rpc) -> Any:
        status = "Unhealthy" if self._site.entry_readiness(rpc.question()).is_error else "Healthy"
        return MESSAGES["Health"](health=orjson.dumps({"status": status}).decode())

    async def _predict(self, rpc: Rpc) -> Any:
        request = await rpc.read(MESSAGES["Request"])
        call = self._call(rpc, request, may_stream=False)
        answer = await rpc.follow(self._site.predict(call, request.model_name, request.model_version))
        return _response(request, answer)

    async def _stream_one(self, rpc: Rpc) -> None:
        await self._stream(rpc, await rpc.read(MESSAGES["Request"]))

    async def _stream_each(self, rpc: Rpc) -> None:
        async for request in rpc.read_each(MESSAGES["Request"]):
            await self._stream(rpc, request)

    async def _stream(self, rpc: Rpc, request: Any) -> None:
        has_parts = False

        async def send(part: Answer) -> None:
            nonlocal has_parts
            has_parts = True
            await rpc.write(_response(request, part))

        call = self._call(rpc, request, may_stream=True)
        last = await rpc.follow(self._site.predict(call, request.model_name, request.model_version), send)
        if last.body or not has_parts:
            await send(last)

    def _call(self, rpc: Rpc, request: Any, *, may_stream: bool) -> Call:
        if len(request.input) > rpc.limits.form_fields:
            raise BadRequest(f"A call may have {rpc.limits.form_fields:,} inputs.")
        fields = {name: Field(request.input[name]) for name in sorted(request.input)}
        if self._drops_stream_field and "stream" in fields:
            may_stream &= fields.pop("stream").content.lower() == b"true"
        headers = dict(rpc.headers)
        if request.sequence_id:
            headers["ts_request_sequence_id"] = request.sequence_id
        call = Call(new_call_id(), "", headers, b"", fields, "grpc")
        call.may_stream = call.wants_tokens = may_stream
        return rpc.own(call)


def _response(request: Any, answer: Answer) -> Any:
    return MESSAGES["Response"](prediction=answer.body, sequence_id=request.sequence_id or None)
