"""Listening sockets."""

import ipaddress
import socket

BACKLOG = 2048


def bind(host: str, port: int) -> socket.socket:
    """Raises `OSError`. Connections wait in its backlog until it is served."""
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address[:2], family=family, backlog=BACKLOG)


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback
