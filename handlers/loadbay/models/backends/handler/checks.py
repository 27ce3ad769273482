"""Checks an existing handler's folder without running its code.

An error means that stock TorchServe could not serve it either, or that it needs a worker of its own.
"""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from loadbay.config import ModelSpec
from loadbay.config.document import Document
from loadbay.failures import Failure, Kind, LoadError
from loadbay.files.formats.file_faults import sound_format
from loadbay.files.formats.manifest import MANIFEST, PYTHON_RUNTIMES, model_section, read_manifest_file
from loadbay.files.formats.python_source import (
    Source,
    changes_at_run_time,
    entry_point_problem,
    handler_folders,
    handler_module,
    locate,
    read_source,
)
from loadbay.files.formats.requirements import applies, numbered_lines
from loadbay.host.versions import installed
from loadbay.models.backends.handler.folder import fill_folder, read_settings
from loadbay.models.backends.handler.server import installs_requirements

_ON_ITS_OWN = "Register it with TorchServe as an archive of its own."
# TorchServe's keys that change how its frontend calls a worker, and why one handler cannot have them.
_NOT_HOSTED = {
    "asyncCommunication": "it needs a worker of another kind",
    "parallelType": "it needs ranks of its own",
}
_PARALLEL_TYPES = ("tp", "pp", "pptp", "custom")
_BUILT_IN_NEEDS = {
    **dict.fromkeys(["image_classifier", "image_segmenter", "object_detector"], ("torchvision", "captum")),
    **dict.fromkeys(["vision_handler", "text_classifier", "text_handler"], ("captum",)),
    "dali_image_classifier": ("captum", "nvidia.dali"),
}


def check_entry(spec: ModelSpec) -> Iterator[Failure]:
    with tempfile.TemporaryDirectory(prefix="loadbay-") as scratch:
        folder = Path(scratch).resolve()
        try:
            hollow = fill_folder(spec, folder, weights=False)
            yield from _check_folder(spec, folder, hollow)
        except LoadError as error:
            yield from error.failures


def _check_folder(spec: ModelSpec, folder: Path, hollow: set[Path]) -> Iterator[Failure]:
    """The `hollow` files were unpacked with their size, but without their content."""
    manifest = read_manifest_file(folder)
    described = model_section(manifest)
    if problems := list(_check_manifest(folder, manifest.get("runtime", "python"), described)):
        yield from problems
        return
    settings = read_settings(folder, described)
    yield from _check_hosting(settings)
    yield from _check_state(spec, settings)
    yield from _check_timeout(spec, settings)
    requirements = described.get("requirementsFile")
    if not requirements and spec.install_requirements and _is_file(folder / "requirements.txt"):
        requirements = "requirements.txt"  # Loose files have no manifest to name it.
    installs = bool(requirements and installs_requirements(spec))
    if requirements and _is_file(folder / requirements):
        yield from _check_requirements(folder / requirements, installs)
    elif installs:
        yield _missing_file("requirementsFile", described)

    handler = described["handler"]
    module = handler_module(handler)
    if home := next((one for one in handler_folders(handler, folder) if locate(module, one)), None):
        source = read_source(module, home)
        if source:
            yield from _check_entry_point(handler, source, home)
        for key, failure in _check_model_files(spec, folder, described, hollow):
            if not _is_placeholder(folder / described[key]) or _may_open(source, key, described[key]):
                yield replace(failure, severity="warning")
    elif locate(f"ts.torch_handler.{handler}", folder):
        for package in () if installs else _BUILT_IN_NEEDS.get(handler, ()):
            if not locate(package.partition(".")[0], folder):
                yield _missing_package(package, f"TorchServe's handler {handler} needs {package}")
        yield from (failure for _, failure in _check_model_files(spec, folder, described, hollow))
    elif not installs:
        message = f"The handler {handler} is neither among the model's files nor one of TorchServe's own."
        yield Failure(Kind.ARTIFACT_MISSING, message, hint="Correct its name, or add its file.")


def _check_manifest(folder: Path, runtime: object, described: Mapping[str, str]) -> Iterator[Failure]:
    """TorchServe needs no name or version in it, and opens none of its files but the config."""
    if runtime == "LSP":
        message = "Its runtime is LSP, and a Python worker cannot host TorchServe's C++ one."
        yield Failure(Kind.CONFIG_INVALID, message, hint=_ON_ITS_OWN)
    elif runtime not in PYTHON_RUNTIMES:
        message = f"The manifest's `runtime`, {str(runtime)[:40]}, is not one that TorchServe knows."
        yield Failure(Kind.CONFIG_INVALID, message, hint="Make it `python`.", where=MANIFEST)
    if not described.get("handler"):
        hint = "Give the model's entry a `handler`: the one that the archive was registered with."
        yield Failure(Kind.CONFIG_INVALID, "The manifest has no `handler`.", hint=hint, where=MANIFEST)
    if "configFile" in described and not _is_file(folder / described["configFile"]):
        yield _missing_file("configFile", described)


def _check_hosting(settings: Document) -> Iterator[Failure]:
    is_parallel = settings.top_level("parallelType", "").lower() in _PARALLEL_TYPES
    for key, reason in _NOT_HOSTED.items():
        is_set = is_parallel if key == "parallelType" else settings.top_level(key, False)
        if is_set:
            message = f"It sets `{key}`, and so cannot share a worker: {reason}."
            yield Failure(Kind.CONFIG_INVALID, message, hint=_ON_ITS_OWN, where=settings.where(key))


