"""The frontend's life: it starts the workers, serves its ports, and stops when it is told to."""

import asyncio
import ipaddress
import logging
import signal
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from loadbay.frontends.server.access import Access
from loadbay.frontends.server.http import Application, Routes
from loadbay.frontends.server.inference import InferenceRoutes
from loadbay.frontends.server.keys import Keys
from loadbay.frontends.server.limits import Limits
from loadbay.frontends.server.management import ManagementRoutes
from loadbay.frontends.server.messages import Served
from loadbay.frontends.server.pool import Pool
from loadbay.frontends.server.prometheus import MetricsRoutes
from loadbay.frontends.server.site import Site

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

    def url(self, listener: socket.socket) -> str:
        host, port = listener.getsockname()[:2]
        return f"{'https' if self.tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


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
    limits = options.limits
    site = Site(Pool(served, limits, options.log_file))
    await site.pool.start()
    try:
        await asyncio.sleep(0)  # The workers import torch while this process imports its own libraries.
        from loadbay.frontends.server.listeners import Listeners

        listeners, access = (
            Listeners(limits),
            Access(options.keys, is_loopback=is_loopback(options.inference)),
        )
        tls = options.tls.context() if options.tls else None
        apis: list[tuple[str, socket.socket, Routes]] = [
            ("inference", options.inference, InferenceRoutes(site, access, limits)),
            ("management", options.management, ManagementRoutes(site)),
            ("metrics", options.metrics, MetricsRoutes(site)),
        ]
        for name, listener, routes in apis:
            log.info("loadbay: the %s API is at %s", name, options.url(listener))
            await listeners.serve(listener, Application(access.guard, routes, limits), tls)
        yield site
        log.info("loadbay: stopping, once the requests in hand are answered")
        drained = asyncio.create_task(listeners.drain())
        await asyncio.wait(
            [drained, asyncio.create_task(hurry.wait())],
            timeout=site.pool.supervisor.deployment.response_timeout,
            return_when=asyncio.FIRST_COMPLETED,
        )
    finally:
        await site.pool.stop()
    await asyncio.wait([drained], timeout=_LAST_ANSWERS_SECONDS)
