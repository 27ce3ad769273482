"""Serves gRPC methods with the HTTP ports' keys and limits, and turns their errors into statuses."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import grpc
import orjson
from grpc import StatusCode

from loadbay.answer import Answer, error_answer
from loadbay.api.responses import bad_request
from loadbay.failures import traceback_text
from loadbay.frontends.server.access_log import AccessLog
from loadbay.frontends.server.http import CLIENT_LEFT, Guard, Refusal
from loadbay.frontends.server.http_request import HttpRequest
from loadbay.frontends.server.limits import Limits
from loadbay.frontends.server.rpc.service import Aborted, Method, Methods, Rpc
from loadbay.model import BadRequest, Headers
from loadbay.models.tasks.oip_bytes import JSON_LENGTH

log = logging.getLogger("loadbay")

_METHOD = "gRPC"
_STATUSES = {
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    409: StatusCode.ABORTED,
    499: StatusCode.CANCELLED,
    501: StatusCode.UNIMPLEMENTED,
    503: StatusCode.UNAVAILABLE,
    **dict.fromkeys([408, 504], StatusCode.DEADLINE_EXCEEDED),
    **dict.fromkeys([413, 429, 507], StatusCode.RESOURCE_EXHAUSTED),
}
_SET_BY_THE_SERVER = {
    "url_path",
    "explain",
    "describe",
    "content-type",
    "content-length",
    JSON_LENGTH.lower(),
}
# The details travel as percent-encoded metadata, and a client drops a call that has over 8 KiB of that.
_DETAILS_BYTES, _SHORT_MESSAGE = 5000, 400
_UNESCAPED = "".join(map(chr, range(32, 127))).replace("%", "")


class GrpcPort:
    def __init__(self, methods: Methods, guard: Guard, limits: Limits, access_log: AccessLog) -> None:
        self._limits, self._access_log, self._stopping = limits, access_log, asyncio.Event()
        options = {
            "grpc.so_reuseport": 0,
            "grpc.max_receive_message_length": limits.request_bytes,
            "grpc.max_metadata_size": limits.head_bytes,
            "grpc.absolute_max_metadata_size": limits.head_bytes,
            "grpc.server_handshake_timeout_ms": int(limits.read_seconds * 1000),
            "grpc.max_connection_idle_ms": limits.idle_seconds * 1000,
        }
        self._server = grpc.aio.server(
            options=list(options.items()), maximum_concurrent_rpcs=limits.connections
        )
        for path, method in methods.items():
            _, service, name = path.split("/")
            handler = grpc.method_handlers_generic_handler(
                service, {name: self._handler(path, method, guard)}
            )
            self._server.add_generic_rpc_handlers([handler])
        self._server.add_generic_rpc_handlers([_Unknown(self._handler)])

    async def serve(self, address: str, key_and_certificate: tuple[bytes, bytes] | None) -> int:
        """Gives the port. Raises `OSError`."""
        try:
            if key_and_certificate:
                port = self._server.add_secure_port(
                    address, grpc.ssl_server_credentials([key_and_certificate])
                )
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise OSError(f"gRPC cannot listen at {address}. Free the port, or choose another.") from None
        await self._server.start()
        return int(port)

    async def stop(self, seconds: float) -> None:
        """Take no more calls, and give those in hand this long. A second call may shorten that."""
        self._stopping.set()
        await self._server.stop(seconds)

    def _handler(self, path: str, method: Method, guard: Guard) -> Any:
        """Every request is taken as a stream, so that its key is checked before its message is read."""

        async def handle(_: object, context: Any) -> bytes | None:
            request = _request_of(path, method, context)
            rpc = Rpc(context, request, guard, self._limits, self._stopping)
            status = CLIENT_LEFT
            try:
                outcome = await _run(method, rpc, context)
                if isinstance(outcome, Aborted):
                    status = outcome.http_status
                    await context.abort(outcome.status, outcome.details, rpc.trailing_metadata())
                    return None
                context.set_trailing_metadata(rpc.trailing_metadata())
                status = CLIENT_LEFT if context.done() else 200
                rpc.sent_bytes += len(outcome or b"")
                return outcome
            finally:
                request.method, request.path = _METHOD, path.strip("/").split("/")
                self._access_log.record(request, status, rpc.sent_bytes)

        if method.streams:
            return grpc.stream_stream_rpc_method_handler(handle)
        return grpc.stream_unary_rpc_method_handler(handle)


class _Unknown(grpc.GenericRpcHandler):  # type: ignore[misc]
    """gRPC's own answer to a method that is not served would have no id, and be in no log."""

    def __init__(self, handler: Callable[[str, Method, Guard], Any]) -> None:
        self._handler = handler

    def service(self, handler_call_details: Any) -> Any:
        return self._handler(handler_call_details.method, Method(self._refuse), lambda _: None)

    async def _refuse(self, rpc: Rpc) -> None:
        raise Aborted(StatusCode.UNIMPLEMENTED, "Method not found!", 501)


def _request_of(path: str, method: Method, context: Any) -> HttpRequest:
    """The call's metadata are a model's headers. The guard sees a probe as it would `GET /ping`."""
    headers = {
        name: value
        for name, value in context.invocation_metadata() or ()
        if isinstance(value, str) and name not in _SET_BY_THE_SERVER
    }
    verb, segments = ("GET", ["ping"]) if method.is_probe else ("POST", path.strip("/").split("/"))
    return HttpRequest(verb, segments, b"", headers, Headers(headers))


async def _run(method: Method, rpc: Rpc, context: Any) -> bytes | Aborted | None:
    """The answer's message or the error. None for a stream that has ended, or a client that has left."""
    try:
        rpc.admit()
        message = await method.run(rpc)
        return None if method.streams else bytes(message.SerializeToString())
    except Aborted as aborted:
        return aborted
    except Refusal as refusal:
        answer = refusal.answer
    except BadRequest as error:
        answer = bad_request(str(error))
    except Exception as error:
        if context.done() or isinstance(error, grpc.aio.InternalError):
            return None
        log.error("loadbay: the frontend failed on a gRPC call%s", traceback_text(error))
        answer = error_answer(500, "InternalServerException", "The frontend failed. Its log says why.")
    rpc.answer_headers = answer.headers
    return Aborted(_status_of(answer), _details(answer), answer.status)


def _status_of(answer: Answer) -> Any:
    return _STATUSES.get(
        answer.status, StatusCode.INVALID_ARGUMENT if answer.status < 500 else StatusCode.INTERNAL
    )


def _details(answer: Answer) -> str:
    """The error's JSON, without its failures if it is long."""
    text = answer.body[: _DETAILS_BYTES + 1].decode(errors="replace")
    if len(quote(text, _UNESCAPED)) <= _DETAILS_BYTES:
        return text
    with suppress(ValueError, LookupError, TypeError):
        error = orjson.loads(answer.body)
        return error_answer(
            answer.status, error["type"][:80], error["message"][:_SHORT_MESSAGE]
        ).body.decode()
    return text[:_SHORT_MESSAGE]
