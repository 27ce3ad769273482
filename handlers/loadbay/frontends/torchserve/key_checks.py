"""Checks the keys of TorchServe's frontend. On a mistake, it either carries on silently or crashes."""

import reprlib
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from loadbay.config.document import Document
from loadbay.config.schema import Settings
from loadbay.failures import Failure, Kind, Severity, did_you_mean
from loadbay.frontends.torchserve.keys import FRONTEND_KEYS, TORCHRUN_KEYS, Key

_TOP_LEVEL = {key.lower(): key for key in (*FRONTEND_KEYS, "loadbay", "models")}

Problem = tuple[Severity, tuple[str, ...], str]


def check_frontend(document: Document) -> Iterator[Failure]:
    data = document.data
    if document.exists and data is None:
        message = "The config is empty, on which TorchServe's frontend fails with a NullPointerException."
        hint = "Give it a key, such as `batchSize: 1`, or leave the file out."
        yield Failure(Kind.CONFIG_INVALID, message, hint=hint, where=f"{document.path.name}:1")
    if not isinstance(data, dict):
        return
    for line, what in document.refused:
        message = f"TorchServe's YAML parser refuses {what}."
        hint = (
            "Its frontend then loses every setting in this file, worker counts included. Rewrite the value."
        )
        yield Failure(Kind.CONFIG_INVALID, message, hint=hint, where=f"{document.path.name}:{line}")
    yield from check_values(document)
    yield from _failures(_conflicts(data), document)


def check_values(document: Document) -> Iterator[Failure]:
    """The mistakes that are such under any frontend."""
    if isinstance(document.data, dict):
        yield from _failures(_bad_values(document.data, FRONTEND_KEYS), document)
        yield from _failures(_misplaced_keys(document.data), document)


def _failures(problems: Iterator[Problem], document: Document) -> Iterator[Failure]:
    for severity, keys, message in problems:
        yield Failure(Kind.CONFIG_INVALID, message, severity=severity, where=document.where(*keys))


def _bad_values(data: Mapping[Any, Any], known: Mapping[str, Key], *parents: str) -> Iterator[Problem]:
    for name, value in data.items():
        keys = (*parents, str(name))
        if not isinstance(name, str):
            yield "error", keys, f"YAML reads a key as {name}, not text, which fails TorchServe. Quote it."
        elif name in known and not known[name].accepts(value):
            wrong = f"`{'.'.join(keys)}` should be {known[name].expected}, not {reprlib.repr(value)}."
            yield "error", keys, f"{wrong} TorchServe would ignore it."
        elif keys == ("torchrun",):
            yield from _bad_values(value, TORCHRUN_KEYS, name)
        elif parents and name not in known:
            yield "warning", keys, f"TorchServe ignores `{'.'.join(keys)}`.{did_you_mean(name, known)}"


def _misplaced_keys(data: Mapping[Any, Any]) -> Iterator[Problem]:
    """Other top-level keys are the user's, unless they look like a mistake."""
    for name in map(str, data):
        plain = name.lower().replace("_", "").replace("-", "")
        if name in Settings.model_fields and name not in ("version", "default"):
            yield "warning", (name,), f"`{name}` does nothing at the top level. Move it under `loadbay`."
        elif name != _TOP_LEVEL.get(plain) and len(plain) < 40:
            for near in get_close_matches(plain, _TOP_LEVEL, n=1, cutoff=0.82):
                if _TOP_LEVEL[near] not in data:
                    yield "warning", (name,), f"Nothing reads `{name}`. Did you mean `{_TOP_LEVEL[near]}`?"


def _conflicts(data: Mapping[Any, Any]) -> Iterator[Problem]:
    valid = {name: data[name] for name, key in FRONTEND_KEYS.items() if key.accepts(data.get(name))}
    least, most = valid.get("minWorkers"), valid.get("maxWorkers")
    if least is not None and "maxWorkers" not in data:
        ignored = "Without `maxWorkers`, `torchserve --models` ignores `minWorkers`"
        yield (
            "warning",
            ("minWorkers",),
            f"{ignored}, and starts a worker per vCPU. Add `maxWorkers: {least}`.",
        )
    if least and most is not None and least > most:
        yield "error", ("minWorkers",), f"`minWorkers` ({least}) is more than `maxWorkers` ({most})."
    if valid.get("asyncCommunication"):
        harm = "TorchServe keeps every request until its heap is full, and sends one client's error to others"
        yield "error", ("asyncCommunication",), f"Under `asyncCommunication`, {harm}. Add workers instead."
    if valid.get("continuousBatching") and valid.get("batchSize", 1) == 1:
        alone = "With a `batchSize` of 1, `continuousBatching` runs one request at a time"
        yield "warning", ("continuousBatching",), f"{alone}. Raise `batchSize`."
    if valid.get("deviceIds") and valid.get("deviceType", "").lower() == "cpu":
        yield "warning", ("deviceIds",), "`deviceIds` does nothing under `deviceType: cpu`."
    level, ranks = valid.get("parallelLevel"), valid.get("torchrun", {}).get("nproc-per-node", 1)
    if level and "torchrun" in valid and level != ranks:
        both = f"`parallelLevel` ({level}) and `torchrun.nproc-per-node` ({reprlib.repr(ranks)})"
        yield "error", ("parallelLevel",), f"{both} disagree, and the later one wins. Keep one."
