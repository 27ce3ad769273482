"""Checks the handler and each `class` from their source. Nothing is imported."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from loadbay.config import Config
from loadbay.failures import Failure, Kind, LoadError, did_you_mean
from loadbay.files.formats.manifest import MANIFEST
from loadbay.files.formats.python_source import entry_point_problem, handler_module, locate, read_source

_USE_MULTI_HANDLER = "Give the archiver loadbay's multi_handler.py as --handler, as `loadbay pack` does."


def check_classes(config: Config) -> Iterator[Failure]:
    read = cache(read_source)
    for spec in config.specs.values():
        if not spec.class_ or spec.document.url:
            continue
        module, _, name = spec.class_.partition(":")
        try:
            if (source := read(module, spec.folder)) and source.lacks(name):
                message = f"`{module}` has no class `{name}`.{did_you_mean(name, source.names)}"
                yield Failure(Kind.CONFIG_INVALID, message, model=spec.name, where=spec.where("class"))
        except LoadError as error:
            yield from (
                replace(f, model=spec.name, where=f.where or spec.where("class")) for f in error.failures
            )


def check_handler(handler: str, folder: Path) -> Iterator[Failure]:
    module = handler_module(handler)
    try:
        source = read_source(module, folder)
    except LoadError as error:
        if error.failures[0].kind is Kind.DEPENDENCY_MISSING:
            message = f"The handler {handler} is not in the archive."
            if ".py" not in handler and locate(f"ts.torch_handler.{module}", folder):
                message = f"The handler is TorchServe's own {module}, which does not run loadbay."
            yield Failure(Kind.ARTIFACT_MISSING, message, hint=_USE_MULTI_HANDLER, where=MANIFEST)
        else:
            yield from error.failures
        return
    if source is None:
        return
    if problem := entry_point_problem(handler, source):
        yield Failure(Kind.CONFIG_INVALID, problem, hint=_USE_MULTI_HANDLER, where=f"{module}.py")
    elif source.lacks("loadbay") and source.lacks("multi_handler"):
        message = f"{module}.py does not import loadbay, so it may never read `models`."
        yield Failure(
            Kind.CONFIG_INVALID, message, severity="warning", hint=_USE_MULTI_HANDLER, where=f"{module}.py"
        )
