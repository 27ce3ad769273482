"""Finds and parses an archive's Python modules, and runs none of them."""

import ast
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from loadbay.config.limits import MOST_BYTES
from loadbay.failures import Failure, Kind, LoadError, did_you_mean
from loadbay.files.formats.unimported import with_module_found

# The names and attributes through which code makes a class, or changes what a module holds.
_RUN_TIME_TOOLS = frozenset(
    {"locals", "eval", "delattr", "new_class", "make_dataclass", "__dict__", "__module__", "f_globals"}
)


@dataclass(frozen=True)
class Source:
    tree: ast.Module
    names: frozenset[str]

    def lacks(self, name: str) -> bool:
        """Whether the module never uses this name, and has no way to define names at run time."""
        return self.names.isdisjoint({name, "*", "__getattr__", "globals", "exec", "setattr", "vars"})

    def mentions(self, *words: str) -> bool:
        """Whether one of these is a name of the module, or part of one of its strings."""
        texts = [node.value for node in ast.walk(self.tree) if isinstance(node, ast.Constant)]
        in_text = any(word in text for text in texts if isinstance(text, str) for word in words)
        return in_text or not self.names.isdisjoint(words)

    def inherits(self, method: str) -> bool:
        """Whether a class of the module has a parent, and either lacks this method or calls another's."""
        nodes = list(ast.walk(self.tree))
        is_defined = any(isinstance(node, ast.FunctionDef) and node.name == method for node in nodes)
        owners = [node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr == method]
        calls_parent = any(ast.unparse(owner).startswith(("super(", "BaseHandler")) for owner in owners)
        has_parent = any(isinstance(node, ast.ClassDef) and node.bases for node in nodes)
        return has_parent and (calls_parent or not is_defined)


def handler_module(handler: str) -> str:
    """The module that TorchServe imports for a manifest's `handler`, such as `mine.py:predict`."""
    return handler.partition(":")[0].removesuffix(".py").rpartition("/")[2]


def handler_folders(handler: str, folder: Path) -> list[Path]:
    """Where TorchServe looks for that module. It adds `dir` to the path for `dir/file:function` alone."""
    file, colon, _ = handler.partition(":")
    return [folder / (file.rpartition("/")[0] or file), folder] if colon else [folder]


def entry_point_problem(handler: str, source: Source) -> str | None:
    """By the rules of TorchServe's model_loader.py."""
    function = handler.partition(":")[2] or "handle"
    classes = [node.name for node in source.tree.body if isinstance(node, ast.ClassDef)]
    any_class = any(isinstance(node, ast.ClassDef) for node in ast.walk(source.tree))
    if not source.lacks(function) or (len(set(classes)) <= 1 and any_class):
        return None
    wanted = f"a function `{function}`, or exactly one class of its own"
    file = f"{handler_module(handler)}.py"
    return f"TorchServe needs {file} to define {wanted}. It defines {len(classes)} classes."


def changes_at_run_time(source: Source) -> bool:
    """Whether the module may end up with other classes and functions than its statements define."""
    classes = {node.name for node in source.tree.body if isinstance(node, ast.ClassDef)}
    for node in ast.walk(source.tree):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name) if name in _RUN_TIME_TOOLS:
                return True
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()) if name in classes:
                return True
            case ast.ClassDef(decorator_list=decorators):
                if any("dataclass" not in ast.unparse(decorator) for decorator in decorators):
                    return True
            case ast.Call(func=ast.Name(id="type"), args=[_, _, _]):
                return True
            case ast.Subscript(slice=ast.Name(id="__name__")):  # sys.modules[__name__]
                return True
            case ast.Call(func=called, args=arguments, keywords=keywords):
                given = [*arguments, *(keyword.value for keyword in keywords)]
                gives_name = any(isinstance(one, ast.Name) and one.id == "__name__" for one in given)
                if gives_name and "logger" not in ast.unparse(called).lower():
                    return True
    return False


def read_source(module: str, folder: Path) -> Source | None:
    """None for a module that exists, but is installed, compiled or too large to parse."""
    if (found := locate(module, folder)) is None:
        near = did_you_mean(module, (path.stem for path in folder.glob("*.py")))
        message = f"The module `{module}` is neither in the archive nor installed.{near}"
        hint = "Put its file beside the config, or install its package."
        failure = Failure(Kind.DEPENDENCY_MISSING, message, hint=hint, details={"module": module})
        raise LoadError(with_module_found(failure, folder))
    path = Path(found.origin or "")
    if path.suffix != ".py" or not path.is_relative_to(folder) or path.stat().st_size > MOST_BYTES:
        return None
    name = path.relative_to(folder).as_posix()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(path.read_bytes(), name)
            compile(tree, name, "exec", dont_inherit=True)  # finds a `return` outside a function
    except OSError as error:
        raise LoadError(Failure(Kind.PERMISSION_DENIED, f"Cannot read {name}: {error.strerror}.")) from None
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        message = f"{name} is not valid Python: {getattr(error, 'msg', error)}."
        where = f"{name}:{getattr(error, 'lineno', None) or 1}"
        raise LoadError(Failure(Kind.CONFIG_INVALID, message, where=where)) from None
    return Source(tree, frozenset(_names(tree)))


def locate(module: str, folder: Path) -> ModuleSpec | None:
    """`find_spec` would run the `__init__` of each package on the way."""
    top, *inner = module.split(".")
    if not top:
        return None
    sys.path_importer_cache.pop(str(folder), None)
    found = PathFinder.find_spec(top, [str(folder)])
    if found is None or found.origin is None:
        try:
            installed = find_spec(top)
        except ValueError:  # Imported already, and without a spec. A stand-in is another handler's.
            installed = ModuleSpec(top, None) if type(sys.modules.get(top)) is ModuleType else None
        if installed and (installed.origin or not found):
            # An installed package may make submodules as it runs. TorchServe's does not.
            found, inner = installed, inner if top == "ts" else []
    for name in inner:
        found = found and PathFinder.find_spec(name, list(found.submodule_search_locations or ()))
    return found


def _names(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name) | ast.Name(id=name):
                yield name
            case ast.alias(name=name, asname=other):
                yield from (name.partition(".")[0], other or name)
            case ast.ImportFrom(module=str(name)):
                yield name.partition(".")[0]
