"""The whole check, as it runs outside a worker: on a folder, a config file or an archive."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from loadbay.checks.code import check_classes, check_handler
from loadbay.checks.config_entries import read_config
from loadbay.checks.findings import Findings, inspect
from loadbay.checks.frontend import Frontend
from loadbay.checks.layout import check_config_name, check_layout, named_files
from loadbay.checks.manifest import read_manifest
from loadbay.checks.plan import Plan, make_plan
from loadbay.config import Config
from loadbay.config.document import Document
from loadbay.failures import Failure, Kind, LoadError, errors
from loadbay.files.formats.identify import Format, identify
from loadbay.files.formats.unpacker import Unpacker
from loadbay.models.backends.registry import backend_for

_MODEL_FORMATS = {
    Format.TORCHSCRIPT,
    Format.CHECKPOINT,
    Format.EXPORTED,
    Format.SAFETENSORS,
    Format.ONNX,
    Format.GGUF,
}

LoadCheck = Callable[[Findings], Iterable[Failure]]
"""Loads the models that have passed so far."""


@dataclass(frozen=True)
class CheckResult:
    """Every problem found, and the memory plan. `result[key]` reads `to_dict()`."""

    failures: tuple[Failure, ...]
    plan: Plan

    @property
    def ok(self) -> bool:
        """There is no error, though there may be warnings."""
        return not errors(self.failures)

    def to_dict(self) -> dict[str, Any]:
        """What `loadbay check --json` prints."""
        failures = [failure.to_dict() for failure in self.failures]
        return {"ok": self.ok, "failures": failures, "plan": self.plan.to_dict()}

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __bool__(self) -> bool:
        return self.ok


def examine(path: Path, frontend: Frontend, load_check: LoadCheck | None = None) -> CheckResult:
    path = path.absolute()
    if not os.path.exists(path):  # noqa: PTH110 (pathlib raises under a folder that may not be read)
        return _unreadable(path, Failure(Kind.ARTIFACT_MISSING, f"{path} does not exist.", where=path.name))
    if path.is_dir():
        return _examine_folder(
            path, frontend, is_archive=os.path.lexists(path / "MAR-INF"), load_check=load_check
        )
    if path.is_file() and path.name.lower().endswith((".mar", ".tar.gz", ".tgz", ".zip")):
        return _examine_packed(path, frontend, load_check)
    with suppress(OSError):  # the config's reader names these
        if (found := identify(path)) in _MODEL_FORMATS:
            message = f"{path.name} is {found.value}, not a folder, a config or an archive."
            hint = "Check its folder, or write a config for it with `loadbay init`."
            return _unreadable(path, Failure(Kind.ARTIFACT_FORMAT, message, hint=hint, where=path.name))
    return _result(inspect(path.parent, frontend, path.name, digest=True), [], load_check)


def _examine_folder(
    folder: Path, frontend: Frontend, *, is_archive: bool, load_check: LoadCheck | None = None
) -> CheckResult:
    if not is_archive:
        return _result(inspect(folder, frontend, digest=True), list(check_config_name(folder)), load_check)
    manifest = read_manifest(folder)
    findings = inspect(folder, frontend, manifest.config_name, digest=True)
    handler_failures = check_handler(manifest.handler, folder) if manifest.handler else ()
    unseen = [failure for failure in manifest.failures if failure not in findings.failures]
    return _result(findings, [*unseen, *handler_failures, *check_layout(findings.config)], load_check)


def examine_staged(folder: Path, findings: Findings) -> CheckResult:
    """Check a folder that is about to become an archive. `findings` is what `inspect` found in it."""
    result = _result(findings, [*check_config_name(folder), *check_layout(findings.config)], None)
    return replace(result, failures=tuple(_relative(result.failures, folder, ".")))


def _examine_packed(path: Path, frontend: Frontend, load_check: LoadCheck | None) -> CheckResult:
    with tempfile.TemporaryDirectory(prefix="loadbay-") as scratch:
        folder = Path(scratch).resolve() / "archive"
        folder.mkdir()
        packed = Unpacker(path, folder)
        try:
            packed.unpack(weights=load_check is not None)
            packed.fill(set(_files_needed_whole(folder)))
        except LoadError as error:
            return _unreadable(path, *error.failures)
        result = _examine_folder(folder, frontend, is_archive=True, load_check=load_check)
    return replace(result, failures=tuple(_relative(result.failures, folder, path.name)))


def _files_needed_whole(folder: Path) -> Iterator[Path]:
    config = read_config(folder, read_manifest(folder).config_name, lambda _: {})
    for spec in config.specs.values():
        for key, name in named_files(spec):
            if key != "path" or spec.sha256 or not backend_for(spec).checks_headers_only:
                yield Path(os.path.normpath(spec.folder / name))


def _result(findings: Findings, archive_failures: list[Failure], load_check: LoadCheck | None) -> CheckResult:
    # The archive's layout says why a file is missing, where the model's own check says only that it is.
    explained = {(f.kind, f.model, f.where) for f in archive_failures if f.model}
    failures = [f for f in findings.failures if (f.kind, f.model, f.where) not in explained]
    plan = make_plan(findings.config)
    failures += [*archive_failures, *check_classes(findings.config), *plan.failures]
    if load_check:
        failures += load_check(replace(findings, failures=tuple(failures)))
    return CheckResult((*failures, *findings.frontend.check_host(findings.config)), plan)


def _unreadable(path: Path, *failures: Failure) -> CheckResult:
    return CheckResult(failures, make_plan(Config(Document(path))))


def _relative(failures: Iterable[Failure], folder: Path, name: str) -> Iterator[Failure]:
    """Take the temp folder's path out of the failures, since it means nothing to the reader."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return value.replace(f"{folder}/", "").replace(str(folder), name) if isinstance(value, str) else value

    return (Failure.from_dict(plain(failure.to_dict())) for failure in failures)
