"""What a model uses: the top-level modules that its load imports, and named features."""

import ast
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from loadbay.config import ModelSpec
from loadbay.failures import LoadError
from loadbay.files.stamps import until_changed
from loadbay.models.backends.registry import backend_for

# Names in a class's source that stand for the feature of the same name.
_FEATURES = {"device_map", "from_pretrained", "get_ds_engine"}
_DYNAMIC = {"import_module", "__import__", "spec_from_file_location", "run_path", "sys.path"}


def used_by(spec: ModelSpec) -> set[str]:
    backend = backend_for(spec)
    used = {*spec.task_type.requires, *(backend.requires if backend.will_load(spec) else ())}
    if spec.class_:
        used |= imports_of(spec.folder, spec.class_.partition(":")[0]).needed
    if spec.file:
        # A file that the backend cannot read is the class's own, or is reported by the model's check.
        with suppress(LoadError, OSError):
            if any(spec.file.glob("pytorch_model*.bin")) and not any(spec.file.glob("*.safetensors")):
                used.add("bin-weights")
            used |= backend.features(spec)
    return used


@dataclass
class Imports:
    """What a module imports, directly or through the other modules of its folder."""

    needed: set[str] = field(default_factory=set)
    """The top-level modules and features that it cannot do without."""
    sources: list[Path] = field(default_factory=list)
    """The folder's files that it may import, and its own even if that is missing."""
    are_dynamic: bool = False
    """It chooses modules or their folders as it runs, so it may import any."""


def imports_of(folder: Path, module: str) -> Imports:
    """Follows imports through the folder's own modules, and runs none of them."""
    start, installed = folder.joinpath(*module.split(".")), _installed_in(folder)
    found, seen = Imports(), set[tuple[Path, bool]]()
    sources, pending = {start.with_name(f"{start.name}.py")}, [(start, False)]
    while pending:
        stem, is_optional = pending.pop()
        if (stem, is_optional) in seen or stem == folder or not stem.is_relative_to(folder):
            continue
        seen.add((stem, is_optional))
        if stem.relative_to(folder).parts[0] in installed:
            continue
        pending.append((stem.parent, is_optional))
        for source in filter(os.path.isfile, (stem.with_name(f"{stem.name}.py"), stem / "__init__.py")):
            sources.add(source)
            with suppress(OSError, SyntaxError, ValueError, RecursionError, MemoryError):
                for level, name, is_tried in _names(source):
                    base = source.parents[level - 1] if 0 < level <= len(source.parents) else folder
                    pending.append((base.joinpath(*name.split(".")), is_optional or is_tried))
                    found.are_dynamic |= name in _DYNAMIC
                    if not (level or is_optional or is_tried):
                        found.needed.add(name.partition(".")[0])
    found.sources = sorted(sources)
    return found


@until_changed
def _installed_in(folder: Path) -> frozenset[str]:
    """TorchServe installs an archive's requirements into its folder. Their source is not the user's."""
    packages = metadata.distributions(path=[str(folder)])
    return frozenset(file.parts[0].removesuffix(".py") for one in packages for file in one.files or ())


@until_changed
def _names(source: Path) -> frozenset[tuple[int, str, bool]]:
    return frozenset(_walk(ast.parse(source.read_bytes())))


def _walk(node: ast.AST, is_tried: bool = False) -> Iterator[tuple[int, str, bool]]:
    """For each import or feature: its relative level, its dotted name, and whether it is optional."""
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.Import(names=names):
            yield from ((0, alias.name, is_tried) for alias in names)
        case ast.ImportFrom(module=module, names=names, level=level):
            yield from ((level, f"{module or ''}.{alias.name}", is_tried) for alias in names)
        case ast.Attribute(value=ast.Name(id="sys"), attr="path"):
            yield 0, "sys.path", True
        case ast.keyword(arg=str(name)) | ast.Attribute(attr=name) | ast.Name(id=name):
            if name in _FEATURES or name in _DYNAMIC:
                yield 0, name, name in _DYNAMIC
        case ast.If(test=ast.Name(id="TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
            children = list(node.orelse)
    for child in children:
        yield from _walk(child, isinstance(node, ast.Try) and bool(node.handlers))
