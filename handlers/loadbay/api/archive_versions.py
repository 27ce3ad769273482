"""Finds the entry that serves a version of an existing archive, for a URL that ends in NAME/VERSION."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from loadbay.api.catalog import Listed
from loadbay.config import ModelSpec
from loadbay.files.formats.manifest import MANIFEST
from loadbay.files.stamps import stamp, until_changed
from loadbay.models.backends.handler.folder import Described, describe_archive, is_packed, top_of


class Release(NamedTuple):
    archive: str
    version: str


def members(name: str, models: Mapping[str, Listed]) -> Iterator[str]:
    """The names of a split's models, or the name itself if it is no split."""
    if shares := models[name].split:
        for member in shares:
            yield from members(member, models)
    else:
        yield name


def is_handler(model: Listed) -> bool:
    return bool(model.spec and model.spec.task == "handler")


def releases(own: list[str], models: Mapping[str, Listed]) -> Iterator[tuple[str, Release | None]]:
    """The releases of the entries in `own`, then those of other entries with the same archive name."""
    archives = set()
    for name in own:
        release = _release_of(models[name])
        yield name, release
        if release:
            archives.add(release.archive)
    for name, model in models.items():
        if name not in own and (release := _release_of(model)) and release.archive in archives:
            yield name, release


def _release_of(model: Listed) -> Release | None:
    """The release that is serving, or else the one that a request would load. None if it is unreadable."""
    if not model.spec or not is_handler(model):
        return None
    if "version" in model.facts:
        return Release(model.facts["archive"], model.facts["version"])
    return _on_disk(model.spec)


def _on_disk(spec: ModelSpec) -> Release | None:
    """The release in the entry's files, which are read again only after they change."""
    if spec.path and not (spec.file and stamp(spec.file)):
        return None
    if spec.file and is_packed(spec):
        described = describe_archive(spec.file)
    elif spec.file and stamp(top_of(spec.file) / MANIFEST):
        described = _describe_unpacked(top_of(spec.file) / MANIFEST)
    else:
        return Release(spec.name, "1.0")
    return Release(described.name, described.version) if described.size else None


@until_changed
def _describe_unpacked(manifest: Path) -> Described:
    return describe_archive(manifest.parent.parent)
