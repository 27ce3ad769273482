"""Names a model by its entry and the content of its files. The names are the same on any host."""

import hashlib
from contextlib import suppress
from functools import cache
from typing import Any

from loadbay.checks.model_files import all_files
from loadbay.config import ModelSpec
from loadbay.config.schema import FOLLOWED_IN_PLACE
from loadbay.files.file_id import file_id
from loadbay.files.huggingface.hub import hub_name, partial_snapshot
from loadbay.host.versions import installed


def model_id(spec: ModelSpec) -> str:
    """A digest that changes when any byte of its files does, or a key of its entry that needs a load."""
    contents = []
    for path in [] if spec.split else all_files(spec):
        with suppress(OSError):  # The model's check reports a file that cannot be read.
            if path.is_file():
                contents.append((path.name, file_id(path).sha256))
    on_hub = hub_name(spec)
    if on_hub and (snapshot := partial_snapshot(on_hub)):
        contents.append(("commit", snapshot.name))
    written = {key for key, value in spec.source.entry.items() if value is not None} - FOLLOWED_IN_PLACE
    return _digest(spec.source.model_dump(include=written | {"class_"}), contents)


def revision_id(model: str, peers: Any = None) -> str:
    """`model` is its `model_id`, and `peers` has the ids of what a pipeline is built on."""
    return _digest(model, peers)[:12]


def mark_name(spec: ModelSpec, model: str) -> str:
    """The file name of a model's crash marks. It changes with the ranks and torch, which may fix a crash."""
    return f"{spec.name[:100]}-{_digest(spec.name, model, spec.deployment.ranks, _torch_version())[:32]}.json"


@cache
def _torch_version() -> str | None:
    """Cached, since reading it costs a fifth of a small model's load."""
    return installed("torch")


def _digest(*values: Any) -> str:
    return hashlib.sha256(ascii(_in_order(list(values))).encode()).hexdigest()


def _in_order(value: Any) -> Any:
    if isinstance(value, dict):
        pairs = ((ascii(key), _in_order(item)) for key, item in value.items())
        return sorted(pairs, key=lambda pair: pair[0])
    return [*map(_in_order, value)] if isinstance(value, list) else value
