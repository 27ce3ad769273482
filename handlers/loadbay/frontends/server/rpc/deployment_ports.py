"""A deployment's two gRPC ports."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from grpc import StatusCode

from loadbay.frontends.server.access_log import AccessLog
from loadbay.frontends.server.deployment.errors import ApiError
from loadbay.frontends.server.deployment.registry import Registry
from loadbay.frontends.server.deployment.tokens import Tokens
from loadbay.frontends.server.http_request import HttpRequest
from loadbay.frontends.server.limits import Limits
from loadbay.frontends.server.rpc.deployment_predictions import DeploymentPredictions
from loadbay.frontends.server.rpc.deployment_tensors import DeploymentTensors
from loadbay.frontends.server.rpc.management_service import ManagementService
from loadbay.frontends.server.rpc.port import GrpcPort
from loadbay.frontends.server.rpc.service import Aborted
from loadbay.frontends.server.server import Tls

log = logging.getLogger("loadbay")


async def serve_grpc(
    registry: Registry, tokens: Tokens | None, tls: Tls | None, limits: Limits, access_log: AccessLog
) -> Callable[[float], Awaitable[None]]:
    """Gives a function that stops both, and gives their calls so many seconds. Raises `OSError`."""
    settings, ports = registry.settings, list[GrpcPort]()
    services = {
        "inference": DeploymentPredictions(registry).methods(),
        "management": ManagementService(registry).methods(),
    }
    if settings.flag("ts_open_inference_protocol"):
        services["inference"] = {**services["inference"], **DeploymentTensors(registry).methods()}
    pair = None
    if tls and settings.flag("enable_grpc_ssl"):
        pair = tls.key.read_bytes(), tls.certificate.read_bytes()

    async def stop(seconds: float) -> None:
        await asyncio.gather(*(port.stop(seconds) for port in ports))

    try:
        for api, methods in services.items():
            host, number = settings.text(f"grpc_{api}_address"), settings.number(f"grpc_{api}_port")
            host = f"[{host.strip('[]')}]" if ":" in host else host
            if number > 65535:
                raise OSError(f"`grpc_{api}_port` is {number}, and the highest port is 65535.")
            port = GrpcPort(methods, partial(_require_key, tokens, api), limits, access_log)
            number = await port.serve(f"{host}:{number}", pair)
            ports.append(port)
            log.info("loadbay: the gRPC %s API is at %s:%d", api, host, number)
    except OSError:
        await stop(0)
        raise
    return stop


def _require_key(tokens: Tokens | None, api: str, request: HttpRequest) -> None:
    try:
        if tokens:
            tokens.require(api, request)
    except ApiError as error:
        raise Aborted(StatusCode.PERMISSION_DENIED, error.message, error.status) from None
