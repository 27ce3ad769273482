"""The models that a deployment starts with: those of its snapshot, or else those of `load_models`."""

import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from loadbay.failures import Failure, Kind
from loadbay.frontends.server.deployment.errors import ApiError
from loadbay.frontends.server.deployment.fetching import file_name, is_url, require_allowed
from loadbay.frontends.server.deployment.model_store import check_url, lay_out, locate
from loadbay.frontends.server.deployment.properties import Settings
from loadbay.frontends.server.deployment.registration import SNAPSHOT_KEYS, Registration, Tuning, tuning_of
from loadbay.frontends.server.deployment.snapshots import read_snapshot

_SUFFIXES = (".mar", ".model", ".tar.gz")


@dataclass(frozen=True)
class StartupModel:
    url: str
    path: Path
    name: str
    version: str
    tuning: Tuning
    is_default: bool
    is_loadbay: bool
    handler: str | None = None
    """The one that it was registered with, in place of its own."""


def startup_registrations(settings: Settings) -> list[Registration]:
    if snapshot := settings.text("model_snapshot"):
        return [
            Registration(
                state["marName"],
                name,
                handler=state.get("handler"),
                synchronous=False,
                restored=Tuning(*(state[key] for key in SNAPSHOT_KEYS)),
                is_default=str(state.get("defaultVersion")).lower() == "true",
            )
            for name, versions in read_snapshot(snapshot).items()
            for state in versions.values()
        ]
    return [
        Registration(url, name, synchronous=False, at_startup=True, fallback_name=_name_from_file(url))
        for name, url in _listed(settings)
    ]


def missing_from_snapshot(settings: Settings) -> Iterator[Failure]:
    """These stop the start, as under TorchServe. The next snapshot would forget the model."""
    for asked in startup_registrations(settings) if settings.text("model_snapshot") else ():
        try:
            locate(asked.url or "", settings, is_trusted=True)
        except ApiError:
            message = (
                f"The snapshot's model {asked.model_name} needs {asked.url}, which is not in the model store."
            )
            hint = "Put it back, or start with --ncs or --ts-config."
            yield Failure(
                Kind.ARTIFACT_MISSING, message, hint=hint, where=settings.file.name if settings.file else None
            )


def startup_models(settings: Settings) -> tuple[list[StartupModel], dict[str, str]]:
    """What the server would register, and by URL why any other cannot be described. Nothing is fetched."""
    found: dict[tuple[str, str], tuple[Registration, Path, Tuning, bool]] = {}
    defaults: dict[str, str] = {}
    left_out = {}
    for asked in startup_registrations(settings):
        url = asked.url or ""
        try:
            check_url(url)
            if is_url(url):
                require_allowed(url, settings.text("allowed_urls"))
                left_out[url] = "It is fetched when the server starts."
                continue
            path = locate(url, settings, is_trusted=True)
            with tempfile.TemporaryDirectory(prefix="loadbay-") as scratch:
                archive = lay_out(path, Path(scratch), asked, settings, weights=False)
        except ApiError as error:
            left_out[url] = str(error)
            continue
        name, version = archive.name, archive.version
        if (name, version) in found:
            left_out[url] = f"Model version {version} is already registered for model {name}"
            continue
        tuning = tuning_of(asked, name, version, archive.config, settings)
        found[name, version] = asked, path, tuning, archive.is_loadbay
        # The first is the default. TorchServe does not read `defaultVersion` in the `models` block.
        if asked.is_default or name not in defaults:
            defaults[name] = version
    models = [
        StartupModel(
            asked.url or "", path, name, version, tuning, defaults[name] == version, own, asked.handler
        )
        for (name, version), (asked, path, tuning, own) in found.items()
    ]
    return models, left_out


def _listed(settings: Settings) -> Iterator[tuple[str | None, str]]:
    text = settings.text("load_models")
    if text.lower() == "all":
        # In the folder's own order, as TorchServe takes them, since the first version becomes the default.
        for entry in os.scandir(settings.model_store):
            if not entry.name.startswith(".") and (entry.is_dir() or entry.name.endswith(_SUFFIXES)):
                yield None, entry.name
        return
    for item in map(str.strip, text.split(",")):
        name, equals, url = item.partition("=")
        if not equals or is_url(item):
            name, url = "", item
        if url:
            yield name or None, url


def _name_from_file(url: str) -> str:
    stem = re.sub(r"\.(mar|model)$", "", file_name(url.rstrip("/")))
    return re.sub(r"\W|^_", "_", stem, flags=re.ASCII)
