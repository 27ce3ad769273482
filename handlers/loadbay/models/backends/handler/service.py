"""An existing handler as its task sees it: a module that takes rows and gives answers."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path

import torch
import ts
from ts.utils.util import PredictionException

from loadbay.answer import Answer
from loadbay.config import ModelSpec
from loadbay.failures import Kind
from loadbay.failures.request_errors import InferenceFailure
from loadbay.files.formats.manifest import model_section, read_manifest_file
from loadbay.files.formats.python_source import handler_module
from loadbay.host.properties import server_flag
from loadbay.models.backends.handler.folder import fill_folder, read_settings
from loadbay.models.backends.handler.host import Raised, Setup
from loadbay.models.backends.handler.replies import read_reply
from loadbay.models.backends.handler.rows import Message, Row
from loadbay.models.backends.handler.sequence_settings import sequence_limits
from loadbay.models.backends.handler.server import server_settings

Send = Callable[[bytes], None]


class Unpacked:
    """A handler's files in a folder, as TorchServe lays them out, and what they say of it."""

    def __init__(self, spec: ModelSpec, folder: Path) -> None:
        fill_folder(spec, folder)
        self.spec, self.folder = spec, folder
        self.described = model_section(read_manifest_file(folder))
        self._settings = read_settings(folder, self.described)
        batch_size = spec.task_keys.get("batch_size") or self._settings.top_level("batchSize", 1)
        self.batch_size: int = 1 if spec.batch is False else max(1, batch_size)
        self.sequences = sequence_limits(self._settings)
        self.is_continuous: bool = self._settings.top_level("continuousBatching", False)

    def setup(self, device: torch.device) -> Setup:
        server, handler = server_settings(), self.described["handler"]
        wants_cpu = not self.spec.device and self._settings.top_level("deviceType", "").lower() == "cpu"
        return Setup(
            self.spec.task_keys.get("model_name") or self.spec.name,
            self.folder,
            handler,
            handler_module(handler),
            self.batch_size,
            server.envelope,  # TorchServe overwrites a manifest's own with it.
            server_flag(server.properties, "limit_max_image_pixels", True),
            server.metrics_config or str(Path(ts.__file__).parent / "configs/metrics.yaml"),
            device.index if device.type == "cuda" and not wants_cpu else None,
        )


class HandlerService(ABC):
    """Call it with a batch of rows, for an answer to each. If the handler fails, the whole batch does."""

    weights: Counter[torch.device]

    def __init__(self, files: Unpacked) -> None:
        self.files, self.batch_size = files, files.batch_size

    def __call__(self, rows: Sequence[Row]) -> list[Answer]:
        files, parts = self.files, _Parts(rows)
        if (files.sequences or files.is_continuous) and not all(row.is_pinned for row in rows):
            key = "sequenceBatching" if files.sequences else "continuousBatching"
            raise InferenceFailure(f"{files.spec.name} sets `{key}`, so no pipeline or warm-up can call it.")
        content, raised = self._predict([row.message for row in rows], parts.add)
        reply = read_reply(content)
        if raised:
            raise self._failure(raised, reply.status)
        if reply.status != HTTPStatus.OK:
            raise PredictionException(reply.message, reply.status)
        for row in rows:
            answer = reply.answers[row.message.id]
            row.answered_with = answer.headers
            if files.is_continuous and row.message.id in reply.unfinished and row.send_part:
                row.send_part(answer)
                row.goes_on, row.message = True, row.message._replace(fields={})
        return [parts.whole(row, reply.answers[row.message.id]) for row in rows]

    def close(self) -> None:  # noqa: B027 (a process is closed by whoever started it)
        pass

    @abstractmethod
    def _predict(self, messages: Sequence[Message], send: Send) -> tuple[bytes, Raised | None]: ...

    def _failure(self, raised: Raised, status: int) -> InferenceFailure:
        """A failure with TorchServe's status, and the cause that TorchServe's own answer leaves out."""
        name = self.files.spec.name
        shortages = [one for one in raised.failures if one.kind in (Kind.DEVICE_MEMORY, Kind.HOST_MEMORY)]
        named = [replace(one, model=name, stage="inference") for one in shortages]
        failure = InferenceFailure(f"{name}: {raised.summary}", named)
        failure.status = status
        return failure


class _Parts:
    """The parts of streamed answers, which a handler writes for the frontend."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = {row.message.id: row for row in rows}
        self._kept: dict[str, list[bytes]] = defaultdict(list)

    def add(self, message: bytes) -> None:
        reply = read_reply(message)
        if reply.status != HTTPStatus.OK:
            raise PredictionException(reply.message, reply.status)
        for request_id, part in reply.answers.items():
            if send := self._rows[request_id].send_part:
                send(part)
            else:
                self._kept[request_id].append(part.body)

    def whole(self, row: Row, last: Answer) -> Answer:
        kept = self._kept.get(row.message.id)
        return replace(last, body=b"".join([*kept, last.body])) if kept else last
