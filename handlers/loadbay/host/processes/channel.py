"""Calls between a process and its child, over a socket that only those two hold."""

import pickle
import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from loadbay.failures import summary
from loadbay.model import BadRequest

_LENGTH = struct.Struct("Q")


class Unread(EOFError):
    """The other end went before it had read the call."""


class Channel:
    """One end calls, and the other serves. Either raises `EOFError` once the other has gone."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._reader = connection, connection.makefile("rb")
        self._one_call = threading.Lock()

    def call(self, *message: Any, deadline: float | None = None) -> Any:
        """Raises what the other end raised. Plain pickle copies tensors, and so needs no shared memory."""
        request = pickle.dumps(message)
        with self._one_call:
            self._send(request)
            wait_readable(self._socket, deadline)
            reply = self._receive()
        has_raised, value = pickle.loads(reply)
        if has_raised:
            raise value
        return value

    def serve(self, handle: Callable[..., Any]) -> None:
        with suppress(EOFError):
            while True:
                self._send(_reply(handle, self._receive()))

    def hang_up(self) -> None:
        """Also wakes a thread that is waiting on it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self._reader.close()
        self._socket.close()

    def _send(self, data: bytes) -> None:
        try:
            self._socket.sendall(_LENGTH.pack(len(data)) + data)
        except OSError as error:
            raise Unread from error

    def _receive(self) -> bytes:
        return self._read(_LENGTH.unpack(self._read(_LENGTH.size))[0])

    def _read(self, size: int) -> bytes:
        try:
            data = self._reader.read(size)
        except ConnectionResetError:
            raise Unread from None
        except (OSError, ValueError):
            raise EOFError from None
        if len(data) < size:
            raise EOFError
        return data


def wait_readable(connection: socket.socket, deadline: float | None) -> None:
    """Raises `TimeoutError` at the deadline, which is a time of `time.monotonic`."""
    if deadline is not None:
        readable = select.poll()
        readable.register(connection, select.POLLIN)
        if not readable.poll(max(0, deadline - time.monotonic()) * 1000):
            raise TimeoutError


def portable(error: BadRequest) -> BadRequest:
    """The other process may not be able to import or rebuild a user's subclass."""
    return BadRequest(str(error))


def _reply(handle: Callable[..., Any], request: bytes) -> bytes:
    try:
        return pickle.dumps((False, handle(*pickle.loads(request))))
    except BadRequest as error:
        return pickle.dumps((True, portable(error)))
    except BaseException as error:
        with suppress(Exception):
            # Some exceptions pickle but cannot be rebuilt, and the caller takes an EOFError for a death.
            if isinstance(error, Exception) and not isinstance(error, EOFError):
                reply = pickle.dumps((True, error))
                pickle.loads(reply)
                return reply
        return pickle.dumps((True, RuntimeError(summary(error))))
