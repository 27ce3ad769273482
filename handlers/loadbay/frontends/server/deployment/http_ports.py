"""A deployment's HTTP ports: which API a request is for, who may call it, and the headers of every reply."""

import os
import socket
import stat
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from loadbay.answer import Answer
from loadbay.frontends.server.access import Access
from loadbay.frontends.server.access_log import AccessLog
from loadbay.frontends.server.deployment.api_description import describe_apis
from loadbay.frontends.server.deployment.errors import indented, not_allowed
from loadbay.frontends.server.deployment.properties import Address, Settings
from loadbay.frontends.server.deployment.tokens import Tokens
from loadbay.frontends.server.frontend_metrics import FrontendMetrics
from loadbay.frontends.server.http import Application, Routes
from loadbay.frontends.server.http_request import HttpRequest
from loadbay.frontends.server.keys import Keys
from loadbay.frontends.server.limits import Limits
from loadbay.frontends.server.sockets import bind
from loadbay.frontends.server.ticket import Ticket

_NO_CACHE = {
    "pragma": "no-cache",
    "cache-control": "no-cache; no-store, must-revalidate, private",
    "expires": "Thu, 01 Jan 1970 00:00:00 UTC",
}


class Port(Application):
    """It serves one API, or several if they have the same address."""

    def __init__(
        self,
        apis: Mapping[str, Routes],
        settings: Settings,
        tokens: Tokens | None,
        limits: Limits,
        metrics: FrontendMetrics,
        access_log: AccessLog,
    ) -> None:
        super().__init__(self._admit, self._answer, limits, access_log)
        self._apis, self._tokens, self._metrics = apis, tokens, metrics
        cors = {part: settings.text(f"cors_allowed_{part}") for part in ("origin", "methods", "headers")}
        allowed = {f"access-control-allow-{part}": value for part, value in cors.items() if value}
        self._cors = [(name.encode(), value.encode()) for name, value in allowed.items()]
        self._no_cache = [(name.encode(), value.encode()) for name, value in _NO_CACHE.items()]
        self._own_names = {name for name, _ in self._no_cache}
        self._allowed_origin = cors["origin"]
        self._keyless = Access(Keys(), is_loopback=False)

    def _headers(self, request: HttpRequest, answer: Answer) -> list[tuple[bytes, bytes]]:
        self._metrics.count_status(answer.status)
        given = {name.lower(): (name, value) for name, value in super()._headers(request, answer)}
        return [
            *(header for name, header in given.items() if name not in self._own_names),
            *(header for header in self._cors if header[0] not in given),
            *self._no_cache,
        ]

    def _admit(self, request: HttpRequest) -> None:
        api = self._api_of(request)
        if api == "metrics" or request.path in ([""], ["api-description"]) or self._renews_key(request):
            return
        if self._tokens:
            self._tokens.require(api, request)
        elif api == "management" and self._allowed_origin not in ("*", request.headers.get("origin")):
            self._keyless.guard(request)  # Or any web page could register a model through its visitor.

    async def _answer(self, request: HttpRequest) -> Answer | Ticket:
        if request.path == [""] and request.method != "OPTIONS":
            raise not_allowed()
        if request.path in ([""], ["api-description"]):
            return indented(describe_apis(self._apis))
        if self._tokens and self._renews_key(request):
            return self._tokens.renew(request)
        return await self._apis[self._api_of(request)](request)

    def _renews_key(self, request: HttpRequest) -> bool:
        return bool(self._tokens) and request.path == ["token"] and "management" in self._apis

    def _api_of(self, request: HttpRequest) -> str:
        api = "inference"
        match request.path:
            case ["models", _, "invoke"]:
                pass
            case ["models" | "workflows", *_]:
                api = "management"
            case ["v1", "models", name] if ":" not in name:
                api = "management"
            case ["metrics"]:
                api = "metrics"
        return api if api in self._apis else next(iter(self._apis))


@contextmanager
def bound_ports(settings: Settings) -> Iterator[dict[str, socket.socket]]:
    """By API. Those with one address share a socket. Raises `OSError`, with a message for the user."""
    apis = ["inference", "management", *(["metrics"] if settings.flag("enable_metrics_api") else [])]
    with ExitStack() as stack:
        sockets: dict[Address, socket.socket] = {}
        listeners = {}
        for api in apis:
            address = settings.address(api)
            is_any_port = address.scheme != "unix" and not address.port
            if address not in sockets or is_any_port:
                try:
                    sockets[address] = stack.enter_context(_bind(address, stack))
                except OSError as error:
                    reason = str(error.strerror or error).partition(" (")[0]
                    where = settings.text(f"{api}_address")
                    raise OSError(f"`{api}_address`, {where}, cannot be used: {reason}.") from None
            listeners[api] = sockets[address]
        yield listeners


def url_of(address: Address, listener: socket.socket) -> str:
    if address.scheme == "unix":
        return f"unix:{address.host}"
    host, port = listener.getsockname()[:2]
    return f"{address.scheme}://[{host}]:{port}" if ":" in host else f"{address.scheme}://{host}:{port}"


def _bind(address: Address, stack: ExitStack) -> socket.socket:
    if address.scheme != "unix":
        return bind(address.host, address.port)
    path = Path(address.host)
    with socket.socket(socket.AF_UNIX) as probe, suppress(FileNotFoundError):
        if stat.S_ISSOCK(path.lstat().st_mode) and probe.connect_ex(os.fspath(path)):
            path.unlink()  # A server that was killed has left it.
    listener = socket.create_server(os.fspath(path), family=socket.AF_UNIX)
    stack.callback(path.unlink, missing_ok=True)
    return listener
