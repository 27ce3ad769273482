"""Calls llama.cpp's server over its Unix socket."""

import os
import socket
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any

import orjson

from loadbay.failures.request_errors import ModelCrashed
from loadbay.model import BadRequest
from loadbay.models.backends.base import ModuleProcess
from loadbay.models.backends.llamacpp.model_file import ModelFile

_TOKENIZER_SECONDS = 60
_DYING_SECONDS = 0.1


class Connection:
    """A GGUF model's module."""

    def __init__(
        self, file: ModelFile, cpu_features: list[str], socket_path: str, key: str, process: ModuleProcess
    ) -> None:
        self.file = file
        self.facts = {
            "max_length": file.max_length,
            "max_sequences": file.slots,
            "cache_tokens": file.cache_tokens,
            "cpu_features": cpu_features,
        }
        self._socket_path, self._process = socket_path, process
        self._headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}

    def tokenize(self, text: str, *, adds_special: bool, parses_special: bool = True) -> list[int]:
        body = {"content": text, "add_special": adds_special, "parse_special": parses_special}
        return list(self.call("/tokenize", body, _TOKENIZER_SECONDS)["tokens"])

    def detokenize(self, tokens: Sequence[int]) -> str:
        return str(self.call("/detokenize", {"tokens": tokens}, _TOKENIZER_SECONDS)["content"])

    def call(self, route: str, body: dict[str, Any], timeout: float | None = None) -> Any:
        with self._response(route, body, timeout) as response:
            return orjson.loads(response.read())

    def events(self, route: str, body: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
        """Up to the one with `stop`. Closing the iterator hangs up, which stops the server's work."""
        with self._response(route, body, None) as response:
            for line in response:
                if line.startswith(b"data: "):
                    event = orjson.loads(line.removeprefix(b"data: "))
                    _raise_error(event)
                    yield event
                    if event.get("stop"):
                        return
            raise ConnectionError

    @contextmanager
    def _response(self, route: str, body: dict[str, Any], timeout: float | None) -> Iterator[HTTPResponse]:
        try:
            content = orjson.dumps(body)
        except orjson.JSONEncodeError:
            raise BadRequest("The text is not valid Unicode.") from None
        try:
            with closing(HTTPConnection("localhost")) as connection:
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.settimeout(timeout)
                connection.sock.connect(self._socket_path)
                connection.request("POST", route, content, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        _raise_error(orjson.loads(response.read()))
                    yield response
        except (OSError, HTTPException) as error:
            self._raise_if_dead()
            raise RuntimeError(f"llama.cpp broke off its answer: {error!r}") from None

    def _raise_if_dead(self) -> None:
        time.sleep(_DYING_SECONDS)
        try:
            self._process.call(os.getpid)
        except ModelCrashed as error:  # Its subclass would say that the request never ran.
            raise ModelCrashed(str(error), error.failures) from None


def _raise_error(reply: dict[str, Any]) -> None:
    if error := reply.get("error"):
        kind = BadRequest if error.get("code") == 400 else RuntimeError
        raise kind(f"llama.cpp: {error.get('message')!s:.300}")
