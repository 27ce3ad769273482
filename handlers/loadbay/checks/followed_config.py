"""An archive's config as it is now: its own file after any edits, joined with its repository's."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from loadbay.checks.config_entries import config_of
from loadbay.config import CONFIG_NAME, Config, ModelSpec, Settings
from loadbay.config.document import Document
from loadbay.config.urls import is_url, without_password
from loadbay.config.validation import validate
from loadbay.failures import Failure, Kind, LoadError, errors, listed
from loadbay.files.formats.identify import discover
from loadbay.files.watching.config_file import ConfigFile, RemoteConfigFile
from loadbay.host.cache_dir import cache_dir

SOURCE_FILE = "MAR-INF/loadbay-source"
"""In an archive of links that `loadbay serve` has made, the path of the folder that it serves."""
REPOSITORY_CONFIG = f"repository/{CONFIG_NAME}"
"""What messages call a repository's config."""


class FollowedConfig:
    def __init__(self, started: Config, *, recall: bool, may_be_empty: bool = False) -> None:
        """With `recall`, a file that cannot be used gives way to its last good state."""
        self.may_be_empty = may_be_empty
        if may_be_empty and _data(started.document).get("models") == {}:
            # It is read as an edit would be, which may leave no models.
            started = config_of(replace(started.document, host=started.document), discover)
        self._started = self.config = started
        self._refused: list[Failure] = []
        host, path, memory = started.document, started.document.path, None
        if (started.folder / SOURCE_FILE).is_file():
            path = Path(os.fsdecode((started.folder / SOURCE_FILE).read_bytes()), path.name)
            memory = started.folder / "MAR-INF/loadbay-last-good.yaml"
        self._own = ConfigFile(Document(path, host=host), memory, host)
        self._own_in_use = host
        self._repository = _repository(started, path.parent)
        self.files = [self._own, *filter(None, [self._repository])]
        self.has_memory = bool(memory or self._repository)
        # Any other archive's own config has been read just now.
        unread = self.files if memory and path.exists() else self.files[1:]
        for file in unread:
            file.read()
            if file.problems and recall:
                file.document = self._with_settings(file.last_good(), file) or file.document
        if unread and not _blocking(started):
            self.update()

    def update(self) -> None:
        """Join the files as they were last read. An edit with a fault outside the entries is ignored."""
        own = self._with_started_settings(self._own.document or self._own_in_use)
        repository = self._repository.document if self._repository else None
        config = config_of(own, self._discover, repository)
        if refused := _blocking(config):
            config = config_of(self._own_in_use, self._discover, repository)
        else:
            self._own_in_use = own
        self._refused, self.config = refused, replace(config, document=self._started.document)

    def failures(self) -> list[Failure]:
        """The failures of the config as a whole that an edit can put right."""
        if _blocking(self._started):
            return []
        failures = [*self._file_failures(), *(one for one in self.config.failures if one.model is None)]
        if not (self.config.models or self.may_be_empty or errors(failures)):
            where = REPOSITORY_CONFIG if self._repository else CONFIG_NAME
            failures.append(Failure(Kind.CONFIG_INVALID, "There are no models to serve.", where=where))
        return failures

    def _file_failures(self) -> Iterator[Failure]:
        for problem in (*self._own.problems, *self._refused):
            yield _as_refused(problem)
        yield from self._need_a_new_worker()
        repository = self._repository
        if not repository:
            return
        for problem in repository.problems:
            if problem.kind is Kind.ARTIFACT_MISSING and not problem.hint:
                problem = replace(
                    problem, hint=_missing_repository_hint(self._started.settings.repository or "")
                )
            yield _as_refused(problem) if repository.document else replace(problem, details={"remote": True})
        written = repository.document.data if repository.document else {}
        if unread := [key for key in ("loadbay", *self._started.deployment.keys) if key in written]:
            message = (
                f"Only `models` is read from a repository. Put {_keys(unread)} in the archive's own config."
            )
            yield Failure(Kind.CONFIG_INVALID, message, severity="warning", where=REPOSITORY_CONFIG)

    def last_good(self) -> dict[str, ModelSpec]:
        """For each model, the entry with which an earlier worker last had it working."""
        own, repository = self._own.last_good(), self._repository.last_good() if self._repository else None
        if not (own or repository):
            return {}
        own = self._with_settings(own, self._own) or self._own_in_use
        then, now = config_of(own, self._discover, repository), self.config.models
        faulty = {failure.model for failure in errors(then.failures)}
        return {
            name: spec
            for name, spec in then.specs.items()
            if name in now and name not in faulty and now.keys() >= set(spec.needs)
        }

    def remember(self, working: Mapping[str, ModelSpec]) -> None:
        for file in self.files:
            if file.document:
                file.remember(
                    {name: spec.entry for name, spec in working.items() if file.owns(spec.document)}
                )

    def _discover(self, _: Path) -> dict[str, str]:
        """Looks in the archive, since the folder that it was made from may hold other files too."""
        return discover(self._started.folder)

    def _with_settings(self, recalled: Document | None, file: ConfigFile) -> Document | None:
        if not recalled or file is not self._own:
            return recalled
        return replace(recalled, data=_data(self._started.document) | recalled.data)

    def _with_started_settings(self, edited: Document) -> Document:
        """Of the keys under `loadbay`, only `default` follows an edit."""
        if not isinstance(edited.data, dict):
            return edited
        settings = _settings(self._started.document) | {"default": _settings(edited).get("default")}
        return replace(edited, data=edited.data | {"loadbay": settings})

    def _need_a_new_worker(self) -> Iterator[Failure]:
        then, now = self._started.document, self._own.document or self._started.document
        frontend_keys = [key for key in then.deployment.keys if _data(then).get(key) != _data(now).get(key)]
        before, after = _settings(then), _settings(now)
        changed = [key for key in before | after if key != "default" and before.get(key) != after.get(key)]
        ours = [f"loadbay.{key}" for key in changed]
        try:
            validate(Settings, after if changed else {}, now, "loadbay")
        except LoadError as error:  # A restart is no advice here, since the new worker would refuse them.
            ours = []
            for fault in error.failures:
                message = f"The keys under `loadbay` keep their old values. {fault.message}"
                yield replace(fault, severity="warning", message=message)
        if keys := [*frontend_keys, *ours]:
            message = f"A change to {_keys(keys)} needs a new worker, so the old value still holds."
            hint = "Restart the server, or release a new version of the archive."
            yield Failure(Kind.CONFIG_INVALID, message, severity="warning", hint=hint, where=now.name)


