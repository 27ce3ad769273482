"""Runs an archive folder in this process, without a server."""

import os
import shutil
import tempfile
import time
import uuid
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from json import dumps, loads
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from loadbay.answer import Answer
from loadbay.api.call import FORM_ENCODED, Call, Done, Field, Part
from loadbay.checks import inspect
from loadbay.engine.engine import Engine
from loadbay.engine.options import EngineOptions
from loadbay.engine.runtime.placement import assigned_device, first_gpu_id
from loadbay.failures.request_errors import InferenceTimeout
from loadbay.frontends.torchserve.checks import TorchServe
from loadbay.frontends.torchserve.deployment import batch_limit, derive_timeouts
from loadbay.frontends.torchserve.keys import DEFAULT_MAX_RESPONSE_SIZE
from loadbay.model import Headers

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
        folder = Path(folder).resolve()
        if not folder.is_dir():
            raise NotADirectoryError(f"{folder} is not a folder")
        state_dir = Path(tempfile.mkdtemp(prefix="loadbay-"))
        self._remove_state = weakref.finalize(self, shutil.rmtree, state_dir, ignore_errors=True)
        findings = inspect(folder, TorchServe(), recall=True)
        options = EngineOptions(
            name=folder.name,
            device=assigned_device(first_gpu_id()),
            batch_size=batch_limit(findings.config.document),
            timeouts=derive_timeouts({}, findings.config.document, folder.name, "1.0"),
            max_response_bytes=DEFAULT_MAX_RESPONSE_SIZE,
            state_dir=state_dir,
        )
        self._engine = Engine(findings, options)
        self._engine.start()
        self._stop = weakref.finalize(self, self._engine.close)
        self._engine.wait_for_loads(options.timeouts.startup / 2)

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
        [reply] = self._send([_call(route, data, json, files, headers)])
        return reply

    def batch(self, requests: Iterable[Mapping[str, Any] | tuple[str, Any]]) -> list[Reply]:
        """Send several requests at once.

        Each is a mapping of `post`'s arguments, or a route and a body: bytes, text, or data for JSON.
        """
        return self._send(
            [_call(**(one if isinstance(one, Mapping) else _arguments(*one))) for one in requests]
        )

    def close(self) -> None:
        self._stop()
        self._remove_state()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, calls: list[Call]) -> list[Reply]:
        events: SimpleQueue[Part | Done] = SimpleQueue()
        self._engine.submit(calls, events.put)
        deadline, answers = time.monotonic() + self._engine.options.timeouts.batch, dict[str, Answer]()
        while len(answers) < len(calls):
            try:
                done = events.get(timeout=max(0.01, deadline - time.monotonic()))
                answers[done.id] = done.answer
            except Empty:
                for call in calls:
                    self._engine.cancel(
                        call.id, InferenceTimeout("It was not done before `responseTimeout`.")
                    )
        return [
            Reply(answer.status, Headers(answer.all_headers()), answer.body)
            for answer in (answers[call.id] for call in calls)
        ]


def _arguments(route: str, body: Any) -> dict[str, Any]:
    return {"route": route, "data" if isinstance(body, bytes | str) else "json": body}


def _call(
    route: str = "",
    data: bytes | str | Mapping[str, str] | None = None,
    json: Any = None,
    files: Mapping[str, Any] | None = None,
    headers: Mapping[str, str] | None = None,
) -> Call:
    call_id, route, headers = str(uuid.uuid4()), route.partition("?")[0].strip("/"), headers or {}
    if files or isinstance(data, Mapping):
        parts = {**(data if isinstance(data, Mapping) else {}), **(files or {})}
        headers = _typed("multipart/form-data" if files else FORM_ENCODED, headers)
        return Call(call_id, route, headers, fields={name: _field(part) for name, part in parts.items()})
    if json is not None:
        data, headers = dumps(json), _typed("application/json", headers)
    body = _field(data or b"").content
    return Call(call_id, route, {**headers, "Content-Length": str(len(body))}, body)


def _typed(media_type: str, headers: Mapping[str, str]) -> Mapping[str, str]:
    """Names keep their letter case, as TorchServe keeps it for an existing handler."""
    return headers if "content-type" in Headers(headers) else {"Content-Type": media_type, **headers}


def _field(part: Any) -> Field:
    """Bytes, text, an open file, or `(file name, one of those[, content type])`."""
    _, content, content_type = (*part, "")[:3] if isinstance(part, tuple) else ("", part, "")
    content = content.read() if hasattr(content, "read") else content
    return Field(content.encode() if isinstance(content, str) else bytes(content), content_type)
