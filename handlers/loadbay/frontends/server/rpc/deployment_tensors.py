"""A deployment's `GRPCInferenceService`, which `ts_open_inference_protocol` turns on."""

from typing import Any

from grpc import StatusCode

from loadbay.frontends.server.deployment.errors import ApiError, error_in
from loadbay.frontends.server.deployment.model_version import ModelVersion
from loadbay.frontends.server.deployment.registry import Registry
from loadbay.frontends.server.http import Refusal
from loadbay.frontends.server.rpc.inference_service import MESSAGES, TORCHSERVES_PACKAGE
from loadbay.frontends.server.rpc.service import Method, Methods, Rpc
from loadbay.frontends.server.rpc.stock_statuses import aborted
from loadbay.frontends.server.rpc.tensor_messages import call_of, fill_response
from loadbay.frontends.server.site import server_metadata


class DeploymentTensors:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def methods(self) -> Methods:
        by_name = {
            "ServerLive": self._yes,
            "ServerReady": self._yes,
            "ModelReady": self._is_model_ready,
            "ServerMetadata": self._server_metadata,
            "ModelMetadata": self._model_metadata,
            "ModelInfer": self._infer,
        }
        service = f"/{TORCHSERVES_PACKAGE}.GRPCInferenceService"
        return {f"{service}/{name}": Method(run) for name, run in by_name.items()}

    async def _yes(self, rpc: Rpc) -> Any:
        return MESSAGES["Flag"](value=True)

    async def _is_model_ready(self, rpc: Rpc) -> Any:
        model = await self._named_model(rpc)
        return MESSAGES["Flag"](value=len(model.host.pids()) >= model.workers)

    async def _server_metadata(self, rpc: Rpc) -> Any:
        return MESSAGES["ServerMetadata"](**server_metadata())

    async def _model_metadata(self, rpc: Rpc) -> Any:
        name = (await self._named_model(rpc)).name
        versions = [one.version for one in self._registry.versions() if one.name == name]
        return MESSAGES["ModelMetadata"](name=name, versions=versions)

    async def _infer(self, rpc: Rpc) -> Any:
        request = await rpc.read(MESSAGES["InferRequest"])
        call = rpc.own(call_of(request, rpc.headers, rpc.limits.request_bytes, as_torchserve=True))
        name, version = request.model_name, request.model_version or None
        try:
            served = self._registry.resolve(name, version).version
            answer = await rpc.last_answer(await self._registry.predict(call, name, version), None)
        except ApiError as refusal:
            raise aborted(refusal, StatusCode.INTERNAL) from None
        if answer.is_error:
            error = error_in(answer)
            raise aborted(error) if error else Refusal(answer)
        response = MESSAGES["InferResponse"](model_name=name, model_version=served, id=request.id)
        fill_response(response, answer, call, as_raw=bool(request.raw_input_contents))
        return response

    async def _named_model(self, rpc: Rpc) -> ModelVersion:
        asked = await rpc.read(MESSAGES["Model"])
        try:
            return self._registry.resolve(asked.name, asked.version or None)
        except ApiError as error:
            raise aborted(error) from None
