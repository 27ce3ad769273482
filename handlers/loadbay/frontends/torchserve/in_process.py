"""Does the work of TorchServe's frontend and worker loop for one handler, in this process."""

import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ts.context import Context, RequestProcessor

from loadbay.answer import Answer
from loadbay.engine.runtime.placement import first_gpu_id


@dataclass(frozen=True)
class Message:
    """An HTTP request after the frontend has read it: each field has its bytes and its content type."""

    route: str
    headers: Mapping[str, str]
    fields: Mapping[str, tuple[bytes, str]]


def make_context(folder: Path, state_dir: Path) -> Context:
    manifest_file = folder / "MAR-INF" / "MANIFEST.json"
    manifest = json.loads(manifest_file.read_bytes()) if manifest_file.exists() else None
    context = Context(folder.name, str(folder), manifest, 1, first_gpu_id(), "in-process")
    context.system_properties["loadbay_state_dir"] = state_dir
    return context


def send(handler: Any, context: Context, batch: Sequence[Message]) -> list[Answer]:
    context.request_ids = {index: str(uuid.uuid4()) for index in range(len(batch))}
    context.request_processor = [RequestProcessor(_properties(message)) for message in batch]
    rows = [{name: bytearray(value) for name, (value, _) in message.fields.items()} for message in batch]
    return [
        Answer(
            body,
            context.get_response_content_type(index) or "",
            context.get_response_status(index)[0],
            context.get_response_headers(index),
        )
        for index, body in enumerate(handler.handle(rows, context))
    ]


def _properties(message: Message) -> dict[str, Any]:
    types = {name: {"content-type": content_type} for name, (_, content_type) in message.fields.items()}
    return {**types, **message.headers, "url_path": message.route.partition("?")[0]}
