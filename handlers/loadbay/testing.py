"""Runs an archive folder in this process, without Java."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from json import dumps, loads
from pathlib import Path
from typing import Any

from loadbay.handler import MultiModelHandler
from loadbay.model import Headers
from loadbay.frontends.torchserve.in_process import Message, make_context, send

__all__ = ["Client", "Reply"]


@dataclass(frozen=True)
class Reply:
    """A response, with the names that `requests` uses."""

    status_code: int
    headers: Mapping[str, str]
    content: bytes

    @property
    def text(self) -> str:
        return self.content.decode()

    def json(self) -> Any:
        return loads(self.content)


class Client:
    """Loads the folder's models as a worker would. A route is what follows BASE in the URL."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not Path(folder).is_dir():
            raise NotADirectoryError(f"{folder} is not a folder")
        state_dir = Path(tempfile.mkdtemp(prefix="loadbay-"))
        self._remove_state = weakref.finalize(self, shutil.rmtree, state_dir, ignore_errors=True)
        self._context = make_context(Path(folder).resolve(), state_dir)
        self._handler = MultiModelHandler()
        self._handler.initialize(self._context)
        self._stop = weakref.finalize(self, self._handler._worker.close)

    def get(self, route: str, *, headers: Mapping[str, str] | None = None) -> Reply:
        return self.post(route, headers=headers)

    def post(
        self,
        route: str = "",
        data: bytes | str | Mapping[str, str] | None = None,
        json: Any = None,
        *,
        files: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Reply:
        """Send a body (`data` or `json`) or a form (`files`, or a mapping as `data`), as `requests` does."""
        return self.batch([{"route": route, "data": data, "json": json, "files": files, "headers": headers}])[
            0
        ]

    def batch(self, requests: Iterable[Mapping[str, Any] | tuple[str, Any]]) -> list[Reply]:
        """Send several requests as one TorchServe batch.

        Each is a mapping of `post`'s arguments, or a route and a body: bytes, text, or data for JSON.
        """
        messages = [_message(**(one if isinstance(one, Mapping) else _arguments(*one))) for one in requests]
        responses = send(self._handler, self._context, messages)
        return [Reply(response.status, Headers(response.headers), response.body) for response in responses]

    def close(self) -> None:
        self._stop()
        self._remove_state()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _arguments(route: str, body: Any) -> dict[str, Any]:
    return {"route": route, "data" if isinstance(body, bytes | str) else "json": body}


def _message(
    route: str = "",
    data: bytes | str | Mapping[str, str] | None = None,
    json: Any = None,
    files: Mapping[str, Any] | None = None,
    headers: Mapping[str, str] | None = None,
) -> Message:
    if files or isinstance(data, Mapping):
        parts = {**(data if isinstance(data, Mapping) else {}), **(files or {})}
        form = "multipart/form-data" if files else "application/x-www-form-urlencoded"
        fields = {name: _part(part) for name, part in parts.items()}
        return Message(route, _typed(form, headers or {}), fields)
    sent = (headers or {}) if json is None else _typed("application/json", headers or {})
    body, _ = _part(dumps(json) if json is not None else data or b"")
    return Message(
        route, {**sent, "Content-Length": str(len(body))}, {"body": (body, Headers(sent).media_type)}
    )


def _typed(media_type: str, headers: Mapping[str, str]) -> Mapping[str, str]:
    """Names keep their letter case, as TorchServe keeps it for an existing handler."""
    return headers if "content-type" in Headers(headers) else {"Content-Type": media_type, **headers}


def _part(part: Any) -> tuple[bytes, str]:
    """Bytes, text, an open file, or `(file name, one of those[, content type])`."""
    _, content, content_type = (*part, "")[:3] if isinstance(part, tuple) else ("", part, "")
    content = content.read() if hasattr(content, "read") else content
    return content.encode() if isinstance(content, str) else bytes(content), content_type
