"""Imports a user's `Model` subclass from the archive."""

import importlib
import sys
import threading
import time
import traceback
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType

from loadbay.checks.model_files import source_files
from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError, did_you_mean
from loadbay.files.stamps import stamp
from loadbay.model import Model
from loadbay.models.backends.handler.imports import forget_workers_module, workers_modules


def model_class(spec: ModelSpec) -> type[Model]:
    if spec.class_ is None:
        return Model
    module_name, _, class_name = spec.class_.partition(":")
    _remove_stale_bytecode(spec)
    module = _imports.import_module(module_name, spec)
    found = getattr(module, class_name, None)
    if isinstance(found, type) and issubclass(found, Model):
        return found
    source = spec.folder / f"{module_name}.py"
    if source.exists() and not source.samefile(getattr(module, "__file__", None) or spec.folder):
        message = f"{source.name} has the name of a module that Python has already imported. Rename the file."
    elif found is None:
        message = f"`{module_name}` has no class `{class_name}`.{did_you_mean(class_name, vars(module))}"
    else:
        message = f"`{spec.class_}` is not a subclass of `loadbay.Model`."
    raise LoadError(Failure(Kind.CONFIG_INVALID, message, where=spec.where("class")))


def line_that_raised(error: BaseException, spec: ModelSpec) -> str | None:
    """The last line of the user's own code that the error passed through, such as `mine.py:12`."""
    module = (spec.class_ or "").partition(":")[0]
    lines = [
        f"{Path(frame.f_code.co_filename).name}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == module
    ]
    return lines[-1] if lines else None


class _ArchiveImports:
    """Makes imports find one folder's current source, and not another folder's or an older version."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._archive: Path | None = None
        self._folder: Path | None = None
        self._on_path: set[str] = set()
        """An archive's folder and its repository's both stay, for imports inside a request."""
        self._since = 0
        self._not_ours: set[str] = set()

    def import_module(self, name: str, spec: ModelSpec) -> ModuleType:
        """The import itself holds no lock, since it may hang. Another folder's load makes it start again."""
        while True:
            with self._lock:
                self._use(spec.folder, (spec.document.host or spec.document).path.parent)
            module = importlib.import_module(name)
            if self._folder == spec.folder:
                return module

    def _use(self, folder: Path, archive: Path) -> None:
        ours = self._modules()
        if folder != self._folder or any(_changed(file, self._since) for file in ours.values()):
            for name in {*ours, *(name.partition(".")[0] for name in ours)}:
                forget_workers_module(name)
            gone = {str(folder)} if archive == self._archive else {str(folder), *self._on_path}
            sys.path[:] = [str(folder), *(entry for entry in sys.path if entry not in gone)]
            self._archive, self._on_path = archive, self._on_path - gone | {str(folder)}
            self._folder, self._since, self._not_ours = folder, time.time_ns(), set(workers_modules())
        importlib.invalidate_caches()

    def _modules(self) -> dict[str, str]:
        """The files of the modules that were imported from the folder."""
        modules = workers_modules() if self._folder else {}
        names = modules.keys() - self._not_ours
        files = {name: getattr(modules[name], "__dict__", {}).get("__file__") or "" for name in names}
        return {
            name: file
            for name, file in files.items()
            if file.startswith(f"{self._folder}/{name.partition('.')[0]}") and not name.startswith("loadbay")
        }


def _remove_stale_bytecode(spec: ModelSpec) -> None:
    """Python misses an edit that keeps a file's size and the second of its modification time."""
    for source in source_files(spec):
        compiled = Path(cache_from_source(str(source)))
        if (made := stamp(compiled)) and _changed(str(source), made.changed):
            with suppress(OSError):
                compiled.unlink()


def _changed(file: str, since: int) -> bool:
    now = stamp(file)
    return now is None or now.changed > since


_imports = _ArchiveImports()
