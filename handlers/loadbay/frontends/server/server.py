"""The frontend's life: it starts the workers, serves its ports, and stops when it is told to."""

import asyncio
import logging
import os
import signal
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from loadbay.frontends.server.access import Access
from loadbay.frontends.server.access_log import AccessLog
from loadbay.frontends.server.frontend_metrics import FrontendMetrics
from loadbay.frontends.server.http import Application
from loadbay.frontends.server.inference import InferenceApplication, InferenceRoutes
from loadbay.frontends.server.keys import Keys
from loadbay.frontends.server.limits import Limits
from loadbay.frontends.server.messages import Served
from loadbay.frontends.server.pool import Pool
from loadbay.frontends.server.prometheus import MetricsRoutes
from loadbay.frontends.server.site import Site
from loadbay.frontends.server.sockets import is_loopback

if TYPE_CHECKING:
    from loadbay.frontends.server.rpc.port import GrpcPort

log = logging.getLogger("loadbay")

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LAST_ANSWERS_SECONDS = 1


@dataclass(frozen=True)
class Tls:
    certificate: Path
    key: Path

    def context(self) -> ssl.SSLContext:
        """Raises `OSError`."""
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(self.certificate, self.key, password=b"")
        return context


@dataclass(frozen=True)
class ServerOptions:
    inference: socket.socket
    management: socket.socket
    metrics: socket.socket
    log_file: IO[bytes]
    grpc_port: int = 0
    keys: Keys = field(default_factory=Keys)
    tls: Tls | None = None
    limits: Limits = field(default_factory=Limits)
    access_log: AccessLog = field(default_factory=AccessLog)

    def url(self, listener: socket.socket) -> str:
        return f"{'https' if self.tls else 'http'}://{_address(*listener.getsockname()[:2])}"


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class StopSignals:
    """The first asks the server to finish its requests and stop. A second gives them up."""

    def __init__(self) -> None:
        self.stop, self.hurry = asyncio.Event(), asyncio.Event()

    def listen(self) -> None:
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # What `nohup` ignores stays ignored.
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal)

    def _on_signal(self) -> None:
        (self.hurry if self.stop.is_set() else self.stop).set()


@asynccontextmanager
async def serving(served: Served, options: ServerOptions, hurry: asyncio.Event) -> AsyncIterator[Site]:
    """At the block's end, the requests in hand get `responseTimeout` to finish, or until `hurry` is set."""
    _check_grpc_port(options)
    limits, grpc_port = options.limits, None
    metrics = FrontendMetrics()
    site = Site(Pool(served, limits, options.log_file), metrics)
    await site.pool.start()
    following_keys = asyncio.create_task(options.keys.follow())
    try:
        await asyncio.sleep(0)  # The workers import torch while this process imports its own libraries.
        from loadbay.frontends.server.listeners import Listeners
        from loadbay.frontends.server.managed_site import manage_site

        listeners = Listeners(limits)
        access = Access(options.keys, is_loopback=is_loopback(options.inference))
        tls = options.tls.context() if options.tls else None
        guard, access_log = access.guard, options.access_log
        inference = InferenceApplication(guard, InferenceRoutes(site, access, limits), limits, access_log)
        management = Application(guard, partial(manage_site, site), limits, access_log)
        scraping = MetricsRoutes(lambda: [site], metrics.scraped, site.pool.custom_metrics, access_log)
        for name, listener, application in [
            ("inference", options.inference, inference),
            ("management", options.management, management),
            ("metrics", options.metrics, Application(guard, scraping, limits, access_log)),
        ]:
            log.info("loadbay: the %s API is at %s", name, options.url(listener))
            await listeners.serve(listener, application, tls)
        grpc_port = await _serve_grpc(site, access, options)
        yield site
        log.info("loadbay: stopping, once the requests in hand are answered")
        patience = site.pool.supervisor.deployment.response_timeout
        # gRPC waits longer, so that the calls that the pool gives up still get its error.
        drained = asyncio.gather(listeners.drain(), grpc_port.stop(patience + _LAST_ANSWERS_SECONDS))
        ends: list[asyncio.Future[Any]] = [drained, asyncio.create_task(hurry.wait())]
        await asyncio.wait(ends, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
    finally:
        following_keys.cancel()
        await site.pool.stop()
        if grpc_port:
            await grpc_port.stop(_LAST_ANSWERS_SECONDS)
    await asyncio.wait([drained], timeout=_LAST_ANSWERS_SECONDS)


def _check_grpc_port(options: ServerOptions) -> None:
    """Before any worker starts. gRPC binds the port itself, and does not say why it cannot."""
    address = options.inference.getsockname()[0], options.grpc_port
    try:
        socket.create_server(address, family=options.inference.family).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise OSError(
            f"Port {options.grpc_port} cannot be used: {reason}. Free it, or choose another with --grpc-port."
        ) from None


async def import_grpc() -> None:
    # A worker is started with fork and exec, so gRPC need not prepare for a fork. `os.environ`, which the
    # workers inherit, stays as it is.
    os.putenv("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.putenv("GRPC_VERBOSITY", os.environ.get("GRPC_VERBOSITY", "ERROR"))
    await asyncio.to_thread(import_module, "loadbay.frontends.server.rpc.port")  # HTTP answers meanwhile.


async def _serve_grpc(site: Site, access: Access, options: ServerOptions) -> "GrpcPort":
    await import_grpc()
    from loadbay.frontends.server.rpc.inference_service import InferenceService
    from loadbay.frontends.server.rpc.port import GrpcPort
    from loadbay.frontends.server.rpc.predictions import Predictions

    methods = {**InferenceService(site).methods(), **Predictions(site).methods()}
    grpc_port = GrpcPort(methods, access.guard, options.limits, options.access_log)
    host = options.inference.getsockname()[0]
    tls = (options.tls.key.read_bytes(), options.tls.certificate.read_bytes()) if options.tls else None
    number = await grpc_port.serve(_address(host, options.grpc_port), tls)
    log.info("loadbay: the gRPC API is at %s", _address(host, number))
    return grpc_port
