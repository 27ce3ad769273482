"""The requirements file of a vendored archive: what its workers import, and never a second torch."""

import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from loadbay.checks.usage import used_by
from loadbay.cli.programs import ToolError
from loadbay.config import Config
from loadbay.config.urls import is_url
from loadbay.failures import Failure, Kind, listed
from loadbay.files.formats.requirements import applies, numbered_lines
from loadbay.frontends.torchserve.deployment import uses_torchrun
from loadbay.host.versions import installed, minor_release
from loadbay.models.backends.registry import backend_for

REQUIREMENTS = "requirements.txt"

# TorchServe installs with --upgrade, so naming any of these would bring the newest torch.
_PROVIDED = re.compile(r"loadbay|torch(serve|vision|audio|text|-xla|-neuronx?|-model-archiver)?")
_CLI_ONLY = {"rich", "typer"}
_OWN_SERVER_ONLY = {
    "grpcio",
    "httptools",
    "prometheus-client",
    "protobuf",
    "python-multipart",
    "uvicorn",
    "uvloop",
}
_INDEX_OPTION = re.compile(r"-[fi]|--(find-links|(extra-)?index-url|no-index|trusted-host|only-binary|pre)")
_USE_VENV = "add `useVenv: true` to model-config.yaml, under which pip counts the host's torch."


def requirements(config: Config) -> tuple[str, list[Failure]]:
    """The file's text, with the folder's own requirements last, and what is wrong with it."""
    options, listed_by_user = _read(config.folder / REQUIREMENTS)
    provided = [one for one in listed_by_user if _PROVIDED.fullmatch(_name(one))]
    specs = [spec for spec in config.specs.values() if not spec.split]
    used = {module for spec in specs for module in used_by(spec)}
    backends = [backend for spec in specs if (backend := backend_for(spec)).will_load(spec)]
    on_host = {name: extra for backend in backends for name, extra in backend.requires.items()}
    if is_url(config.settings.repository or "") or any(spec.source.urls for spec in specs):
        on_host["s3fs"] = "loadbay[remote]"
    used -= on_host.keys()
    if "transformers" in on_host:  # It comes with the tokenizers that suits it.
        used.discard("tokenizers")
    wanted = [*_worker_requirements(used), *(one for one in listed_by_user if one not in provided)]
    failures = list(
        _check_venv_install(config)
        if config.document.top_level("useVenv", False)
        else _check_target_install(wanted, config)
    )
    if provided:
        message = f"Left out, since the host or the archive provides them: {listed(map(_name, provided))}."
        failures.append(_warning(message, "To insist on their versions, use `requires` in the config."))
    if on_host := {name: extra for name, extra in on_host.items() if name not in map(_name, wanted)}:
        message = f"The packages of loadbay's extras are left to the host: {listed(on_host)}."
        failures.append(_warning(message, f"Install {listed(sorted(set(on_host.values())))} there."))
    if unlisted := sorted(_packages_of(used) - set(map(_name, wanted))):
        message = f"Your models import what this file does not list: {listed(unlisted)}."
        failures.append(_warning(message, "List them there, or install them on the host."))
    return "".join(f"{line}\n" for line in (*options, *wanted)), failures


def _read(path: Path) -> tuple[list[str], list[Requirement]]:
    """The options that say where pip looks, and the packages."""
    options, packages = [], []
    for number, line in numbered_lines(path) if path.is_file() else ():
        if "\N{REPLACEMENT CHARACTER}" in line:
            raise ToolError(f"{path.name} is not UTF-8, at line {number}. Save it as UTF-8.")
        if _INDEX_OPTION.match(line):
            options.append(line)
        else:
            try:
                packages.append(Requirement(line))
            except InvalidRequirement:
                raise ToolError(
                    f"{path.name}:{number} is neither a package nor an index option. Write one a line, "
                    "as `name==1.0` or `name @ URL`, without -r, -c, -e or --hash."
                ) from None
    return options, packages


def _worker_requirements(used: set[str]) -> Iterator[Requirement]:
    unused = _CLI_ONLY | _OWN_SERVER_ONLY | ({"tokenizers"} - used)
    for needed in _dependencies(Requirement("loadbay")):
        if _name(needed) not in unused and not _PROVIDED.fullmatch(_name(needed)):
            yield needed
    # pip's newest NumPy would hide the host's. The serving host's torch is taken to be the one here.
    if (torch := installed("torch")) and minor_release(torch) < (2, 3):
        yield Requirement("numpy<2")


def _packages_of(modules: set[str]) -> set[str]:
    """The packages of this host that provide these, other than those that every host has."""
    providers = metadata.packages_distributions()
    names = {canonicalize_name(name) for module in modules for name in providers.get(module, ())}
    return {name for name in names if not _PROVIDED.fullmatch(name)}


def _check_venv_install(config: Config) -> Iterator[Failure]:
    if uses_torchrun(config.document):
        message = "TorchServe starts ranks outside the venv of `useVenv`, so they would lack these packages."
        yield _error(message, "Remove `useVenv`, and install on the host what depends on torch.")


def _check_target_install(wanted: list[Requirement], config: Config) -> Iterator[Failure]:
    """Without `useVenv`, TorchServe runs `pip --target` on the archive, which ignores what the host has."""
    to_install: set[str] = set()
    for needed in filter(applies, wanted):
        try:
            names = set(_with_dependencies(needed, set()))
        except metadata.PackageNotFoundError as error:
            message = f"{error.name} is not installed here, so it may bring a second torch unnoticed."
            yield _error(message, f"Install it here, or {_USE_VENV}")
            continue
        if "torch" in names:
            message = f"TorchServe would install a second torch for {needed.name}."
            yield _error(message, f"Install it on the host instead, or {_USE_VENV}")
        to_install |= names
    for path in config.folder.iterdir():
        if path.name in to_install:
            yield _error(f"pip would replace your `{path.name}` with the package of that name.", "Rename it.")


def _with_dependencies(needed: Requirement, seen: set[Requirement]) -> Iterator[str]:
    seen.add(needed)
    yield _name(needed)
    if _name(needed) != "torch":
        for further in _dependencies(needed):
            if further not in seen:
                yield from _with_dependencies(further, seen)


def _dependencies(needed: Requirement) -> list[Requirement]:
    declared = map(Requirement, metadata.requires(needed.name) or ())
    return [one for one in declared if applies(one, needed.extras)]


def _name(needed: Requirement) -> str:
    return canonicalize_name(needed.name)


def _error(message: str, hint: str) -> Failure:
    return Failure(Kind.CONFIG_INVALID, message, hint=hint, where=REQUIREMENTS)


def _warning(message: str, hint: str) -> Failure:
    return Failure(Kind.CONFIG_INVALID, message, severity="warning", hint=hint, where=REQUIREMENTS)
