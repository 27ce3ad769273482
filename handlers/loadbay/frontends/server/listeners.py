"""The HTTP ports."""

import asyncio
import resource
import socket
import ssl
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import uvicorn
from uvicorn.server import ServerState

from loadbay.frontends.server.connections import Connection, enforce_deadlines
from loadbay.frontends.server.http import Application
from loadbay.frontends.server.limits import Limits
from loadbay.frontends.server.sockets import BACKLOG


class Listeners:
    def __init__(self, limits: Limits) -> None:
        self._limits, self._state = limits, ServerState()
        self._servers: list[asyncio.Server] = []
        self._deadlines: asyncio.Task[None] | None = None

    async def serve(self, listener: socket.socket, app: Application, tls: ssl.SSLContext | None) -> None:
        most = self._limits.connections
        limits = replace(self._limits, connections=min(most, _allow_descriptors(most)))
        config = uvicorn.Config(
            app,
            interface="asgi3",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=limits.idle_seconds,
        )
        connect = partial(
            Connection, limits, app.access_log, config=config, server_state=self._state, app_state={}
        )
        # An idle client does not answer TLS's goodbye, and would hold up the server's stop for 30 s.
        timeouts: Any = (
            {"ssl_handshake_timeout": limits.read_seconds, "ssl_shutdown_timeout": 2} if tls else {}
        )
        self._servers.append(
            await asyncio.get_running_loop().create_server(
                connect, sock=listener, ssl=tls, backlog=BACKLOG, **timeouts
            )
        )
        if not self._deadlines:
            self._deadlines = asyncio.create_task(enforce_deadlines(self._state.connections, limits))

    async def drain(self) -> None:
        """Take no more requests, and wait for those in hand."""
        for server in self._servers:
            server.close()
        for connection in list(self._state.connections):
            connection.shutdown()
        while self._state.connections:
            await asyncio.sleep(0.02)


def _allow_descriptors(connections: int) -> int:
    """Gives how many connections leave enough for the workers, the logs and the state files."""
    spare = 256
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, connections + spare)), hard))
    return max(spare // 4, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - spare)
