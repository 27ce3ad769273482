"""A TorchServe deployment as `check` and `init` see it: its models, what is refused, and what changes."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from loadbay.failures import Failure, Kind, LoadError, errors
from loadbay.frontends.server.deployment.fetching import is_allowed, is_url
from loadbay.frontends.server.deployment.properties import Flags, Settings, resolve
from loadbay.frontends.server.deployment.snapshots import newest_snapshot
from loadbay.frontends.server.deployment.startup import StartupModel, startup_models
from loadbay.host.properties import json_section

ModelStore = Annotated[
    str | None,
    typer.Option("--model-store", metavar="DIR", help="With a config.properties: as torchserve's."),
]
Models = Annotated[
    list[str] | None,
    typer.Option("--models", metavar="[NAME=]FILE,...", help="With a config.properties: as torchserve's."),
]

_USUAL_TIMEOUT = 120


@dataclass(frozen=True)
class ExistingDeployment:
    settings: Settings
    models: Sequence[StartupModel] = ()
    failures: Sequence[Failure] = ()

    def changes(self) -> Iterator[str]:
        """What `loadbay serve --start` would do otherwise than TorchServe, or than the file suggests."""
        settings = self.settings
        if settings.passed_over:
            yield f"These concern only the JVM, and are passed over: {', '.join(settings.passed_over)}."
        if settings.properties and not settings.text("allowed_urls"):
            yield "No archive is fetched from a URL, since `allowed_urls` is not set."
        if settings.text("workflow_store") and not settings.flag("enable_model_api"):
            yield "Registering a workflow needs `enable_model_api` or --enable-model-api."
        yield from self.surprises()

    def surprises(self) -> Iterator[str]:
        """Where the running deployment may differ from what the file says."""
        settings = self.settings
        if settings.text("model_snapshot"):
            return
        for model in self.models:
            block = json_section(settings.text("models"), model.name, model.version) or {}
            if str(block.get("defaultVersion")).lower() == "true" and not model.is_default:
                yield (
                    f"{model.name} {model.version} has `defaultVersion`, which TorchServe ignores there. "
                    "The default is the first version in `load_models`."
                )
        if snapshot := newest_snapshot(settings.logs):
            yield f"Changes made through the management API are not in this file, but in {snapshot}."


def is_properties(path: Path) -> bool:
    """A snapshot is one too."""
    return path.suffix.lower() in (".properties", ".cfg") and not os.path.isdir(path)  # noqa: PTH112


def refuse_stray_flags(store: str | None, models: Sequence[str] | None) -> None:
    if store or models:
        raise typer.BadParameter("--model-store and --models go with a config.properties.")


def read_deployment(file: Path, store: str | None, models: Sequence[str] | None) -> ExistingDeployment:
    variables = {name: value for name, value in os.environ.items() if name != "TS_CONFIG_FILE"}
    try:
        settings = resolve(Flags(str(file), store, models=models or ()), variables)
    except LoadError as error:
        return ExistingDeployment(Settings({}), failures=error.failures)
    failures = list(settings.problems())
    if errors(failures):
        return ExistingDeployment(settings, failures=failures)
    found, left_out = startup_models(settings)
    for url, reason in left_out.items():
        if is_url(url) and is_allowed(url, settings.text("allowed_urls")):
            message = f"{url} was not read. {reason}"
            failures.append(Failure(Kind.ARTIFACT_MISSING, message, severity="warning", where=file.name))
        else:
            failures.append(Failure(Kind.CONFIG_INVALID, f"{url} would not load. {reason}", where=file.name))
    return ExistingDeployment(settings, found, failures)


def entry_name(model: StartupModel) -> str:
    return model.name if model.is_default else f"{model.name}-{model.version}"


def entry_keys(model: StartupModel, settings: Settings) -> dict[str, Any]:
    """The keys, other than `path`, with which an entry runs the archive as the deployment does."""
    tuning = model.tuning
    keys: dict[str, Any] = {"model_name": model.name, "batch_size": max(1, tuning.batch_size)}
    if tuning.batch_size > 1:
        keys["max_batch_delay"] = tuning.max_batch_delay
    keys["replicas"] = max(1, tuning.min_workers)
    if not tuning.min_workers:
        keys["load"] = "lazy"
    for key, seconds in (("timeout", tuning.response_timeout), ("load_timeout", tuning.startup_timeout)):
        if seconds != _USUAL_TIMEOUT:
            keys[key] = seconds
    if model.handler:
        keys["handler"] = model.handler
    if settings.flag("install_py_dep_per_model"):
        keys["install_requirements"] = True
    return keys
