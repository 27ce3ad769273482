"""TorchServe's `ManagementAPIsService`. A field that is 0 or empty counts as not given."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from loadbay.frontends.server.deployment.errors import ApiError, bad_request, indented
from loadbay.frontends.server.deployment.registration import Registration
from loadbay.frontends.server.management import Managed
from loadbay.frontends.server.rpc.definitions import define
from loadbay.frontends.server.rpc.service import Method, Methods, Rpc
from loadbay.frontends.server.rpc.stock_statuses import aborted

_SERVICE = "/org.pytorch.serve.grpc.management.ManagementAPIsService"
_MODEL = {1: "string model_name", 2: "string model_version"}
_MESSAGES = define(
    {
        "Response": {1: "string msg"},
        "DescribeModel": {**_MODEL, 3: "bool customized"},
        "ListModels": {1: "int32 limit", 2: "int32 next_page_token"},
        "RegisterModel": {
            1: "int32 batch_size",
            2: "string handler",
            3: "int32 initial_workers",
            4: "int32 max_batch_delay",
            5: "string model_name",
            6: "int32 response_timeout",
            7: "string runtime",
            8: "bool synchronous",
            9: "string url",
            10: "bool s3_sse_kms",
            11: "int32 startup_timeout",
        },
        "ScaleWorker": {**_MODEL, 3: "int32 max_worker", 4: "int32 min_worker", 6: "bool synchronous"},
        "SetDefault": _MODEL,
        "UnregisterModel": _MODEL,
    }
)


class ManagementService:
    def __init__(self, models: Managed) -> None:
        self._models = models

    def methods(self) -> Methods:
        actions = {
            "DescribeModel": self._describe,
            "ListModels": self._list,
            "RegisterModel": self._register,
            "ScaleWorker": self._scale,
            "SetDefault": self._set_default,
            "UnregisterModel": self._unregister,
        }
        return {f"{_SERVICE}/{name}": Method(partial(_run, name, one)) for name, one in actions.items()}

    async def _describe(self, asked: Any) -> str:
        name, version = asked.model_name, asked.model_version or None
        return _json(await self._models.describe(name, version, customized=asked.customized))

    async def _list(self, asked: Any) -> str:
        return _json(await self._models.list_models(asked.limit, asked.next_page_token))

    async def _register(self, asked: Any) -> str:
        self._require_model_api()
        given = {
            field.name: value for field, value in asked.ListFields() if isinstance(value, str) or value > 0
        }
        return (await self._models.register(Registration(**{"synchronous": False, **given}))).message

    async def _scale(self, asked: Any) -> str:
        least, version = max(1, asked.min_worker), asked.model_version or None
        most = asked.max_worker if asked.max_worker > 0 else least
        status = await self._models.scale(
            asked.model_name, version, least, most, synchronous=asked.synchronous
        )
        return status.message

    async def _set_default(self, asked: Any) -> str:
        return (await self._models.set_default(asked.model_name, asked.model_version)).message

    async def _unregister(self, asked: Any) -> str:
        self._require_model_api()
        if not asked.model_name:
            raise bad_request("Parameter model_name is required.")
        return (await self._models.unregister(asked.model_name, asked.model_version or None)).message

    def _require_model_api(self) -> None:
        try:
            self._models.require_model_api()
        except ApiError:
            raise ApiError(403, "ModelException", "Model API disabled") from None


async def _run(method: str, action: Callable[[Any], Awaitable[str]], rpc: Rpc) -> Any:
    try:
        return _MESSAGES["Response"](msg=await action(await rpc.read(_MESSAGES[method])))
    except ApiError as error:
        raise aborted(error) from None


def _json(data: Any) -> str:
    return indented(data).body.decode().rstrip()
