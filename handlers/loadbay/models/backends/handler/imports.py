"""Gives each handler that shares the worker its own modules, since most are called `handler` or `model`.

Python has one `sys.modules`. So `import` and `importlib.import_module` first ask whose code is importing,
and use that handler's table. pickle and `inspect` read `sys.modules` directly: there they find a proxy, which
passes each attribute on to the caller's own module.
"""

from __future__ import annotations

import builtins
import importlib
import pkgutil
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

_OWNER = "__loadbay_imports__"
_entered: ContextVar[HandlerImports | None] = ContextVar("imports", default=None)


class _ModuleTable:
    """Modules by name, found on `path`."""

    def __init__(self, path: list[str]) -> None:
        self.path, self.modules = path, dict[str, ModuleType]()
        self._lock = threading.RLock()

    def load(self, name: str) -> ModuleType:
        parent_name, _, child = name.rpartition(".")
        with self._lock:
            parent = self.load(parent_name) if parent_name else None
            if name not in self.modules:
                path = getattr(parent, "__path__", None) if parent else self.path
                if not path or not (spec := PathFinder.find_spec(name, path)):
                    raise ModuleNotFoundError(f"No module named {name!r}", name=name)
                self._run(spec)
                if parent:
                    setattr(parent, child, self.modules[name])
            self._publish(name)
            return self.modules[name]

    def load_members(self, package: ModuleType, names: Sequence[str]) -> None:
        """For `from package import name`, where the name may be a submodule."""
        for name in getattr(package, "__all__", ()) if "*" in names else names:
            try:
                if not hasattr(package, name):
                    self.load(f"{package.__name__}.{name}")
            except ModuleNotFoundError as error:
                if error.name != f"{package.__name__}.{name}":
                    raise

    def _run(self, spec: ModuleSpec) -> None:
        if spec.submodule_search_locations is not None:  # A namespace package's would follow sys.path.
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        module = self.modules[spec.name] = module_from_spec(spec)
        setattr(module, _OWNER, self)
        self._publish(spec.name)
        try:
            if spec.loader:
                spec.loader.exec_module(module)
        except BaseException:
            del self.modules[spec.name]
            raise

    def _publish(self, name: str) -> None:
        """A module that the worker had under this name stays the worker's."""
        earlier = sys.modules.get(name)
        if not isinstance(earlier, _Proxy):
            if earlier:
                _worker.modules[name] = earlier
            elif self is not _worker:
                _worker.modules.pop(name, None)
            sys.modules[name] = _Proxy(name)


class HandlerImports(_ModuleTable):
    """The modules of one handler's folder."""

    def __init__(self, folder: Path, worker_folder: Path) -> None:
        super().__init__([str(folder)])
        self._folder, self._worker_folder = folder, worker_folder
        self._top_level = {module.name for module in pkgutil.iter_modules(self.path)}
        _patch_imports()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Within the block, this thread's imports use this handler's modules."""
        token = _entered.set(self)
        try:
            yield
        finally:
            _entered.reset(token)
            self._adopt_paths()

    def owns(self, top: str, *, is_own_code: bool) -> bool:
        """Whether the top-level module is the handler's. A library keeps the installed one of that name."""
        if top in self.modules:
            return is_own_code or isinstance(sys.modules.get(top), _Proxy | None)
        if _is_plainly_imported(top) and top not in self._top_level:
            return False
        self._adopt_paths()
        if not (found := PathFinder.find_spec(top, self.path)):
            return False
        # An installed package wins over a folder of data, too.
        return bool(found.origin and is_own_code) or not self._is_installed(top)

    def _publish(self, name: str) -> None:
        if isinstance(sys.modules.get(name), _Proxy) or not self._is_installed(name.partition(".")[0]):
            super()._publish(name)

    def _is_installed(self, top: str) -> bool:
        """The worker's own archive is on sys.path too, but what lies there is not installed."""
        elsewhere = [entry for entry in sys.path if not self._is_the_workers(Path(entry))]
        found = PathFinder.find_spec(top, elsewhere)
        return top in sys.builtin_module_names or bool(found and found.origin)

    def _is_the_workers(self, folder: Path) -> bool:
        """Under `loadbay serve`, the archive is a folder of links to the one that holds the config."""
        return folder.resolve() == self._worker_folder.resolve() or (folder / "MAR-INF").is_dir()

    def _adopt_paths(self) -> None:
        """Move the handler's own folders and zips from sys.path, where it has added them, to `self.path`."""
        for entry in [entry for entry in sys.path if self._holds(str(entry))]:
            with suppress(ValueError):
                sys.path.remove(entry)
            if (whole := str(self._folder / entry)) not in self.path:
                self.path.append(whole)

    def _holds(self, entry: str) -> bool:
        is_relative = entry[:1] not in ("", "/") and (self._folder / entry).exists()
        return is_relative or f"{entry}/".startswith(f"{self._folder}/")


