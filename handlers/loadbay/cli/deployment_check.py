"""`loadbay check config.properties`: checks each archive of a deployment, and shows how it would run."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from rich.table import Table
from rich.text import Text

from loadbay.checks.offline import CheckResult, LoadCheck, examine
from loadbay.checks.plan import make_plan
from loadbay.cli.display import out
from loadbay.cli.existing_deployment import ExistingDeployment, entry_keys, entry_name
from loadbay.cli.names import unique_names
from loadbay.config import CONFIG_NAME, Config
from loadbay.config.document import Document
from loadbay.failures import Failure, Kind, printable
from loadbay.frontends.server.checks import OwnServer
from loadbay.frontends.server.deployment.properties import Settings
from loadbay.frontends.server.deployment.registration import SNAPSHOT_KEYS

_DAY = 86_400


def examine_deployment(deployment: ExistingDeployment, load_check: LoadCheck | None) -> CheckResult:
    """The plan leaves out archives that loadbay packed, since each is an engine of its own."""
    shared = _examine_shared(deployment, load_check)
    others = (*_in_packed(deployment, load_check), *_in_certificate(deployment.settings))
    return replace(shared, failures=(*deployment.failures, *shared.failures, *others))


def _in_certificate(settings: Settings) -> Iterator[Failure]:
    """OpenSSL refuses some keys that Java takes, such as RSA of 1024 bits."""
    if not settings.uses_tls:
        return
    from loadbay.frontends.server.deployment.running import tls_of  # most checks need no HTTP server

    try:
        if tls := tls_of(settings):
            tls.context()
    except OSError as error:
        message = f"`certificate_file` and `private_key_file` cannot be used: {error}"
        hint = "They must be PEM files, with no password, and an RSA key needs 2048 bits."
        yield Failure(
            Kind.CONFIG_INVALID, message, hint=hint, where=settings.file.name if settings.file else None
        )


def _examine_shared(deployment: ExistingDeployment, load_check: LoadCheck | None) -> CheckResult:
    models = [model for model in deployment.models if not model.is_loadbay]
    if not models:
        return CheckResult((), make_plan(Config(Document(Path(CONFIG_NAME)))))
    named = dict(zip(unique_names(map(entry_name, models)), models, strict=True))
    entries = {
        name: {"path": str(model.path), **entry_keys(model, deployment.settings)}
        for name, model in named.items()
    }
    with tempfile.TemporaryDirectory(prefix="loadbay-") as scratch:
        config = {"responseTimeout": _DAY, "models": entries}
        Path(scratch, CONFIG_NAME).write_text(yaml.safe_dump(config, sort_keys=False))
        result = examine(Path(scratch), OwnServer(), load_check)

    def placed(failure: Failure) -> Failure:
        """The reader has no such config."""
        if not (failure.where or "").startswith(CONFIG_NAME):
            return failure
        return replace(failure, where=named[failure.model].url if failure.model in named else None)

    return replace(result, failures=tuple(map(placed, result.failures)))


def _in_packed(deployment: ExistingDeployment, load_check: LoadCheck | None) -> Iterator[Failure]:
    for model in deployment.models:
        if model.is_loadbay:
            for failure in examine(model.path, OwnServer(), load_check).failures:
                yield replace(failure, where=f"{model.url}: {failure.where}" if failure.where else model.url)


def deployment_facts(deployment: ExistingDeployment) -> dict[str, Any]:
    models = [
        {
            "modelName": one.name,
            "modelVersion": one.version,
            "modelUrl": one.url,
            "defaultVersion": one.is_default,
        }
        | dict(zip(SNAPSHOT_KEYS, one.tuning, strict=True))
        for one in deployment.models
    ]
    return {"models": models, "changes": list(deployment.changes())}


def show_deployment(deployment: ExistingDeployment) -> None:
    if deployment.models:
        table = Table("model", "version", "workers", "batch", "delay", "timeout", box=None, pad_edge=False)
        table.columns[0].overflow = "fold"
        for model in deployment.models:
            tuning, version = model.tuning, model.version + (" (default)" if model.is_default else "")
            times = f"{tuning.max_batch_delay} ms", f"{tuning.response_timeout} s"
            cells = model.name, version, tuning.min_workers, tuning.batch_size, *times
            table.add_row(*(Text(printable(str(cell))) for cell in cells))
        out.print(table, soft_wrap=False)
        out.print()
    elif not deployment.failures:
        out.print("It starts with no models. If your command has --models, give it here too.\n")
    for change in deployment.changes():
        out.print(f"{printable(change)}\n")
