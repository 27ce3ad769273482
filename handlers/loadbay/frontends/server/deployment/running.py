"""A deployment's life: it registers its models, serves its ports, and stops when it is told to."""

import asyncio
import logging
import os
import re
import socket
import ssl
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import IO, Any

from loadbay.frontends.server.access_log import open_access_log
from loadbay.frontends.server.deployment.http_ports import Port, url_of
from loadbay.frontends.server.deployment.metrics import DeploymentMetrics
from loadbay.frontends.server.deployment.prediction_routes import PredictionRoutes
from loadbay.frontends.server.deployment.properties import Settings
from loadbay.frontends.server.deployment.registry import Registry
from loadbay.frontends.server.deployment.tokens import Tokens
from loadbay.frontends.server.deployment.workflows import Workflows
from loadbay.frontends.server.http import Routes
from loadbay.frontends.server.limits import Limits
from loadbay.frontends.server.listeners import Listeners
from loadbay.frontends.server.management import ManagementRoutes
from loadbay.frontends.server.server import StopSignals, Tls, import_grpc
from loadbay.host.gpus import VISIBLE, frontend_gpu_count, frontend_names
from loadbay.host.private_folder import private_folder

log = logging.getLogger("loadbay")

_LAST_ANSWERS_SECONDS = 1


def tls_of(settings: Settings) -> Tls | None:
    certificate, key = settings.path("certificate_file"), settings.path("private_key_file")
    return Tls(certificate, key) if settings.uses_tls and certificate and key else None


async def run_deployment(
    settings: Settings,
    sockets: Mapping[str, socket.socket],
    log_file: IO[bytes],
    on_started: Callable[[], None],
) -> None:
    """Until a signal stops it. `sockets` are by API."""
    signals = StopSignals()
    signals.listen()
    _set_variables(settings)
    limits = Limits(settings.number("max_request_size"), settings.number("max_response_size"))
    async with AsyncExitStack() as stack:
        access_log = stack.enter_context(open_access_log(settings.logs))
        tokens = None
        if not settings.flag("disable_token_authorization"):
            tokens = Tokens(Path("key_file.json").absolute(), float(settings.text("token_expiration_min")))
            tokens.issue()
            stack.callback(tokens.remove_file)
            log.info("loadbay: every call needs a key from %s", Path("key_file.json").absolute())
        registry = Registry(stack.enter_context(private_folder()), settings, limits, log_file)
        stack.push_async_callback(registry.stop)
        await registry.start()

        metrics = DeploymentMetrics(registry, access_log)
        await stack.enter_async_context(metrics.running())
        workflows = Workflows(registry, stack.enter_context(private_folder()), limits)
        stack.callback(workflows.close)
        routes: dict[str, Routes] = {
            "inference": workflows.before_inference(PredictionRoutes(registry, limits)),
            "management": workflows.before_management(ManagementRoutes(registry)),
            "metrics": metrics.routes,
        }
        listeners, tls = Listeners(limits), tls_of(settings)
        for listener in dict.fromkeys(sockets.values()):
            apis = {api: routes[api] for api in sockets if sockets[api] is listener}
            address = settings.address(next(iter(apis)))
            for api in apis:
                log.info("loadbay: the %s API is at %s", api, url_of(address, listener))
            context: ssl.SSLContext | None = tls.context() if tls and address.scheme == "https" else None
            port = Port(apis, settings, tokens, limits, registry.metrics, access_log)
            await listeners.serve(listener, port, context)
        await import_grpc()
        from loadbay.frontends.server.rpc.deployment_ports import serve_grpc

        stop_grpc = await serve_grpc(registry, tokens, tls, limits, access_log)
        stack.push_async_callback(stop_grpc, _LAST_ANSWERS_SECONDS)
        log.info("Model server started.")
        on_started()

        await signals.stop.wait()
        log.info("loadbay: stopping, once the requests in hand are answered")
        patience = max((one.tuning.response_timeout for one in registry.versions()), default=1)
        drained = asyncio.gather(listeners.drain(), stop_grpc(patience))
        ends: list[asyncio.Future[Any]] = [drained, asyncio.create_task(signals.hurry.wait())]
        await asyncio.wait(ends, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
    await asyncio.wait([drained], timeout=_LAST_ANSWERS_SECONDS)
    log.info("Model server stopped.")


def _set_variables(settings: Settings) -> None:
    """The workers inherit them."""
    if settings.gpus < frontend_gpu_count():
        names = frontend_names() or list(map(str, range(settings.gpus)))
        os.environ[VISIBLE] = ",".join(names[: settings.gpus])
    hidden = settings.text("blacklist_env_vars")
    for name in [name for name in os.environ if re.fullmatch(hidden, name)]:
        del os.environ[name]
    for key in ("decode_input_request", "ipex_enable", "ipex_gpu_enable"):
        os.environ[f"TS_{key.upper()}"] = settings.text(key)
