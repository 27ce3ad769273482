"""What the report says of a model's inputs and outputs, in the Open Inference Protocol's terms."""

from collections.abc import Iterator, Mapping
from typing import Any

from loadbay.models.tasks.oip_bytes import BYTES
from loadbay.models.tasks.task import Signature, bytes_signature

Entries = Mapping[str, Mapping[str, Any]]

OPENAI_ROUTES = {
    "text-generation": ("completions", "chat/completions", "responses"),
    "text-embedding": ("embeddings",),
    "text-ranking": ("rerank",),
    "automatic-speech-recognition": ("audio/transcriptions",),
}


def signature_of(name: str, models: Entries) -> Signature:
    """A split has the one that its members share. What is not known is an empty list."""
    first, *others = map(_own_signature, _members(name, models))
    return {side: first[side] if all(one[side] == first[side] for one in others) else [] for side in first}


def task_of(name: str, models: Entries) -> str | None:
    tasks = {entry.get("task") for entry in _members(name, models)}
    return tasks.pop() if len(tasks) == 1 else None


def takes_bytes(signature: Signature) -> bool:
    return signature["outputs"] == bytes_signature()["outputs"] and all(
        one["datatype"] == BYTES for one in signature["inputs"]
    )


def _members(name: str, models: Entries, seen: frozenset[str] = frozenset()) -> Iterator[Mapping[str, Any]]:
    """The workers' reports may be of different edits, so a member may be missing, or lead back here."""
    entry = models.get(name, {})
    if name in seen or not entry.get("split"):
        yield entry
        return
    for member in entry["split"]:
        yield from _members(member, models, seen | {name})


def _own_signature(entry: Mapping[str, Any]) -> Signature:
    """Before its load, only a model's task is known."""
    if "signature" in entry:
        return dict(entry["signature"])
    is_unknown = entry.get("task") in (None, "tensor", "handler", "split")
    return {"inputs": [], "outputs": []} if is_unknown else bytes_signature()