def _repository(config: Config, folder: Path) -> ConfigFile | None:
    given = config.settings.repository
    if not given:
        return None
    location = without_password(given).rstrip("/") if is_url(given) else str((folder / given).absolute())
    memory = cache_dir("repositories") / f"{hashlib.sha256(os.fsencode(location)).hexdigest()[:24]}.yaml"
    place = Document(folder / given / CONFIG_NAME, label=REPOSITORY_CONFIG, host=config.document)
    if is_url(given):
        return RemoteConfigFile(replace(place, path=memory.with_suffix("") / CONFIG_NAME, url=given), memory)
    return ConfigFile(place, memory)


def _missing_repository_hint(repository: str) -> str:
    if Path(repository).is_absolute():
        return f"Put one in {repository}, or correct `loadbay.repository`."
    return f"Put one in {repository}. To keep it outside a packed archive, give an absolute path."


def _blocking(config: Config) -> list[Failure]:
    return errors(failure for failure in config.failures if failure.model is None)


def _as_refused(failure: Failure) -> Failure:
    message = (
        f"The config cannot be used as it is now, so its last good state still serves. {failure.message}"
    )
    return replace(failure, severity="warning", message=message)


def _data(document: Document) -> dict[Any, Any]:
    return document.data if isinstance(document.data, dict) else {}


def _settings(document: Document) -> dict[Any, Any]:
    settings = _data(document).get("loadbay")
    return settings if isinstance(settings, dict) else {}


def _keys(keys: list[str]) -> str:
    return listed([f"`{key}`" for key in keys])