def _check_state(spec: ModelSpec, settings: Document) -> Iterator[Failure]:
    def refusal(key: str, problem: str, hint: str) -> Failure:
        message = f"It sets `{key}`, {problem}."
        return Failure(Kind.CONFIG_INVALID, message, hint=hint, where=settings.where(key))

    for key in ("sequenceBatching", "continuousBatching"):
        if settings.top_level(key, False) and not spec.wants_process:
            yield refusal(key, "and so needs a process of its own", "Remove `isolate: false` from its entry.")
    if not settings.top_level("sequenceBatching", False):
        return
    if (workers := spec.deployment.workers.count) > 1:
        hint = "Set `minWorkers: 1` in the config, and give the model `replicas`."
        yield refusal("sequenceBatching", f"and {workers} workers would split a sequence among them", hint)
    if settings.top_level("sequenceMaxIdleMSec", 0) <= 0:
        hint = "Add the milliseconds without a request after which a sequence ends."
        yield refusal("sequenceBatching", "and has no `sequenceMaxIdleMSec`", hint)


def _check_timeout(spec: ModelSpec, settings: Document) -> Iterator[Failure]:
    own = settings.top_level("responseTimeout", 0)
    if not spec.timeout and own > spec.deployment.response_timeout:
        message = f"Its `responseTimeout` of {own} s is longer than the worker's, which now limits its calls."
        hint, where = f"Add `timeout: {own}` to its entry.", settings.where("responseTimeout")
        yield Failure(Kind.CONFIG_INVALID, message, severity="warning", hint=hint, where=where)


def _check_entry_point(handler: str, source: Source, folder: Path) -> Iterator[Failure]:
    module = handler_module(handler)
    if runs_loadbay(module, source, folder):
        message = "It is a loadbay archive itself, and archives do not nest."
        yield Failure(Kind.ARTIFACT_FORMAT, message, hint="Add its models to this config instead.")
    elif (problem := entry_point_problem(handler, source)) and not changes_at_run_time(source):
        yield Failure(Kind.CONFIG_INVALID, problem, where=f"{module}.py")


def runs_loadbay(module: str, source: Source, folder: Path) -> bool:
    """Other people's handlers are called `multi_handler.py` and `MultiModelHandler` too."""
    if module != "multi_handler" and "MultiModelHandler" not in source.names:
        return False
    if "multi_handler" in source.names and locate("multi_handler", folder):
        source = read_source("multi_handler", folder) or source
    return "loadbay" in source.names


def _check_model_files(
    spec: ModelSpec, folder: Path, described: Mapping[str, str], hollow: set[Path]
) -> Iterator[tuple[str, Failure]]:
    """What would stop `BaseHandler.initialize`, each with its key in the manifest."""
    for key in ("modelFile", "serializedFile"):
        name = described.get(key)
        if not name or folder / name in hollow:
            continue
        try:
            if not os.path.exists(folder / name):  # noqa: PTH110 (pathlib raises for a name that is too long)
                yield key, _missing_file(key, described)
            elif key == "serializedFile":
                sound_format(spec, folder / name, name)
            elif locate(handler_module(name), folder):
                read_source(handler_module(name), folder)
        except LoadError as error:
            yield key, error.failures[0]


def _is_placeholder(file: Path) -> bool:
    """Old archivers demanded a serialized file, even of a handler that has no weights."""
    return not _is_file(file) or file.stat().st_size == 0


def _may_open(source: Source | None, key: str, name: str) -> bool:
    if source is None or source.mentions(key, name):
        return True
    # TorchServe's own `initialize` opens it, for a subclass that has none or that calls it.
    return "ts" in source.names and source.inherits("initialize")


def _check_requirements(file: Path, installs: bool) -> Iterator[Failure]:
    """These are warnings: TorchServe ignores the list by default, and a handler may not import all of it."""
    for number, written in numbered_lines(file):
        line = re.sub(r"(^|\s+)--.*", "", written)
        where = f"{file.name}:{number}"
        needed = _requirement(line)
        if needed is None:
            if line and not installs and not line.startswith(("-i", "-f")):
                message = f"`{line[:80]}` names no package, so it is neither checked nor installed."
                yield Failure(Kind.DEPENDENCY_MISSING, message, severity="warning", where=where)
            continue
        is_torch = needed.name.lower() == "torch"
        if not applies(needed) or (installs and not is_torch):
            continue
        version = installed(needed.name)
        hint = "If its handler imports that, install it, or add `install_requirements: true` to its entry."
        if not version:
            yield replace(
                _missing_package(needed.name, f"It requires {needed}", where), severity="warning", hint=hint
            )
        elif not needed.specifier.contains(version, prereleases=True):
            message = f"It requires {needed}, and runs on the installed {version}."
            hint = "Check its answers, or add `install_requirements: true` to its entry."
            if is_torch:
                hint = "Check its answers, or install that version: all models use the host's torch."
            yield Failure(Kind.VERSION_MISMATCH, message, severity="warning", hint=hint, where=where)


def _requirement(line: str) -> Requirement | None:
    if line.endswith((".whl", ".tar.gz", ".zip")) and "@" not in line:
        return None
    with suppress(InvalidRequirement):
        return Requirement(line)
    return None


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (pathlib raises for a name that is too long)


def _missing_file(key: str, described: Mapping[str, str]) -> Failure:
    message = f"The manifest's `{key}`, {described[key]}, is not in the archive."
    return Failure(Kind.ARTIFACT_MISSING, message, hint="Pack the archive again with it.", where=MANIFEST)


def _missing_package(package: str, need: str, where: str | None = None) -> Failure:
    message = f"{need}, which is not installed."
    hint = f"Run `pip install {package}` in the server's environment."
    return Failure(Kind.DEPENDENCY_MISSING, message, hint=hint, where=where, details={"module": package})
