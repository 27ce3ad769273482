"""HTTP clients. They share the cores, so they send prepared bytes and parse next to nothing."""

import re
import selectors
import socket
import time
from collections import defaultdict, deque
from contextlib import ExitStack
from dataclasses import dataclass, field
from random import Random
from threading import Event

from loadbay.cli.ports import LOOPBACK

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_PATIENCE = 120
_CONNECTIONS = 64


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
            send(waiting.register(stack.enter_context(_connect(port)), selectors.EVENT_READ, []))
        while waiting.get_map():
            if not (events := waiting.select(_PATIENCE)):
                raise TimeoutError(f"No answer in {_PATIENCE} s.")
            for key, _ in events:
                if _receive(key, traffic):
                    send(key)
    traffic.seconds = time.perf_counter() - started
    return traffic


def drive_at_random(port: int, requests: list[bytes], rate: float, seconds: float) -> Traffic:
    """Send `rate` requests a second, as a Poisson process that is the same in every call.

    A latency counts from when its request was due, so it includes any wait for a free connection.
    """
    traffic, arrivals = Traffic(), deque(_arrivals(len(requests), rate, seconds))
    with ExitStack() as stack:
        waiting = stack.enter_context(selectors.SelectSelector())  # epoll rounds a wait up to 1 ms.
        connections = [stack.enter_context(_connect(port)) for _ in range(_CONNECTIONS)]
        # They take turns, so that none is idle for long enough to be closed.
        free = deque(waiting.register(one, selectors.EVENT_READ, []) for one in connections)
        started = time.perf_counter()
        while arrivals or len(free) < _CONNECTIONS:
            while arrivals and free and started + arrivals[0][0] <= time.perf_counter():
                (due, index), key = arrivals.popleft(), free.popleft()
                key.data[:] = index, started + due, b""
                key.fileobj.sendall(requests[index])
            if arrivals and free:
                events = waiting.select(started + arrivals[0][0] - time.perf_counter())
            elif not (events := waiting.select(_PATIENCE)):
                raise TimeoutError(f"No answer in {_PATIENCE} s.")
            for key, _ in events:
                if _receive(key, traffic):
                    free.append(key)
    traffic.seconds = time.perf_counter() - started
    return traffic


def _arrivals(count: int, rate: float, seconds: float):
    """When each request is due, and which of `count` it is."""
    random, due = Random(0), 0.0
    while due < seconds:
        yield due, random.randrange(count)
        due += random.expovariate(rate)


def _connect(port: int) -> socket.socket:
    connection = socket.create_connection((LOOPBACK, port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _receive(key: selectors.SelectorKey, traffic: Traffic) -> bool:
    """Read what has come on a connection, and say whether that completes its answer."""
    if not (piece := key.fileobj.recv(1 << 16)):
        raise ConnectionError("The server closed a connection.")
    key.data[2] += piece
    index, since, received = key.data
    if (body := _body(received)) is None:
        return False
    traffic.latencies.append(time.perf_counter() - since)
    traffic.bodies[index].add(body)
    return True


def _passes(count: int, deadline: float, stop: Event):
    random = Random(0)
    while True:
        yield from random.sample(range(count), count)
        if time.perf_counter() >= deadline or stop.is_set():
            return


def _body(received: bytes) -> bytes | None:
    """None until the response is whole."""
    head, ended, body = received.partition(b"\r\n\r\n")
    length = _LENGTH.search(head)  # Ray Serve's proxy sends its refusals in chunks, with no length.
    if not ended or (length and len(body) < int(length[1])):
        return None
    if head[9:12] != b"200" or not length:
        raise Refused(f"{head[9:12].decode()} {body[:500].decode(errors='replace')}")
    return body
