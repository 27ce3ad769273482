"""Runs the stock `torch-model-archiver` on a folder."""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import Literal

from loadbay.checks.followed_config import SOURCE_FILE
from loadbay.cli.programs import Announce, ToolError, environment
from loadbay.cli.requirements import REQUIREMENTS
from loadbay.cli.staging import link_files, source_files
from loadbay.cli.vendor import vendor
from loadbay.config import CONFIG_NAME

ArchiveFormat = Literal["default", "zip-store", "tgz", "no-archive"]

HANDLER = Path(__file__).parents[2] / "multi_handler.py"
VERSION = "1.0"
_SUFFIXES = {"default": ".mar", "zip-store": ".mar", "tgz": ".tar.gz", "no-archive": ""}


def archive_path(store: Path, name: str, archive_format: ArchiveFormat) -> Path:
    return store / (name + _SUFFIXES[archive_format])


def packed_files(folder: Path, store: Path, name: str) -> list[Path]:
    return source_files(folder, [store, archive_path(store.resolve(), name, "tgz")])


def pack(
    folder: Path,
    store: Path,
    name: str,
    archive_format: ArchiveFormat = "zip-store",
    announce: Announce | None = None,
    version: str = VERSION,
    requirements: str | None = None,
) -> Path:
    """Copy `folder` and its subfolders into an archive in `store`, replacing an older one atomically.

    With `requirements`, the archive also holds loadbay, and that text as its requirements file.
    """
    files = packed_files(folder, store, name)
    target = archive_path(store, name, archive_format)
    check_replaceable(target, [folder, *(folder / file for file in files)])
    store.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".loadbay-", dir=store.resolve()) as draft:
        made = _archive(folder, files, Path(draft), name, archive_format, version, announce, requirements)
        if target.is_dir():
            target.rename(Path(draft, ".replaced"))
        made.replace(target)
    return target


def link(folder: Path, store: Path, name: str) -> Path:
    """Make an unpacked archive of links to `folder`'s files, so that no weights are copied."""
    files = source_files(folder, [store])
    store.mkdir(parents=True, exist_ok=True)
    archive = _archive(folder, [], store.resolve(), name, "no-archive", VERSION, None)
    (archive / SOURCE_FILE).write_bytes(bytes(folder.resolve()))
    return link_files(folder, files, archive)


def check_replaceable(target: Path, sources: list[Path]) -> None:
    """Raise unless `target` is absent, or an earlier archive that holds none of the sources."""
    if not target.exists():
        return
    real = target.resolve()
    if any(Path(os.path.realpath(source)).is_relative_to(real) for source in sources):
        raise ToolError(f"The archive {target} would replace its own source. Choose another name or path.")
    if target.is_dir() and not (target / "MAR-INF").is_dir():
        raise ToolError(f"{target} is a folder, and no archive. Choose another name or path.")


def _archive(
    folder: Path,
    files: list[Path],
    store: Path,
    name: str,
    archive_format: ArchiveFormat,
    version: str,
    announce: Announce | None,
    requirements: str | None = None,
) -> Path:
    # The archiver deletes $TMPDIR/NAME before it starts, whoever that folder belongs to.
    with tempfile.TemporaryDirectory(prefix="loadbay-") as temporary:
        scratch = Path(temporary).resolve()
        command = ["torch-model-archiver", "--model-name", name, f"--version={version}"]
        command += ["--handler", str(HANDLER)]
        if (folder / CONFIG_NAME).is_file():
            command += ["--config-file", str((folder / CONFIG_NAME).absolute())]
        if requirements is not None:
            vendor(scratch / ".files", requirements)
            command += ["--requirements-file", str(scratch / ".files" / REQUIREMENTS)]
        # A relative name, since the archiver splits this flag at commas and expands it as a pattern.
        command += ["--extra-files", link_files(folder, files, scratch / ".files").name]
        command += ["--export-path", str(store), "--archive-format", archive_format, "--force"]
        if announce:
            announce(command)
        env = environment() | {"TMPDIR": str(scratch)}
        result = subprocess.run(
            command, env=env, cwd=scratch, capture_output=True, text=True, errors="replace"
        )
    if result.returncode:
        raise ToolError(f"torch-model-archiver failed:\n{result.stderr.strip()}")
    return archive_path(store, name, archive_format)
