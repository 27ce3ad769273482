"""The files that a model is loaded from, as they are at one moment."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from loadbay.checks.usage import imports_of
from loadbay.config import ModelSpec
from loadbay.files.stamps import Stamp, stamp
from loadbay.models.backends.registry import backend_for
from loadbay.models.backends.settings.folders import settings_files

_MOST_WATCHED = 2000
_IGNORED_NAMES = re.compile(r"\..*|__pycache__|.*\.(log|lock|tmp|part)", re.IGNORECASE)
# `tokenizer: .` names the archive's own folder, in which only these are the tokenizer and its settings.
_TOKENIZERS = re.compile(
    r"(tokenizer|special_tokens|added_tokens|vocab|merges|(additional_)?chat_template|config[._]|modules\.json).*"
    r"|\w+_config\.json|\d+_\w+/.*|[^/]*\.(model|spm|tiktoken)|bpe\.codes"
)


@dataclass(frozen=True)
class Snapshot:
    stamps: dict[str, Stamp | None]
    folders: dict[str, Stamp | None]
    """Their stamps change when a file is added."""

    def is_current(self) -> bool:
        return all(stamp(path) == then for part in (self.stamps, self.folders) for path, then in part.items())

    def is_replacement_of(self, earlier: "Snapshot", spec: ModelSpec) -> bool:
        """Whether the files have changed in a way that calls for a reload.

        A deleted file does not, since its mapping still works. Nor does a new file in a class's folder, where
        the class may keep its own output.
        """
        for path, now in self.stamps.items():
            if now and now != earlier.stamps.get(path, now if spec.runs_users_code else None):
                return True
        now, then = (one.folders.get(str(spec.file)) for one in (self, earlier))
        return bool(now and then and now.inode != then.inode)

    def has_changed_since(self, time_ns: int) -> bool:
        return any(one and one.changed > time_ns for one in self.stamps.values())

    def __len__(self) -> int:
        return len(self.stamps) + len(self.folders)


def take_snapshot(spec: ModelSpec, also: Iterable[Path] = ()) -> Snapshot:
    snapshot = Snapshot({}, {})
    for name in map(str, [*all_files(spec, _MOST_WATCHED), *also]):
        (snapshot.folders if os.path.isdir(name) else snapshot.stamps)[name] = stamp(name)  # noqa: PTH112
    return snapshot


def snapshot_for_retry(spec: ModelSpec, also: Iterable[Path] = ()) -> Snapshot:
    """A snapshot that adds the modules beside the model's, since a new or edited one may fix its load."""
    folders = {file.parent for file in source_files(spec)}
    return take_snapshot(spec, [*also, *(file for folder in folders for file in folder.glob("*.py"))])


def all_files(spec: ModelSpec, most: int | None = None) -> list[Path]:
    """Each file and folder that can change the model's answers, with up to `most` from each folder."""
    paths = weight_files(spec, most)
    for name in (spec.labels, spec.warmup, spec.checkpoint, spec.ds_config):
        if isinstance(name, str):
            paths += files_of(spec.folder / name, most)
    if spec.tokenizer:
        paths += _tokenizer_files(spec.folder / spec.tokenizer, most)
    if spec.task.endswith("classification") and not spec.labels:
        paths.append(spec.folder / "index_to_name.json")
    return list(dict.fromkeys([*paths, *settings_files(spec), *source_files(spec)]))


def _tokenizer_files(given: Path, most: int | None) -> list[Path]:
    """A tokenizer's settings are read from beside its file too."""
    is_folder = os.path.isdir(given)  # noqa: PTH112 (pathlib may raise)
    folder = given if is_folder else given.parent
    inside = islice(_walk(folder) if is_folder else sorted(folder.glob("*")), most)
    return [
        given,
        *(path for path in inside if _TOKENIZERS.fullmatch(path.relative_to(folder).as_posix())),
    ]


def source_files(spec: ModelSpec) -> list[Path]:
    """The source of the model's class or loose handler, and all that it imports from the folder."""
    starts = [(file.parent, file.stem) for file in spec.handler_files.values()]
    if spec.class_:
        starts.append((spec.folder, spec.class_.partition(":")[0]))
    found = []
    for folder, module in starts:
        imports = imports_of(folder, module)
        found += imports.sources
        if imports.are_dynamic:
            found += (path for path in islice(_walk(folder), _MOST_WATCHED) if path.suffix == ".py")
    return found


def weight_files(spec: ModelSpec, most: int | None = _MOST_WATCHED) -> list[Path]:
    """The files at the entry's `path`, and those that they refer to, such as ONNX's external data."""
    return [*files_of(spec.file, most), *backend_for(spec).companions(spec)[:most]] if spec.file else []


def files_of(path: Path, most: int | None = None) -> Iterator[Path]:
    """The path, and then the files and folders under it."""
    yield path
    yield from islice(_walk(path), most)


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not _IGNORED_NAMES.fullmatch(name))
        yield from (
            Path(parent, name) for name in [*sorted(files), *folders] if not _IGNORED_NAMES.fullmatch(name)
        )
