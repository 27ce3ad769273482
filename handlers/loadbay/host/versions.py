"""Installed versions, read from package metadata, because a mismatched package may fail at import."""

import re
from importlib import metadata

_REPORTED = ("loadbay", "torch", "torchserve", "numpy", "tokenizers", "transformers", "deepspeed")


def installed(distribution: str) -> str | None:
    """A distribution's version, without a local suffix such as `+cpu`."""
    try:
        return metadata.version(distribution).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def minor_release(version: str) -> tuple[int, ...]:
    """`(2, 13)` for `2.13.0a0`."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def reported_versions() -> dict[str, str]:
    """The versions that a report gives."""
    versions = {name: installed(name) for name in _REPORTED}
    return {name: version for name, version in versions.items() if version}
