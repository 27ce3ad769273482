"""Reads the frontend's batches in place of TorchServe's worker, and spares it some work on the responses.

Its own reader makes a system call for each length and each field, and waits for the GIL after each.
"""

import io
import logging
import socket
import struct
import sys
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple, NoReturn

from ts.context import RequestProcessor
from ts.protocol import otf_message_handler
from ts.service import Service

from loadbay.api.repeated_fields import numbered

_LENGTH = struct.Struct("!i").unpack
_END_OF_LIST = -1

_torchserves_batch = Service.retrieve_data_for_inference
_torchserves_headers = otf_message_handler.encode_response_headers


class Batch(NamedTuple):
    """What `Service.retrieve_data_for_inference` returns."""

    properties: list[RequestProcessor]
    rows: list[dict[str, bytearray]]
    request_ids: dict[int, str]


def take_over_socket() -> None:
    """Call it between two messages. Only the worker's main thread reads the socket."""
    otf_message_handler._retrieve_buffer = lambda connection, size: _bytes(_reader(connection), size)
    otf_message_handler._retrieve_inference_msg = lambda connection: read_batch(_reader(connection))
    otf_message_handler.encode_response_headers = lambda headers: _encoded(tuple(headers.items()))
    Service.retrieve_data_for_inference = staticmethod(_as_batch)


def read_batch(reader: io.BufferedReader) -> Batch:
    """Each request is its id, its headers and its fields. No field is parsed, whatever its type."""
    batch = Batch([], [], {})
    for index, request_id in enumerate(_texts(reader)):
        texts = _texts(reader)
        headers = dict(zip(texts, texts, strict=True))
        names, types, values, texts = [], [], [], _texts(reader)
        for name in texts:
            names.append(name)
            types.append({"content-type": next(texts)})
            values.append(_bytes(reader, *_LENGTH(_bytes(reader, 4))))
        names = numbered(names)
        batch.properties.append(RequestProcessor(dict(zip(names, types, strict=True), **headers)))
        batch.rows.append(dict(zip(names, values, strict=True)))
        batch.request_ids[index] = request_id
    return batch


def _texts(reader: io.BufferedReader) -> Iterator[str]:
    """Up to the end of a list. Each has its length before it."""
    while len(prefix := reader.read(4)) == 4:
        if (size := _LENGTH(prefix)[0]) == _END_OF_LIST:
            return
        if len(text := reader.read(size)) < size:
            break
        yield text.decode()
    _exit()


def _bytes(reader: io.BufferedReader, size: int) -> bytearray:
    data = bytearray(max(0, size))
    if reader.readinto(data) < size:
        _exit()
    return data


def _exit() -> NoReturn:
    logging.info("Frontend disconnected.")
    sys.exit(0)


@cache
def _reader(connection: socket.socket) -> io.BufferedReader:
    return io.BufferedReader(socket.SocketIO(connection, "rb"), 64 << 10)


def _as_batch(message: Batch | list[Mapping[str, Any]]) -> Any:
    """An existing handler's service is given its requests in TorchServe's own form."""
    return message if isinstance(message, Batch) else _torchserves_batch(message)


@lru_cache(64)
def _encoded(headers: tuple[tuple[str, str], ...]) -> bytes:
    """A model's responses nearly always have the same headers."""
    return bytes(_torchserves_headers(dict(headers)))
