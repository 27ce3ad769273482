"""Who may call: whoever has a key and keeps to its rate, or without keys anyone but a web page."""

import ipaddress
import time
from base64 import b64decode
from contextlib import suppress
from urllib.parse import urlsplit

from loadbay.answer import error_answer
from loadbay.frontends.server.http import Refusal
from loadbay.frontends.server.http_request import HttpRequest
from loadbay.frontends.server.keys import Client, Keys

_PAGES = ("_ui", "_status")


class Access:
    def __init__(self, keys: Keys, *, is_loopback: bool) -> None:
        self.keys, self._is_loopback = keys, is_loopback

    def guard(self, request: HttpRequest) -> None:
        if not self.keys:
            self._refuse_web_pages(request)
            return
        if client := self.keys.client_of(_key_of(request)):
            _admit(request, client)
        elif not is_probe(request):
            # Basic makes a browser ask for the key.
            challenge = 'Basic realm="loadbay"' if _opens_page(request) else "Bearer"
            message = "Send a valid key as `Authorization: Bearer KEY`. In a browser, it is the password."
            raise Refusal(error_answer(401, "Unauthorized", message, {"WWW-Authenticate": challenge}))

    def _refuse_web_pages(self, request: HttpRequest) -> None:
        """Any site may make a browser send requests here, and may point its own name at this host."""
        headers = request.headers
        is_link = headers.get("sec-fetch-dest") == "document" and _opens_page(request)
        is_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not is_link
        is_browser = headers.get("user-agent", "").startswith("Mozilla/")
        is_rebound = self._is_loopback and is_browser and not _is_own_name(headers.get("host", ""))
        if "origin" in headers or is_foreign or is_rebound:
            raise Refusal(error_answer(403, "Forbidden", "A web page may not call a server that has no key."))


def _admit(request: HttpRequest, client: Client) -> None:
    request.client, request.allowed_models, request.may_manage = client.name, client.models, client.may_manage
    hide_key(request.sent_headers, client.name)
    if not client.bucket or is_probe(request):
        return
    if seconds := client.bucket.take(time.monotonic()):
        message = f"The client `{client.name}` has passed its rate of {client.bucket.rate}."
        raise Refusal(error_answer(429, "RateLimited", message, {"Retry-After": str(seconds)}))


def hide_key(headers: dict[str, str], client: str) -> None:
    """A model sees the client's name in the key's place."""
    for name in [name for name in headers if name.lower() == "authorization"]:
        headers[name] = f"Client {client}"


def is_probe(request: HttpRequest) -> bool:
    match request.path:
        case ["ping"] | ["v2", "health", _] | ["v2", "models", _, *_, "ready"]:
            return request.method in ("GET", "HEAD")
        case ["_ready", *model] | ["predictions", _, _, "_ready", *model]:
            return len(model) < 2 and request.method in ("GET", "HEAD")
    return False


def _opens_page(request: HttpRequest) -> bool:
    match request.path:
        case [page] | ["predictions", _, _, page]:
            return page in _PAGES and request.method == "GET"
    return False


def _key_of(request: HttpRequest) -> str:
    """A browser adds Basic credentials to the requests of any site, so they open only the page."""
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic" and _opens_page(request):
        with suppress(ValueError):
            user, _, password = b64decode(credentials).decode().partition(":")
            return password or user
    return credentials.strip() if scheme.lower() == "bearer" else ""


def _is_own_name(host: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or name.endswith(".localhost") or bool(ipaddress.ip_address(name))
    return False
