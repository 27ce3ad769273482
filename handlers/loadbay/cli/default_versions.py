"""Which version of an archive is the default, in the TorchServe deployment of this folder."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from loadbay.failures import LoadError
from loadbay.frontends.server.deployment.properties import Flags, resolve
from loadbay.host.properties import json_section


def default_version(name: str, files: Mapping[Path, str]) -> tuple[str, str]:
    """The version and the reason for it. `files` gives the version in each archive of this model name."""
    for version, reason in _stated(name, files):
        if version in files.values():
            return version, reason
    highest = max(files.values(), key=_in_number_order)
    return highest, "the highest, since no config.properties names a default"


def _stated(name: str, files: Mapping[Path, str]) -> Iterator[tuple[str, str]]:
    """Each stated default and its reason. A snapshot's comes first, since `set-default` changes it."""
    try:
        settings = resolve(Flags())
    except LoadError:
        return
    source = settings.file
    for version in _marked(settings.text("model_snapshot"), "models", name):
        yield version, f"the default in the `model_snapshot` of {source}"
    by_file_name = {path.name: version for path, version in files.items()}
    listed = [re.split("[=/]", one)[-1].strip() for one in settings.text("load_models").split(",")]
    loaded = [by_file_name[one] for one in listed if one in by_file_name]
    for version in _marked(settings.text("models"), name):
        reason = f"the `defaultVersion` in {source}"
        if loaded and loaded[0] != version:
            reason += f". TorchServe ignores that key, and began with {loaded[0]}, the first in `load_models`"
        yield version, reason
    for version in loaded:
        yield version, f"the first in the `load_models` of {source}"


def _marked(text: str | None, *keys: str) -> Iterator[str]:
    for version, settings in (json_section(text, *keys) or {}).items():
        if isinstance(settings, dict) and str(settings.get("defaultVersion")).lower() == "true":
            yield version


def _in_number_order(version: str) -> tuple[list[int], str]:
    """1.10 comes after 1.9."""
    return [int(number) for number in re.findall(r"[0-9]{1,18}", version)], version
