"""Checks one model's files, and that its task has what it needs."""

import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from loadbay.checks.missing import missing
from loadbay.checks.raised import check_failures
from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError
from loadbay.files.file_id import file_id
from loadbay.files.formats.file_faults import sound_format
from loadbay.files.formats.identify import COPY_AGAIN, files_under
from loadbay.files.formats.labels import read_labels
from loadbay.files.formats.tokenizer import find_tokenizer
from loadbay.models.backends.base import Backend
from loadbay.models.backends.registry import backend_for
from loadbay.models.backends.settings import read_settings

_WEIGHT_SUFFIXES = {".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".onnx", ".gguf"}


def check_model(spec: ModelSpec, *, digest: bool = False) -> Iterator[Failure]:
    """All that is wrong with the model. If one check raises, the others still run."""
    if spec.split or spec.needs_download:
        return
    backend = backend_for(spec)
    checks: dict[str, Callable[[ModelSpec], Iterable[Failure]]] = {
        "path": partial(_weights, backend),
        **({} if spec.path else {"handler": backend.check}),
        "labels": _labels,
        "tokenizer": partial(_tokenizer, backend),
        "folder_settings": partial(_settings, backend),
        "warmup": _sample,
        "task": partial(_packages, backend),
        **({"sha256": _digest} if digest else {}),
    }
    try:
        yield from backend.check_host(spec)
    except Exception as error:
        yield from (replace(one, model=spec.name, where=spec.device_where) for one in check_failures(error))
    not_files = {"task", "sha256", "handler", *(["path"] if backend.is_remote(spec) else [])}
    for key, check in checks.items():
        try:
            name = getattr(spec, key)
            if key not in not_files and isinstance(name, str) and not (spec.folder / name).exists():
                yield missing(spec, key, name)
            elif name:
                yield from check(spec)
        except PermissionError as error:
            message = f"{Path(error.filename or name).name} may not be read."
            hint = "Give the user that runs the server read access to it and to its folders."
            yield Failure(Kind.PERMISSION_DENIED, message, hint=hint, model=spec.name, where=spec.where(key))
        except Exception as error:
            yield from (
                replace(f, model=spec.name, where=f.where or spec.where(key)) for f in check_failures(error)
            )


def _weights(backend: Backend, spec: ModelSpec) -> Iterator[Failure]:
    path = spec.folder / (spec.path or "")
    if backend.will_load(spec):
        yield from backend.check(spec)
    elif path.is_dir():
        for file in sorted(files_under(path)):
            if file.suffix in _WEIGHT_SUFFIXES and file.exists():
                try:
                    sound_format(spec, file, f"{spec.path}/{file.relative_to(path)}")
                except LoadError as error:
                    yield from error.failures
    else:
        sound_format(spec, path, spec.path)
        # A class may fill meta tensors itself, and read a file in any format or of any size.
        spared = (Kind.META_TENSOR, Kind.ARTIFACT_FORMAT)
        yield from (
            failure
            for failure in backend.check(spec)
            if failure.kind not in spared or failure.severity == "warning" or "training" in failure.details
        )


def _labels(spec: ModelSpec) -> Iterable[Failure]:
    if isinstance(spec.labels, str):
        _refuse_damage(spec, "labels", spec.folder / spec.labels)
        read_labels(spec.folder / spec.labels, spec.where("labels"))
    return ()


def _tokenizer(backend: Backend, spec: ModelSpec) -> Iterator[Failure]:
    if backend.checks_tokenizer:
        return
    path = find_tokenizer(spec).path
    _refuse_damage(spec, "tokenizer", path)
    if not _looks_like_json_object(path):
        message = f"{path.name} is truncated, or is not a tokenizer.json."
        where = spec.where("tokenizer")
        yield Failure(Kind.ARTIFACT_CORRUPT, message, hint=COPY_AGAIN, model=spec.name, where=where)


def _settings(backend: Backend, spec: ModelSpec) -> Iterable[Failure]:
    if not backend.checks_tokenizer:
        read_settings(spec).max_length(spec, None)
    return ()


def _looks_like_json_object(path: Path) -> bool:
    """Only the ends are read, since a tokenizer.json can take longer to parse than its model to load."""
    with path.open("rb") as file:
        head = file.read(64)
        file.seek(max(0, path.stat().st_size - 64))
        return b"{" in head and file.read().rstrip().endswith(b"}")


def _sample(spec: ModelSpec) -> Iterator[Failure]:
    if isinstance(spec.warmup, str):
        path = spec.folder / spec.warmup
        if path.is_file():
            _refuse_damage(spec, "warmup", path)
        else:
            message, where = f"{spec.warmup} is not a file.", spec.where("warmup")
            yield Failure(Kind.ARTIFACT_MISSING, message, model=spec.name, where=where)


def _refuse_damage(spec: ModelSpec, key: str, path: Path) -> None:
    try:
        sound_format(spec, path, path.name)
    except LoadError as error:
        raise LoadError(*(replace(failure, where=spec.where(key)) for failure in error.failures)) from None


def _packages(backend: Backend, spec: ModelSpec) -> Iterator[Failure]:
    backend_modules = backend.requires if backend.will_load(spec) else {}
    for module, package in {"torch": "torch", **spec.task_type.requires, **backend_modules}.items():
        if not find_spec(module):
            name = module if package.startswith("loadbay[") else package
            user = spec.path if spec.path and module in backend_modules else f"The task {spec.task}"
            yield Failure(
                Kind.DEPENDENCY_MISSING,
                f"{user} needs {name}, which is not installed.",
                hint=f"Run `pip install {shlex.quote(package)}` in the server's environment.",
                model=spec.name,
                where=spec.where("task"),
                details={"module": module},
            )


def _digest(spec: ModelSpec) -> Iterator[Failure]:
    where = spec.where("sha256")
    if spec.file and spec.file.is_dir():
        message = f"`sha256` is the digest of one file, and {spec.path} is a folder."
        yield Failure(Kind.CONFIG_INVALID, message, model=spec.name, where=where)
    elif spec.file and spec.file.is_file():
        found = file_id(spec.file).sha256
        if found != spec.sha256:
            message = f"{spec.path} has the digest {found}, not the one that `sha256` gives."
            hint = "Copy the file again or, if it was meant to change, update `sha256`."
            details = {"expected": spec.sha256, "found": found}
            yield Failure(
                Kind.ARTIFACT_CORRUPT, message, hint=hint, model=spec.name, where=where, details=details
            )
