"""Makes a `ModelSpec` of one entry, with the backends and tasks that are registered by now."""

from collections.abc import Collection, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import create_model

from loadbay.config import ModelSpec
from loadbay.config.document import Document
from loadbay.config.rules import entry_problems
from loadbay.config.schema import AnyCase
from loadbay.config.urls import is_url
from loadbay.config.validation import validate
from loadbay.failures import Failure, Kind, LoadError
from loadbay.files.huggingface.download import described_at
from loadbay.models.backends import registry as backends
from loadbay.models.tasks.registry import TASKS

_task_schemas: dict[object, type[ModelSpec]] = {}


def read_spec(name: str, entry: Any, document: Document, default_device: str) -> ModelSpec:
    """Raises `LoadError` for an unknown key or a value of the wrong type."""
    keys = _with_implied_task(entry, document)
    task = TASKS.get(_lower_case(keys.get("task"))) if isinstance(keys, dict) else None
    schema = entry_schema(task.new_keys if task else {})
    valid = validate(schema, keys, document, "models", name)
    if unclear := document.unclear_options.get(name):
        message = f"YAML 1.1 and 1.2 read the option `{unclear.text[:40]}` differently."
        hint = "Write `true`, `false` or a number with no leading zero. Put text in quotes."
        where = f"{document.name}:{unclear.line}"
        raise LoadError(Failure(Kind.CONFIG_INVALID, message, hint=hint, where=where))
    # The schema is made at run time, so its instances could not be pickled for another process.
    spec = ModelSpec.model_construct(valid.model_fields_set, **dict(valid))
    spec.placed(name, document, TASKS[spec.task], default_device, entry)
    if spec.isolate is None and backends.needs_process(spec):
        return spec.model_copy(update={"isolate": True})
    return spec


def read_entry(spec: ModelSpec, changes: Mapping[str, str], document: Document) -> ModelSpec:
    """The same entry with other files, and the task that those imply now. Raises `LoadError`."""
    again = read_spec(spec.name, spec.entry | changes, document, spec.wanted_device).made_from(spec.source)
    if failures := contradictions(again, [*spec.needs, spec.shadow or ""]):
        raise LoadError(*failures)
    return again


def entry_schema(new_keys: Mapping[str, Any]) -> type[ModelSpec]:
    """`ModelSpec` with these further keys, and only the registered names for `backend` and `task`."""
    common = _common_schema(tuple(backends.names()), tuple(TASKS))
    if not new_keys:
        return common
    key = (common, repr(new_keys))  # A default need not be hashable.
    if key not in _task_schemas:
        _task_schemas[key] = create_model("ModelSpec", __base__=common, **new_keys)
    return _task_schemas[key]


@cache
def _common_schema(backend_names: tuple[str, ...], task_names: tuple[str, ...]) -> type[ModelSpec]:
    fields: dict[str, Any] = {
        "backend": (Annotated[Literal[backend_names] | None, AnyCase], None),
        "task": (Annotated[Literal[task_names], AnyCase], "tensor"),
    }
    doc, strict = "One entry of `models`.", {"extra": "forbid"}
    return create_model("ModelSpec", __base__=ModelSpec, __doc__=doc, __cls_kwargs__=strict, **fields)


def implied_task(backend: str, folder: Path, path: str | None) -> str | None:
    """The task of an entry that names none, from its `backend` and its `path`, which may be a hub name."""
    asked = [backends.named(name) for name in backends.names() if backend in ("", name)]
    if backend and asked and len(asked[0].tasks) == 1:
        return asked[0].tasks[0]
    if not (asked and path):
        return None
    files = described_at(folder, path)
    return next(filter(None, (one.implied_task(files) for one in asked)), None)


def _with_implied_task(entry: Any, document: Document) -> Any:
    if not isinstance(entry, dict) or entry.get("task"):
        return entry
    if entry.get("handler"):
        return entry | {"task": "handler"}
    if entry.get("class") or "split" in entry:
        return entry
    path = entry["path"] if isinstance(entry.get("path"), str) else None
    if path and (document.url or is_url(path)):
        # Until it has been downloaded, only an archive is known by its name.
        name = path.partition("?")[0].rpartition("/")[2]
        path = name if "." in name else None
    task = implied_task(_lower_case(entry.get("backend")), document.path.parent, path)
    return entry | {"task": task} if task else entry


def _lower_case(name: Any) -> str:
    return str(name or "").strip().lower()


def contradictions(spec: ModelSpec, names: Collection[str]) -> list[Failure]:
    """The problems of one well-typed entry, given the names of all entries."""
    problems = list(entry_problems(spec, names))
    if spec.split is None and not spec.needs_download:  # The rest may depend on what its files are.
        problems += [*_backend_problems(spec), *_task_problems(spec)]
    return [
        Failure(Kind.CONFIG_INVALID, text, model=spec.name, where=spec.where(key)) for key, text in problems
    ]


def _backend_problems(spec: ModelSpec) -> Iterator[tuple[str, str]]:
    backend = backends.backend_for(spec)
    if backend.serves(spec):
        yield from backend.config_problems(spec)
    else:
        yield "backend", f"The backend {backend.name} cannot run the task {spec.task}."
    obstacle = spec.wants_process and backend.isolation_obstacle(spec)
    if obstacle:
        key = "isolate" if spec.isolate else "replicas"
        yield key, f"This model cannot run in a process of its own: {obstacle}. Remove `{key}`."
    if spec.training and not (spec.class_ or backend.keeps_training_mode):
        yield "training", f"`training` cannot reach a model of the backend {backend.name}. Remove it."
    if spec.training and (spec.optimize or spec.dtype) and not backend.applies_dtype:
        yield "training", "Tuning would turn training mode off. Remove `training`, or `optimize` and `dtype`."
    if spec.trust_remote_code and not backend.runs_remote_code:
        yield "trust_remote_code", f"The backend {backend.name} never runs code from a model's folder."
    if spec.task_type.needs_tokenizer and not spec.tokenizer and not backend.checks_tokenizer:
        yield "task", f"The task {spec.task} needs a `tokenizer`: a tokenizer.json, or its folder."


def _task_problems(spec: ModelSpec) -> Iterator[tuple[str, str]]:
    task = spec.task_type
    for key in sorted(spec.model_fields_set - set(task.keys)):
        if owners := [other.name for other in TASKS.values() if key in other.keys]:
            yield key, f"`{key}` belongs to the task {' or '.join(owners)}, but this model's is {spec.task}."
    if not task.takes_warmup_shapes and not isinstance(spec.warmup, str | None):
        yield "warmup", f"The task {spec.task} makes its own sample. Remove `warmup`, or name a sample file."
    if task.rules:
        yield from task.rules(spec)
