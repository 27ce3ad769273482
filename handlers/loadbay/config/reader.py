"""Reads a parsed config as far as its entries. `checks/config_entries.py` makes specs of those."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from loadbay.config.allocator import check_allocator
from loadbay.config.deployment import Deployment
from loadbay.config.document import Document
from loadbay.config.example import is_example, read_example
from loadbay.config.schema import ModelSpec, Settings
from loadbay.config.validation import validate
from loadbay.failures import Failure, Kind, LoadError, did_you_mean, printable

CONFIG_NAME = "model-config.yaml"

Discover = Callable[[Path], Mapping[str, str]]
"""For a config without `models`: the names and paths of the model files in a folder."""
Entries = dict[str, tuple[Any, Document]]
"""By name, each entry as it was written, with the file that has it."""


@dataclass(frozen=True)
class Config:
    """All that a config says, and all that is wrong with it."""

    document: Document
    settings: Settings = field(default_factory=Settings)
    models: Mapping[str, ModelSpec | None] = field(default_factory=dict)
    """Every entry in the file's order; `None` for one that could not be read."""
    failures: tuple[Failure, ...] = ()
    """What is wrong under `loadbay` and `models`, or with the file as a whole."""
    entries: Entries = field(default_factory=dict)

    @property
    def folder(self) -> Path:
        return self.document.path.parent

    @property
    def specs(self) -> dict[str, ModelSpec]:
        """The entries that could be read."""
        return {name: spec for name, spec in self.models.items() if spec}

    def other_failures(self) -> Iterator[Failure]:
        """What is wrong in the rest of the file, which stops no model."""
        yield from _duplicates(self.document, ours=False)
        for one in self.document.pasted:
            message, where = f"YAML reads {one.what} as text.", f"{self.document.path.name}:{one.line}"
            yield Failure(Kind.CONFIG_INVALID, message, severity="warning", hint=one.fix, where=where)

    @property
    def deployment(self) -> Deployment:
        return self.document.deployment


def read_sections(document: Document, discover: Discover, repository: Document | None = None) -> Config:
    config = _from_document(document, discover, repository)
    for one in filter(None, [document, repository]):
        config = replace(config, failures=tuple(with_pasted(failure, one) for failure in config.failures))
    return config


def with_pasted(failure: Failure, document: Document) -> Failure:
    """A pasted character explains a failure of its own line, or of the key that its line belongs to."""
    for one in document.pasted:
        if failure.where in [f"{document.name}:{line}" for line in (one.line, one.line - 1)]:
            return replace(
                failure, message=f"{failure.message} Line {one.line} has {one.what}.", hint=one.fix
            )
    return failure


def _from_document(document: Document, discover: Discover, repository: Document | None) -> Config:
    data = {} if document.data is None else document.data
    if not isinstance(data, dict):
        return Config(document, failures=(_invalid("The config should be a mapping of keys.", document),))

    failures = list(_duplicates(document, ours=True))
    settings = _read_settings(data.get("loadbay"), document, failures)
    failures += check_allocator(settings.allocator, document)
    if "models" in data:
        entries = data["models"]
    elif is_example(data):
        try:
            document, entries = read_example(document)
        except LoadError as error:
            return Config(document, settings, failures=(*failures, *error.failures))
    elif misplaced := next(_misplaced_models(data, document), None):
        return Config(document, settings, failures=(*failures, misplaced))
    elif settings.repository:
        entries = {}
    else:
        entries = {stem: {"path": path} for stem, path in discover(document.path.parent).items()}
    if not isinstance(entries, dict) or not (entries or settings.repository or document.host):
        return Config(document, settings, failures=(*failures, _no_models(data, document)))

    models = _named(entries, document)
    if repository:
        models |= _read_repository(repository, models, failures)
    if settings.default is not None and settings.default not in models:
        message = f"`default` names `{settings.default}`, which is not a model here."
        failure = _invalid(message + did_you_mean(settings.default, models), document, "loadbay", "default")
        failures.append(replace(failure, severity="warning") if settings.repository else failure)
    return Config(document, settings, failures=tuple(failures), entries=models)


def _read_settings(data: Any, document: Document, failures: list[Failure]) -> Settings:
    try:
        return validate(Settings, data, document, "loadbay")
    except LoadError as error:
        failures += error.failures
    # The valid keys still hold: a typo beside `on_failure: exit` must not turn that off.
    settings = Settings()
    for key, value in data.items() if isinstance(data, dict) else ():
        try:
            valid = validate(Settings, {key: value}, document)
        except LoadError:
            continue
        settings = settings.model_copy(update={key: getattr(valid, key)})
    return settings


def _read_repository(document: Document, taken: Collection[str], failures: list[Failure]) -> Entries:
    entries = _named(document.data["models"], document)
    for name in sorted(entries.keys() & set(taken)):
        message = f"The archive has a model `{name}` too, so the repository's is left out. Rename one."
        failures.append(replace(_invalid(message, document, "models", name), severity="warning"))
        del entries[name]
    failures += (one for one in _duplicates(document, ours=True) if one.model in entries)
    return entries


def _named(entries: Mapping[Any, Any], document: Document) -> Entries:
    return {printable(str(key)): (entry, document) for key, entry in entries.items()}


def _duplicates(document: Document, *, ours: bool) -> Iterator[Failure]:
    for duplicate in document.duplicates:
        section, *inner = duplicate.keys
        if ours == (section in ("loadbay", "models")):
            yield Failure(
                Kind.CONFIG_INVALID,
                f"Duplicate key `{duplicate.keys[-1]}`: line {duplicate.first_line} has it too.",
                hint="YAML would silently keep only the last. Remove or rename one.",
                model=printable(inner[0]) if section == "models" and inner else None,
                where=f"{document.name}:{duplicate.line}",
            )


def _misplaced_models(data: Mapping[Any, Any], document: Document) -> Iterator[Failure]:
    """Finds entries that are outside `models`. Their files would otherwise be served without their keys."""
    for key, value in data.items():
        if key in ("path", "class", "task") or (key != "loadbay" and _holds_entries(value)):
            message = (
                f"There is no `models` section, so nothing reads `{key}`.{did_you_mean(str(key), ['models'])}"
            )
            hint = "Write `models:`, each model's name under that, and its keys under the name."
            yield replace(_invalid(message, document, str(key)), hint=hint)


def _holds_entries(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(isinstance(one, dict) and not {"path", "class"}.isdisjoint(one) for one in [value, *inner])


def _no_models(data: Mapping[Any, Any], document: Document) -> Failure:
    if "models" in data:
        return _invalid("`models` should map at least one name to its settings.", document, "models")
    return Failure(
        Kind.ARTIFACT_MISSING,
        "There is no `models` section, and no TorchScript, .pt2 or ONNX file to serve without one.",
        hint="Write a config with `loadbay init FILE...`, and give it to the archiver with --config-file.",
        where=document.where(),
    )


def _invalid(message: str, document: Document, *keys: str) -> Failure:
    return Failure(Kind.CONFIG_INVALID, message, where=document.where(*keys))
