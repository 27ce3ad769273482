"""Sends a recorded request to one server. It uses no proxy, and follows no redirect."""

import json
import re
import time
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from loadbay.cli.keys import Api, Key, read_key
from loadbay.cli.programs import ToolError
from loadbay.cli.recorded_requests import Recorded

_MANAGEMENT = re.compile(r"/(models|workflows)(/(?![^/]+/invoke$).*)?")
_CONNECTIONS: dict[str, type[HTTPConnection]] = {"http": HTTPConnection, "https": HTTPSConnection}
_MOST_BYTES = 1 << 28


class Replayed(NamedTuple):
    status: int | None
    """None if no whole answer came. `body` then says why."""
    body: bytes
    seconds: float


class ReplayTarget:
    def __init__(self, side: str, url: str, key: str | None, timeout: float) -> None:
        """`side` is `old` or `new`, and `key` the key itself or the path of TorchServe's key file."""
        self.side, self._given_key = side, key
        self._keys: dict[Api, Key] = {}
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            kind = _CONNECTIONS[parts.scheme]
            if not parts.hostname or "@" in parts.netloc or parts.query:
                raise ValueError
            port = kind.default_port if parts.port is None else parts.port
            self._connection = kind(parts.hostname, port, timeout=timeout)
        except (ValueError, KeyError, HTTPException):
            raise ToolError(
                f"{side.upper()}_URL should be http://HOST:PORT, with no password or query."
            ) from None
        self._address, self._prefix = parts.netloc, quote(parts.path.rstrip("/"), safe="%/:")

    def send(self, request: Recorded) -> Replayed:
        key, body = self._key_for(request), request.content()
        headers = {**request.headers, **({"Authorization": f"Bearer {key.token}"} if key.token else {})}
        with closing(self._connection) as connection:
            try:
                connection.connect()
            except (OSError, UnicodeError) as error:
                raise ToolError(f"No answer from the {self.side} server, {self._address}: {error}") from None
            started = time.perf_counter()
            with suppress(OSError):  # A server may refuse a large body unread, and has then answered.
                connection.request(request.method, self._prefix + request.target, body, headers)
            try:
                with connection.getresponse() as response:
                    status, content = response.status, response.read(_MOST_BYTES + 1)
                    if len(content) > _MOST_BYTES or response.length:
                        raise HTTPException("The body was cut short, or is over 256 MiB.")
            except (OSError, HTTPException) as error:
                return Replayed(None, (str(error) or type(error).__name__).encode(errors="replace"), 0)
        if status == 401 or (status == 400 and b"Token Authorization failed" in content):
            problem = "refused the key" if key.token else "needs a key"
            raise ToolError(
                f"The {self.side} server {problem}. Give its key, or the path of its key_file.json, "
                f"with --{self.side}-key or in LOADBAY_{self.side.upper()}_KEY."
            )
        return Replayed(status, content, time.perf_counter() - started)

    def redact(self, text: str) -> str:
        """Takes out each key, also as JSON would escape it."""
        for token in filter(None, (key.token for key in self._keys.values())):
            for form in (json.dumps(token)[1:-1], token.replace("/", "\\/"), token):
                text = text.replace(form, "***")
        return text

    def _key_for(self, request: Recorded) -> Key:
        api: Api = "management" if _MANAGEMENT.fullmatch(request.path) else "inference"
        if api not in self._keys:
            self._keys[api] = read_key(self._given_key, api)
        return self._keys[api]
