"""Names the reason why an archive's requirements were not installed."""

import re
from pathlib import Path

from loadbay.failures import Failure, Kind

_MOVE_CACHE = "or set LOADBAY_CACHE_DIR to another folder."

# A pattern in pip's output or an OSError, its kind, the reason and the hint. The first match counts.
_REASONS = (
    (
        "No space left on device|Disk quota exceeded",
        Kind.DISK_FULL,
        "the disk is full",
        f"Make room, {_MOVE_CACHE}",
    ),
    (
        "No module named pip$",
        Kind.DEPENDENCY_MISSING,
        "the host has no pip",
        "Run `python -m ensurepip` in the server's environment.",
    ),
    (
        r"\(constraint\) torch(vision|audio|text)?[<=>!~]",
        Kind.VERSION_MISMATCH,
        "one of them needs another torch than the host's",
        "Require a version of that package that works with the host's torch.",
    ),
    (
        "ResolutionImpossible|requires a different Python|not a supported wheel",
        Kind.VERSION_MISMATCH,
        "their versions conflict with each other or with this host",
        "Loosen or change the versions that pip names.",
    ),
    (
        "DO NOT MATCH THE HASHES|Wheel .* is invalid",
        Kind.ARTIFACT_CORRUPT,
        "a package's file is damaged",
        "Replace it.",
    ),
    (
        r"Retry\(total=0|Max retries exceeded|Read timed out|Could not resolve host|HTTP error (5|429)",
        Kind.DOWNLOAD_FAILED,
        "a package index could not be reached",
        "Check the network, or put the wheels in the archive with `--no-index` and `-f .`.",
    ),
    (
        "No matching distribution found|HTTP error 4",
        Kind.DEPENDENCY_MISSING,
        "a package was not found",
        "Check its name, that its version exists for this Python, and the index's credentials.",
    ),
    (
        "subprocess-exited-with-error|Failed (to build|building)|Could not build wheels",
        Kind.DEPENDENCY_MISSING,
        "a package failed to build",
        "Require a version that has a wheel, or install what its build needs. The log has pip's output.",
    ),
    (
        "Permission denied|Read-only file system",
        Kind.PERMISSION_DENIED,
        "access to a file was denied",
        f"Let the server's user use it, {_MOVE_CACHE}",
    ),
    (
        "No such file or directory",
        Kind.ARTIFACT_MISSING,
        "they name a file that is absent",
        "Add it to the archive with `--extra-files`.",
    ),
    (
        "Invalid requirement|no such option|Hashes are required",
        Kind.CONFIG_INVALID,
        "pip refuses a line",
        "Correct that line.",
    ),
    ("", Kind.UNKNOWN, "the install failed", "The log has pip's output."),
)
_TELLING = re.compile(r"^ERROR: (?!ResolutionImp)|\w(Error|Exception)\b|error: |depends on|user requested")


def install_failure(output: str, requirements: Path) -> Failure:
    kind, reason, hint = next(row[1:] for row in _REASONS if re.search(row[0], output, re.MULTILINE))
    lines = [line.strip() for line in output.splitlines()]
    telling = list(dict.fromkeys(filter(_TELLING.search, lines))) or lines
    return Failure(
        kind,
        f"The requirements could not be installed: {reason}.",
        stage="load",
        hint=hint,
        retryable=kind in (Kind.DOWNLOAD_FAILED, Kind.DISK_FULL),
        where=requirements.name,
        cause=" ".join(line[:400] for line in telling[-5:]),
    )


def install_timeout(last_seen: str, requirements: Path) -> Failure:
    return Failure(
        Kind.TIMEOUT,
        "The requirements were not installed in time.",
        stage="load",
        hint="Raise the model's `load_timeout`.",
        retryable=True,
        where=requirements.name,
        cause=last_seen or None,
    )
