"""The Open Inference Protocol's `GRPCInferenceService`, under its own package name and under TorchServe's."""

from functools import partial
from typing import Any

from loadbay.frontends.server.rpc.definitions import define
from loadbay.frontends.server.rpc.service import Method, Methods, Rpc
from loadbay.frontends.server.rpc.tensor_messages import CONTENTS, call_of, fill_response
from loadbay.frontends.server.site import Site, server_metadata

TORCHSERVES_PACKAGE = "org.pytorch.serve.grpc.openinference"
_TENSOR = {1: "string name", 2: "string datatype", 3: "repeated int64 shape"}
_HEAD = {1: "string model_name", 2: "string model_version", 3: "string id", 4: "map Parameter parameters"}
MESSAGES = define(
    {
        "Flag": {1: "bool value"},
        "Model": {1: "string name", 2: "string version"},
        "ServerMetadata": {1: "string name", 2: "string version", 3: "repeated string extensions"},
        "ModelMetadata": {
            1: "string name",
            2: "repeated string versions",
            3: "string platform",
            4: "repeated Tensor inputs",
            5: "repeated Tensor outputs",
        },
        "Parameter": {
            1: "oneof bool bool_param",
            2: "oneof int64 int64_param",
            3: "oneof string string_param",
            4: "oneof double double_param",
            5: "oneof uint64 uint64_param",
        },
        "Contents": CONTENTS,
        "Tensor": {**_TENSOR, 4: "map Parameter parameters", 5: "Contents contents"},
        "WantedOutput": {1: "string name", 2: "map Parameter parameters"},
        "InferRequest": {
            **_HEAD,
            5: "repeated Tensor inputs",
            6: "repeated WantedOutput outputs",
            7: "repeated bytes raw_input_contents",
        },
        "InferResponse": {**_HEAD, 5: "repeated Tensor outputs", 6: "repeated bytes raw_output_contents"},
    }
)


class InferenceService:
    def __init__(self, site: Site) -> None:
        self._site = site

    def methods(self) -> Methods:
        methods: dict[str, Method] = {}
        for package in ("inference", TORCHSERVES_PACKAGE):
            by_name = {
                "ServerLive": Method(self._is_live, is_probe=True),
                "ServerReady": Method(self._is_ready, is_probe=True),
                "ModelReady": Method(self._is_model_ready, is_probe=True),
                "ServerMetadata": Method(self._server_metadata),
                "ModelMetadata": Method(self._model_metadata),
                "ModelInfer": Method(partial(self._infer, as_torchserve=package == TORCHSERVES_PACKAGE)),
            }
            methods |= {f"/{package}.GRPCInferenceService/{name}": one for name, one in by_name.items()}
        return methods

    async def _is_live(self, rpc: Rpc) -> Any:
        return MESSAGES["Flag"](value=True)

    async def _is_ready(self, rpc: Rpc) -> Any:
        return MESSAGES["Flag"](value=not self._site.entry_readiness(rpc.question()).is_error)

    async def _is_model_ready(self, rpc: Rpc) -> Any:
        model = await rpc.read(MESSAGES["Model"])
        readiness = self._site.readiness(rpc.question(), model.name, model.version)
        return MESSAGES["Flag"](value=not readiness.is_error)

    async def _server_metadata(self, rpc: Rpc) -> Any:
        return MESSAGES["ServerMetadata"](**server_metadata())

    async def _model_metadata(self, rpc: Rpc) -> Any:
        model = await rpc.read(MESSAGES["Model"])
        metadata = self._site.metadata(rpc.question(), model.name, model.version)
        return MESSAGES["ModelMetadata"](**metadata)

    async def _infer(self, rpc: Rpc, *, as_torchserve: bool) -> Any:
        request = await rpc.read(MESSAGES["InferRequest"])
        call = call_of(request, rpc.headers, rpc.limits.request_bytes, as_torchserve=as_torchserve)
        answer = await rpc.follow(
            self._site.predict(rpc.own(call), request.model_name, request.model_version)
        )
        response = MESSAGES["InferResponse"](
            model_name=answer.headers.get("X-Model", request.model_name),
            model_version=request.model_version or self._site.pool.served.version,
            id=request.id,
        )
        fill_response(response, answer, call, as_raw=bool(request.raw_input_contents))
        return response
