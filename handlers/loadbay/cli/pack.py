"""`loadbay pack`: checks a folder, and makes its archive."""

import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from loadbay.checks import inspect
from loadbay.checks.config_entries import read_config
from loadbay.checks.followed_config import REPOSITORY_CONFIG
from loadbay.checks.layout import named_files
from loadbay.checks.offline import examine_staged
from loadbay.cli import archiver
from loadbay.cli.display import err, exit_on_error, out, show_failures
from loadbay.cli.names import plain_name
from loadbay.cli.programs import ToolError
from loadbay.cli.requirements import requirements
from loadbay.cli.staging import LEFT_OUT, link_files
from loadbay.config import CONFIG_NAME
from loadbay.engine.lifecycle.load_checks import damaged_files
from loadbay.failures import Failure, Kind, errors, listed, printable
from loadbay.frontends.torchserve.checks import TorchServe


class FormatChoice(str, Enum):
    ZIP_STORE = "zip-store"
    DEFAULT = "default"
    TGZ = "tgz"
    NO_ARCHIVE = "no-archive"


def pack(
    folder: Annotated[
        Path,
        typer.Argument(metavar="DIR", exists=True, file_okay=False, help="The config and the model files."),
    ],
    name: Annotated[str | None, typer.Option(help="The archive's name. Left out: the folder's.")] = None,
    version: Annotated[str, typer.Option(help="The archive's version.")] = archiver.VERSION,
    archive_format: Annotated[
        FormatChoice, typer.Option("--format", help="One of the archiver's.")
    ] = FormatChoice.ZIP_STORE,
    export_path: Annotated[Path, typer.Option(file_okay=False, help="Where it goes.")] = Path("model_store"),
    force: Annotated[bool, typer.Option("--force", help="Replace an existing archive.")] = False,
    vendor: Annotated[bool, typer.Option("--vendor", help="Include loadbay, for hosts without it.")] = False,
) -> None:
    """Check a folder, then pack it and its subfolders with torch-model-archiver."""
    name = name or plain_name(folder.resolve().name)
    for flag, value in (("--name", name), ("--version", version)):
        if ".." in value or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", value):
            raise typer.BadParameter("Use letters, digits, `_`, `-` and single dots.", param_hint=flag)
    with exit_on_error():
        target = archiver.archive_path(export_path, name, archive_format.value)
        configured = list(_configured_files(folder))
        archiver.check_replaceable(target, [folder, *(folder / file for file in configured)])
        if os.path.lexists(target) and not force:
            raise ToolError(f"{target} already exists. Pass --force to replace it.")
        needed = _check(folder, archiver.packed_files(folder, export_path, name), configured, vendor)
        archiver.pack(folder, export_path, name, archive_format.value, version=version, requirements=needed)
    out.print(f"Wrote {printable(str(target))}")


def _configured_files(folder: Path) -> Iterator[str]:
    for spec in read_config(folder, CONFIG_NAME, lambda _: {}).specs.values():
        yield from (name for _, name in named_files(spec))


def _check(folder: Path, files: list[Path], configured: list[str], vendor: bool) -> str | None:
    """Checks what the archive will hold, which is less than the folder. Returns its requirements, if any."""
    with tempfile.TemporaryDirectory(prefix="loadbay-") as scratch:
        staged = link_files(folder, files, Path(scratch).resolve() / "archive")
        findings = inspect(staged, TorchServe(), digest=True)
        needed, faults = requirements(findings.config) if vendor else (None, [])
        failures = [*map(_for_any_host, examine_staged(staged, findings).failures), *faults]
        if not errors(failures):
            for spec in findings.config.specs.values():
                failures += damaged_files(spec)
        lost = [
            name
            for name in configured
            if os.path.lexists(folder / name) and not os.path.lexists(staged / name)
        ]
    show_failures(failures, err)
    if errors(failures):
        why = f"{listed(lost)} would be left out, as are {LEFT_OUT}.\n" if lost else ""
        raise ToolError(f"{why}Nothing was packed. Fix the errors above.")
    return needed


def _for_any_host(failure: Failure) -> Failure:
    """Turn what only this host may lack into a warning: memory, devices, or what lies outside the archive."""
    # A failure against `memory_budget` is not retryable, and holds on any host.
    short_here = failure.kind is Kind.HOST_MEMORY and failure.retryable
    is_outside = failure.details.get("remote") or (failure.where or "").startswith(REPOSITORY_CONFIG)
    if short_here or is_outside or failure.kind in (Kind.DEVICE_MEMORY, Kind.DEVICE_UNAVAILABLE):
        return replace(failure, severity="warning")
    return failure
