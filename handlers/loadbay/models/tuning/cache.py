"""Tuned modules and their results on disk, where workers and later starts find them."""

import hashlib
import logging
import os
import platform
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import torch

from loadbay.config import ModelSpec
from loadbay.files.file_id import file_id
from loadbay.files.formats.identify import files_under
from loadbay.files.formats.torchscript import read_index
from loadbay.host.cache_dir import cache_dir
from loadbay.host.processors import cpu_info
from loadbay.host.versions import installed
from loadbay.models.backends.mapped import can_map, load_mapped
from loadbay.models.tasks.trees import describe
from loadbay.models.tuning.samples import Sample
from loadbay.models.tuning.search import TuningResult
from loadbay.models.tuning.steps import STEPS

log = logging.getLogger("loadbay")

MAX_BYTES = 10 << 30
_CACHE_FILE = re.compile(r"[0-9a-f]{32}\.(json|pt|zip)(\.\d+)?")


class CacheEntry:
    """The result and the module for one model, tuned with one set of options on one kind of machine."""

    def __init__(self, spec: ModelSpec, source: Path, samples: Sequence[Sample]) -> None:
        content = (spec.task, _digests(source)) if source.is_dir() else file_id(source).sha256
        options = (content, spec.optimize, spec.dtype, [*STEPS], [describe(one.call) for one in samples])
        machine = (installed("loadbay"), str(torch.__version__), torch.get_num_threads(), _processor())
        stem = cache_dir("tuned") / hashlib.sha256(ascii((options, machine)).encode()).hexdigest()[:32]
        self._result_file, self._module_file = stem.with_suffix(".json"), stem.with_suffix(".pt")
        self._graph_file = stem.with_suffix(".zip")

    def result(self) -> TuningResult | None:
        try:
            result = TuningResult.model_validate_json(self._result_file.read_bytes())
        except (OSError, ValueError):
            return None
        with suppress(OSError):
            self._result_file.touch()
        return result.model_copy(update={"cached": True}) if result.kept or result.reason else None

    def module(self) -> Any:
        """The tuned module. Raises if its file is missing or damaged."""
        if damaged := file_id(self._module_file).damaged_record:
            raise ValueError(f"{damaged} fails its CRC")
        if can_map(torch.device("cpu")):
            with self._module_file.open("rb") as file:
                return load_mapped(file, read_index(file)).eval()
        return torch.jit.load(str(self._module_file)).eval()

    def unpack_graph(self, folder: Path) -> None:
        """Put the exported graph's files in `folder`. Raises if they are missing or fail their CRCs."""
        with ZipFile(self._graph_file) as archive:
            archive.extractall(folder)

    def store(self, result: TuningResult, module: Any = None, graph_folder: Path | None = None) -> bool:
        try:
            self._result_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if module is not None:
                _write_atomically(self._module_file, lambda draft: module.save(str(draft)))
            if graph_folder:
                _write_atomically(self._graph_file, lambda draft: _pack(graph_folder, draft))
            _write_atomically(self._result_file, lambda draft: draft.write_text(result.model_dump_json()))
        except (OSError, RuntimeError) as error:
            log.warning(
                "loadbay: cannot write to %s, so each start tunes again: %s", cache_dir("tuned"), error
            )
            return False
        with suppress(OSError):  # Another server may be trimming the cache too.
            _trim(self._result_file)
        return True


def _digests(folder: Path) -> list[tuple[str, str]]:
    return sorted((str(file.relative_to(folder)), file_id(file).sha256) for file in files_under(folder))


def _pack(folder: Path, path: Path) -> None:
    with ZipFile(path, "w") as archive:
        for file in folder.iterdir():
            archive.write(file, file.name)


def _write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Write a new file and rename it, since a worker may have mapped the file that this one replaces."""
    draft = path.with_name(f"{path.name}.{os.getpid()}{threading.get_native_id():07}")  # Loads may overlap.
    try:
        write(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _trim(newest: Path) -> None:
    """Remove the least recently used entries, until the rest fit."""
    entries: dict[str, list[Path]] = {}
    for path in newest.parent.iterdir():
        if _CACHE_FILE.fullmatch(path.name):
            entries.setdefault(path.name[:32], []).append(path)
    total = sum(path.stat().st_size for path in entries.pop(newest.stem, []))
    for files in sorted(entries.values(), key=lambda files: -max(path.stat().st_mtime for path in files)):
        total += sum(path.stat().st_size for path in files)
        for path in files if total > MAX_BYTES else ():
            path.unlink()


def _processor() -> list[str]:
    if info := cpu_info():
        first = info.partition("\n\n")[0]
        return re.findall(r"(?m)^(?:model name|flags|Features|CPU part)\s*:.*", first)
    return [platform.machine(), platform.processor()]
