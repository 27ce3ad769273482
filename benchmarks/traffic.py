"""A closed-loop HTTP client. It shares the cores, so it sends prepared bytes and parses next to nothing."""

import re
import selectors
import socket
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from random import Random
from threading import Event

from loadbay.cli.ports import LOOPBACK

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_PATIENCE = 120


class Refused(Exception):
    """An answer other than 200."""


@dataclass
class Traffic:
    seconds: float = 0
    latencies: list[float] = field(default_factory=list)
    bodies: dict[int, set[bytes]] = field(default_factory=lambda: defaultdict(set))  # by request


def post(path: str, content_type: str, body: bytes, headers: dict[str, str] | None = None) -> bytes:
    head = f"POST {path} HTTP/1.1\r\nHost: {LOOPBACK}\r\nContent-Type: {content_type}\r\n"
    head += "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def drive(
    port: int,
    requests: list[bytes],
    clients: int,
    seconds: float,
    pause: float = 0,
    stop: Event | None = None,
) -> Traffic:
    """Deal out `requests` in shuffled passes until the time is up or `stop` is set, then finish the pass.

    Whole passes give every contender the same mix, however unequal the requests' costs.
    A single client may wait up to `pause` seconds, at random, before each request.
    """
    traffic, started = Traffic(), time.perf_counter()
    order, pauses = _passes(len(requests), started + seconds, stop or Event()), Random(1)
    with ExitStack() as stack:
        waiting = stack.enter_context(selectors.DefaultSelector())

        def send(key):
            if (index := next(order, None)) is None:
                waiting.unregister(key.fileobj)
            else:
                if pause:
                    time.sleep(pauses.uniform(0, pause))
                key.data[:] = index, time.perf_counter(), b""
                key.fileobj.sendall(requests[index])

        for _ in range(clients):
            connection = stack.enter_context(socket.create_connection((LOOPBACK, port)))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            send(waiting.register(connection, selectors.EVENT_READ, []))
        while waiting.get_map():
            if not (events := waiting.select(_PATIENCE)):
                raise TimeoutError(f"No answer in {_PATIENCE} s.")
            for key, _ in events:
                if not (piece := key.fileobj.recv(1 << 16)):
                    raise ConnectionError("The server closed a connection.")
                key.data[2] += piece
                index, sent, received = key.data
                if (body := _body(received)) is not None:
                    traffic.latencies.append(time.perf_counter() - sent)
                    traffic.bodies[index].add(body)
                    send(key)
    traffic.seconds = time.perf_counter() - started
    return traffic


def _passes(count: int, deadline: float, stop: Event):
    random = Random(0)
    while True:
        yield from random.sample(range(count), count)
        if time.perf_counter() >= deadline or stop.is_set():
            return


def _body(received: bytes) -> bytes | None:
    """None until the response is whole."""
    head, ended, body = received.partition(b"\r\n\r\n")
    if not ended or len(body) < int(_LENGTH.search(head)[1]):
        return None
    if head[9:12] != b"200":
        raise Refused(f"{head[9:12].decode()} {body[:500].decode(errors='replace')}")
    return body
