"""Checks that remote files can be reached. Those that the cache holds are then checked like any other."""

from dataclasses import replace

from loadbay.config import Config
from loadbay.failures import Failure, Kind, LoadError, errors
from loadbay.models.downloads import Downloads

_NOT_DOWNLOADED = Failure(
    Kind.ARTIFACT_MISSING,
    "Its files are there, but are unchecked and not in the memory plan until downloaded.",
    severity="warning",
    hint="`loadbay check --load` downloads them.",
)


def with_cached_copies(config: Config) -> tuple[Config, list[Failure]]:
    models, failures, downloads = dict(config.models), [], Downloads(config.settings.cache_size)
    faulty = {failure.model for failure in errors(config.failures)}
    for name, spec in config.specs.items():
        try:
            if name in faulty or not spec.needs_download:
                continue
            if copy := downloads.cached_copy(spec):
                models[name] = copy
            else:
                failures.append(replace(_NOT_DOWNLOADED, model=name, where=spec.where("path")))
        except LoadError as error:
            failures += (replace(one, model=name, details={"remote": True}) for one in error.failures)
    return replace(config, models=models), failures
