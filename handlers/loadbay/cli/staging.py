"""Chooses the files of a folder that belong in its archive."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from loadbay.checks.config_entries import read_config
from loadbay.cli.programs import ToolError
from loadbay.config import CONFIG_NAME
from loadbay.host.properties import parse_properties

LEFT_OUT = (
    "hidden files, logs/, model_store/, the export path, archives that it does not name, "
    "virtual environments, and TorchServe's keys"
)
_AT_THE_TOP = {"logs", "model_store", "MAR-INF"}
_ANYWHERE = {"__pycache__", "__MACOSX", "key_file.json"}
_NOT_SOURCE = ("pyvenv.cfg", "conda-meta", "MAR-INF")


def source_files(folder: Path, outputs: Collection[Path] = ()) -> list[Path]:
    """The files to pack, as relative paths. Links are followed, since an archive cannot hold one."""
    folder = folder.resolve()
    skipped = {path.resolve() for path in outputs} | {folder / name for name in _AT_THE_TOP}
    skipped.update(_servers_secrets(folder))
    files = [*_walk(folder, skipped, (folder,)), *_existing_archives(folder)]
    return [path.relative_to(folder) for path in dict.fromkeys(files)]


def _servers_secrets(folder: Path) -> Iterator[Path]:
    """The TLS keys that a config.properties names, and that file itself if it holds a password."""
    for file in filter(Path.is_file, [*folder.glob("*.properties"), *folder.glob("*/*.properties")]):
        properties = parse_properties(file.read_text("latin-1"))
        if "keystore_pass" in properties:
            yield file
        for name in filter(None, map(properties.get, ["private_key_file", "keystore"])):
            yield from (Path(os.path.normpath(base / name)) for base in (folder, file.parent))


def _existing_archives(folder: Path) -> Iterator[Path]:
    """The files of the existing archives that the config names, anywhere in the folder."""
    for spec in read_config(folder, CONFIG_NAME, lambda _: {}).specs.values():
        path = Path(os.path.normpath(spec.file or folder))
        if spec.task == "handler" and folder in path.parents:
            if path.is_dir():
                yield from _walk(path, set(), (folder, path.resolve()), whole=True)
            elif path.is_file():
                yield path


def _walk(folder: Path, skipped: set[Path], above: tuple[Path, ...], whole: bool = False) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name[0] == "." or path.name in _ANYWHERE or path in skipped:
            continue
        if path.is_file() and (whole or path.suffix != ".mar"):
            yield path
        elif path.is_dir() and (whole or not any(os.path.lexists(path / mark) for mark in _NOT_SOURCE)):
            if (real := path.resolve()) in above:
                raise ToolError(f"{path} is a link to a folder that holds it.")
            if real not in skipped:
                yield from _walk(path, skipped, (*above, real), whole)


def link_files(folder: Path, files: list[Path], target: Path) -> Path:
    """Fill `target` with links to these files of `folder`, keeping any that it already has."""
    target.mkdir(exist_ok=True)
    for file in files:
        (target / file).parent.mkdir(parents=True, exist_ok=True)
        if not (target / file).exists():
            (target / file).symlink_to(folder.resolve() / file)
    return target
