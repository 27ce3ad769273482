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
    """The model itself, or those behind a split."""
    if weights := models[name].split:
        for member in weights:
            yield from members(member, models)
    else:
        yield name


def is_handler(slot: Listed) -> bool:
    return bool(slot.spec and slot.spec.task == "handler")


def releases(own: list[str], models: Mapping[str, Listed]) -> Iterator[tuple[str, Release | None]]:
    """These handlers, and then the other entries of their archives' names."""
    archives = set()
    for name in own:
        yield name, (release := _release_of(models[name]))
        if release:
            archives.add(release.archive)
    for name, slot in models.items():
        if name not in own and (release := _release_of(slot)) and release.archive in archives:
            yield name, release


def _release_of(slot: Listed) -> Release | None:
    """What serves, or else what a request would load. None while that cannot be read."""
    if not slot.spec or not is_handler(slot):
        return None
    if "version" in slot.facts:
        return Release(slot.facts["archive"], slot.facts["version"])
    return _on_disk(slot.spec)


def _on_disk(spec: ModelSpec) -> Release | None:
    """A file is read again only once it has changed."""
    if spec.path and not (spec.file and stamp(spec.file)):
        return None
    if spec.file and is_packed(spec):
        described = describe_archive(spec.file)
    elif spec.file and stamp(manifest := top_of(spec.file) / MANIFEST):
        described = _describe_unpacked(manifest)
    else:
        return Release(spec.name, "1.0")
    return Release(described.name, described.version) if described.size else None


@until_changed
def _describe_unpacked(manifest: Path) -> Described:
    return describe_archive(manifest.parent.parent)
