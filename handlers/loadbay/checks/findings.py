"""Checks one archive folder."""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from loadbay.checks.config_entries import read_config
from loadbay.checks.cpus import check_cpus
from loadbay.checks.followed_config import FollowedConfig
from loadbay.checks.frontend import Frontend
from loadbay.checks.manifest import Manifest, read_manifest
from loadbay.checks.models import check_model
from loadbay.checks.raised import check_failures
from loadbay.checks.remote_files import with_cached_copies
from loadbay.checks.versions import check_versions
from loadbay.config import CONFIG_NAME, Config
from loadbay.config.document import Document
from loadbay.failures import Failure, errors
from loadbay.files.formats.identify import discover


@dataclass(frozen=True)
class Findings:
    frontend: Frontend
    began_ns: int
    followed: FollowedConfig
    config: Config
    failures: tuple[Failure, ...]
    blocking: tuple[Failure, ...]
    """The errors of the config as a whole that stop every model from loading."""
    editable: list[Failure] = field(default_factory=list)
    """The failures of the config as a whole that an edit can put right."""


def inspect(
    folder: Path,
    frontend: Frontend,
    config_name: str | None = None,
    *,
    digest: bool = False,
    recall: bool = False,
    may_be_empty: bool = False,
) -> Findings:
    """Check the folder's manifest, its config, the versions and each model's files. Never raises.

    With `digest`, files are read whole and remote ones are looked for. With `recall`, a repository that
    cannot be read gives way to its last good state. With `may_be_empty`, `models: {}` is no fault.
    """
    began, config = time.time_ns(), Config(Document(folder / (config_name or CONFIG_NAME)))
    try:
        manifest = read_manifest(folder) if os.path.lexists(folder / "MAR-INF") else Manifest()
        config_name = config_name or manifest.config_name
        if config_name is None and os.path.lexists(folder / CONFIG_NAME):
            config_name = CONFIG_NAME
        started = read_config(folder, config_name, discover, frontend.deployment)
        followed = FollowedConfig(started, recall=recall, may_be_empty=may_be_empty)
    except Exception as error:
        failures = tuple(check_failures(error))
        return Findings(frontend, began, FollowedConfig(config, recall=False), config, failures, failures)
    config, editable = followed.config, followed.failures()
    config, remote = with_cached_copies(config) if digest else (config, [])
    own = (*(one for one in config.failures if one not in editable), *_guarded(check_versions, config))
    deployment = (
        *manifest.failures,
        *_guarded(frontend.check_keys, config),
        *_guarded(Config.other_failures, config),
        *_guarded(check_cpus, config),
    )
    files = (failure for spec in config.specs.values() for failure in check_model(spec, digest=digest))
    blocking = errors(failure for failure in own if failure.model is None)
    failures = (*own, *editable, *deployment, *remote, *files)
    return Findings(frontend, began, followed, config, failures, tuple(blocking), editable)


def can_serve(findings: Findings) -> bool:
    """Whether some model passed its check or may still arrive, and may serve without the others."""
    faulty = {failure.model for failure in errors(findings.failures)}
    specs = findings.config.specs
    if findings.config.settings.on_failure == "exit":
        return all(name in specs and not specs[name].required for name in faulty)
    may_arrive = findings.config.settings.repository or findings.followed.may_be_empty
    if may_arrive or any(spec.urls for spec in specs.values()):
        return not findings.blocking
    return None not in faulty and bool(specs.keys() - faulty)


def check_entries(config: Config, frontend: Frontend) -> list[Failure]:
    """Checks each entry against the frontend's keys and the installed packages. It reads no model's file."""
    checks = [check_versions, frontend.check_keys] if config.models else []
    return [failure for check in checks for failure in _guarded(check, config) if failure.model]


def _guarded(check: Callable[[Config], Iterable[Failure]], config: Config) -> list[Failure]:
    try:
        return list(check(config))
    except Exception as error:
        return check_failures(error)
