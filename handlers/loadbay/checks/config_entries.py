"""Reads a config together with its models' specs. A faulty entry costs that model only."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from loadbay.checks.raised import check_failures
from loadbay.config import CONFIG_NAME, Config, ModelSpec
from loadbay.config.deployment import Deployment
from loadbay.config.document import Document
from loadbay.config.parsing import read_document
from loadbay.config.reader import Discover, read_sections, with_pasted
from loadbay.config.rules import cycles
from loadbay.failures import Failure, LoadError
from loadbay.models.specs import contradictions, read_spec


def read_config(
    folder: Path,
    name: str | None,
    discover: Discover,
    deployment_of: Callable[[Document], Deployment] = lambda _: Deployment(),
) -> Config:
    """Read the file `name`, if there is one. To find an entry's task, this may ask the hub."""
    document, failures = Document(folder / (name or CONFIG_NAME)), None
    try:
        document = read_document(document.path) if name else document
    except LoadError as error:
        failures = error.failures
    document = replace(document, own_deployment=deployment_of(document))
    return Config(document, failures=failures) if failures else config_of(document, discover)


def config_of(document: Document, discover: Discover, repository: Document | None = None) -> Config:
    """`repository` is a config that has `models`. They join the document's own."""
    config = read_sections(document, discover, repository)
    models: dict[str, ModelSpec | None] = dict.fromkeys(config.entries)
    failures: list[Failure] = []
    for name, (entry, file) in config.entries.items():
        try:
            spec = read_spec(name, entry, file, config.settings.device)
            found = contradictions(spec, models)
            models[name] = spec
        except Exception as error:
            found = list(error.failures) if isinstance(error, LoadError) else check_failures(error)
        for failure in found:
            where = failure.where or file.where("models", name)
            failures.append(with_pasted(replace(failure, model=name, where=where), file))
    config = replace(config, models=models)
    return replace(config, failures=(*config.failures, *failures, *cycles(config.specs)))