class _Proxy(ModuleType):
    """Stands in sys.modules for each caller's own module of this name."""

    def __getattribute__(self, attribute: str) -> Any:
        return getattr(_target(self), attribute)

    def __setattr__(self, attribute: str, value: Any) -> None:
        if not isinstance(value, _Proxy):  # Python's own import binds a submodule so.
            setattr(_target(self), attribute, value)

    def __dir__(self) -> list[str]:
        return dir(_target(self))


_worker = _ModuleTable(sys.path)
"""For code that is no handler's, the modules whose names a proxy has taken."""


def workers_modules() -> dict[str, ModuleType]:
    """`sys.modules`, as code that is no handler's sees it."""
    modules = sys.modules.copy().items()
    return {name: module for name, module in modules if type(module) is not _Proxy} | _worker.modules


def forget_workers_module(name: str) -> None:
    _worker.modules.pop(name, None)
    if type(sys.modules.get(name)) is not _Proxy:
        sys.modules.pop(name, None)


def _target(proxy: _Proxy) -> ModuleType:
    name = ModuleType.__getattribute__(proxy, "__name__")
    table = _caller()
    return (table and table.modules.get(name)) or _worker.modules.get(name) or ModuleType(name)


def _caller() -> HandlerImports | None:
    """A thread that a handler has started is known by the code on its stack."""
    owners = (frame.f_globals.get(_OWNER) for frame, _ in traceback.walk_stack(sys._getframe()))
    return _entered.get() or next((one for one in owners if isinstance(one, HandlerImports)), None)


def _is_plainly_imported(top: str) -> bool:
    return not isinstance(sys.modules.get(top), _Proxy | None)


def _table_for(name: str, importer: Mapping[str, Any]) -> _ModuleTable | None:
    """None for an import that Python can do by itself."""
    top, owner = name.partition(".")[0], importer.get(_OWNER)
    is_torchserve = str(importer.get("__name__", "")).startswith("ts.")
    if isinstance(owner, HandlerImports):
        if owner.owns(top, is_own_code=True):
            return owner
    elif _is_plainly_imported(top) and not is_torchserve:
        return None
    elif (caller := _caller()) and caller.owns(top, is_own_code=is_torchserve):
        return caller
    return _worker if isinstance(sys.modules.get(top), _Proxy) else None


def _import(
    plain: Any,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> Any:
    importer = globals if isinstance(globals, dict) else {}
    package = importer.get("__package__") if level else None
    whole = resolve_name("." * level + name, package) if package else name
    if (level and not package) or not (table := _table_for(whole, importer)):
        return plain(name, globals, locals, fromlist, level)
    module = table.load(whole)
    if fromlist:
        table.load_members(module, fromlist)
    return module if fromlist else table.load(whole.partition(".")[0])


def _import_module(plain: Any, name: str, package: str | None = None) -> Any:
    whole = resolve_name(name, package) if package else name
    table = _table_for(whole, sys._getframe(1).f_globals)
    return table.load(whole) if table else plain(name, package)


@cache
def _patch_imports() -> None:
    builtins.__import__ = partial(_import, builtins.__import__)
    importlib.import_module = partial(_import_module, importlib.import_module)
