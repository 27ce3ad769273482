"""`loadbay init`: writes a commented config for some model files."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import indent
from typing import Annotated

import typer
import yaml

from loadbay.cli.default_versions import default_version
from loadbay.cli.display import err, exit_on_error, out, show_failures
from loadbay.cli.existing_deployment import (
    ExistingDeployment,
    Models,
    ModelStore,
    entry_keys,
    entry_name,
    is_properties,
    read_deployment,
    refuse_stray_flags,
)
from loadbay.cli.names import plain_name, unique_names
from loadbay.cli.programs import ToolError
from loadbay.config import CONFIG_NAME, ModelSpec
from loadbay.config.document import Document
from loadbay.failures import errors
from loadbay.failures.wording import printable
from loadbay.files.formats.identify import Format, identify
from loadbay.files.huggingface.download import described_at
from loadbay.files.huggingface.hub import is_hub_name
from loadbay.files.huggingface.hub_file import is_hub_file
from loadbay.frontends.server.deployment.properties import KEYS
from loadbay.models.backends.handler.folder import describe_archive, is_archive
from loadbay.models.backends.registry import matching_backend
from loadbay.models.specs import implied_task
from loadbay.models.tasks.registry import TASKS

_HEAD = """\
minWorkers: 1
maxWorkers: 1  # Without this, TorchServe ignores minWorkers and starts a worker per vCPU.
batchSize: {batch_size}  # The most requests that the worker takes at once. Different models run side by side.
maxBatchDelay: 1  # How many milliseconds it waits to fill a batch. TorchServe's default is 100.

loadbay:
  on_failure: degrade  # Serve what loaded. With `exit`, a failed model fails the archive.

models:
"""
_NEEDS_A_CLASS = """\
    # This file is {what}, not TorchScript. Name a loadbay.Model subclass whose `load` reads it:
    # class: my_models:MyModel
"""
_NEEDS_A_TASK = """\
    # task: text-embedding  # Or another of Hugging Face's tasks.
    # class: my_models:MyModel  # If transformers has no pipeline for the model.
"""
_GGUF = """\
    backend: llamacpp
    task: {}
    # max_length: 2048  # The most tokens in a text, or in a prompt with its answer.
"""
_TIMEOUT = "    timeout: {}  # The archive's own responseTimeout.\n"
_BATCH_SIZE = 8
_CARRIED_OVER = {
    "model_store",
    "load_models",
    "models",
    "model_snapshot",
    "install_py_dep_per_model",
    "default_workers_per_model",
    "default_response_timeout",
    "default_startup_timeout",
}
_UNUSABLE = {Format.EMPTY, Format.TRUNCATED, Format.LFS_POINTER}


@dataclass(frozen=True)
class _Entry:
    path: Path
    name: str
    keys: str
    """Its lines below `path`."""
    needs_task: bool = False
    warning: str = ""
    version: str = ""
    """An archive's own version."""
    batch_size: int = 1


def init(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...", help="Model files, folders, archives, hub names or a config.properties."
        ),
    ],
    force: Annotated[bool, typer.Option("--force", help=f"Replace an existing {CONFIG_NAME}.")] = False,
    model_store: ModelStore = None,
    models: Models = None,
) -> None:
    """Write a commented model-config.yaml for these models, in the current folder."""
    config = Path(CONFIG_NAME)
    with exit_on_error():
        if len(files) == 1 and is_properties(files[0]):
            deployment = read_deployment(files[0], model_store, models)
            entries, notes = _from_deployment(deployment), list(_left_behind(deployment))
        elif any(map(is_properties, files)):
            raise typer.BadParameter("give a config.properties alone.", param_hint="FILE...")
        else:
            refuse_stray_flags(model_store, models)
            entries, notes = _from_files(files), []
            if any(entry.version for entry in entries) and Path("config.properties").is_file():
                notes = ["To keep the batch sizes and workers of config.properties, give that file instead."]
        batch_size = max(_BATCH_SIZE, *(entry.batch_size for entry in entries))
        text = _HEAD.format(batch_size=batch_size) + "".join(_lines(entries))
        try:
            with config.open("w" if force else "x", encoding="utf-8") as file:
                file.write(text)
        except FileExistsError:
            raise ToolError(f"{config} already exists. Pass --force to replace it.") from None
    next_step = "Set each model's task, then run" if any(one.needs_task for one in entries) else "Run"
    out.print(f"Wrote {config}. {next_step} `loadbay serve .`")
    for entry in entries:
        if entry.warning:
            out.print(f"{printable(str(entry.path))} {printable(entry.warning)}", style="yellow")
    for note in notes:
        out.print(printable(note), style="yellow")


def _from_files(files: list[Path]) -> list[_Entry]:
    formats = dict(map(_identified, files))
    if faults := [f"{path} is {found.value}." for path, found in formats.items() if found in _UNUSABLE]:
        raise ToolError("\n".join([*faults, "Nothing was written."]))
    return _named_by_version([_entry(path, found) for path, found in formats.items()])


def _from_deployment(deployment: ExistingDeployment) -> list[_Entry]:
    show_failures(deployment.failures, err)
    if errors(deployment.failures):
        raise ToolError("Nothing was written.")
    entries = []
    # Defaults come first, so that no other version's name can take theirs.
    for model in sorted(deployment.models, key=lambda model: not model.is_default):
        if not model.is_loadbay:
            keys = indent(yaml.safe_dump(entry_keys(model, deployment.settings), sort_keys=False), "    ")
            path, size = _as_configured(model.path), model.tuning.batch_size
            entries.append(_Entry(path, entry_name(model), keys, batch_size=size))
    if not entries:
        raise ToolError(
            "It starts no archive with a handler of its own. If your command has --models, give it too."
        )
    return entries


def _left_behind(deployment: ExistingDeployment) -> Iterator[str]:
    for model in deployment.models:
        if model.is_loadbay:
            yield f"{model.url} was left out, since loadbay packed it. Copy the entries of its own config."
    keys = [key for key in deployment.settings.properties if key in KEYS and key not in _CARRIED_OVER]
    if keys:
        yield f"A config has no place for {', '.join(keys)}. `loadbay serve --start` takes the file whole."
    yield from deployment.surprises()


def _identified(file: Path) -> tuple[Path, Format]:
    if os.path.exists(file):  # noqa: PTH110 (pathlib may raise)
        return _as_configured(file), identify(file)
    if is_hub_file(Path(), str(file)):
        return file, Format.GGUF
    message = f"{printable(str(file))} does not exist."
    if is_hub_name(Path(), str(file)):
        if described_at(Path(), str(file)).exists():
            return file, Format.FOLDER
        message += " Nor could its config.json be read from the Hugging Face hub, which needs loadbay[hf]."
    raise typer.BadParameter(message, param_hint="FILE...")


def _as_configured(file: Path) -> Path:
    """A relative path if the file is in this folder, or else an absolute one: `..` breaks in an archive."""
    file = Path(os.path.realpath(file.parent), file.name)
    return file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file


def _entry(path: Path, found: Format) -> _Entry:
    if is_archive(path):
        archive = describe_archive(path)
        keys = _TIMEOUT.format(archive.timeout) if archive.timeout else ""
        return _Entry(path, archive.name, keys, version=archive.version)
    name = path.name if found is Format.FOLDER else path.stem
    if found is Format.GGUF:
        return _Entry(
            path, name, _GGUF.format(implied_task("llamacpp", Path(), str(path)) or "text-generation")
        )
    if task := implied_task("", Path(), str(path)):
        return _Entry(path, name, _task_lines(task))
    if (described_at(Path(), str(path)) / "config.json").exists():
        warning = "is a Hugging Face model whose task is not known, so it needs a `task` or a `class`."
        return _Entry(path, name, _NEEDS_A_TASK, needs_task=True, warning=warning)
    if task := _first_matching_task(path):
        return _Entry(path, name, _task_lines(task), needs_task=True)
    warning = f"is {found.value}, so it needs a `class`."
    return _Entry(path, name, _NEEDS_A_CLASS.format(what=found.value), needs_task=True, warning=warning)


def _first_matching_task(path: Path) -> str | None:
    """The first task with a backend that recognises the file."""
    for name, task in TASKS.items():
        spec = ModelSpec.model_construct(path=str(path), task=name).placed(
            "", Document(Path(CONFIG_NAME)), task
        )
        if not task.runs_users_code and matching_backend(spec):
            return name
    return None


def _task_lines(task: str) -> str:
    return TASKS[task].init_lines or f"    task: {task}\n"


def _named_by_version(entries: list[_Entry]) -> list[_Entry]:
    """Adds the version to the names of an archive's versions, except for the default one."""
    archives: dict[str, dict[Path, str]] = defaultdict(dict)
    for entry in entries:
        if entry.version:
            archives[entry.name][entry.path] = entry.version
    named = {entry.path: entry for entry in entries}
    for name, files in archives.items():
        if len(set(files.values())) == 1:
            continue
        default, reason = default_version(name, files)
        for path, version in files.items():
            if version == default:
                warning = f"answers as `{plain_name(name)}`. Its version, {version}, is {reason}."
                named[path] = replace(named[path], warning=warning)
            else:
                named[path] = replace(named[path], name=f"{name}-{version}")
    return list(named.values())


def _lines(entries: list[_Entry]) -> Iterator[str]:
    for name, entry in zip(unique_names(one.name for one in entries), entries, strict=True):
        yield f"  {_scalar(name)}:\n    path: {_scalar(str(entry.path))}\n{entry.keys}"


def _scalar(text: str) -> str:
    """YAML on one line, quoted only where it would otherwise be read as something else."""
    style = None if text.isprintable() else '"'
    dumped = yaml.safe_dump(text, default_style=style, allow_unicode=True, width=float("inf"))
    return dumped.partition("\n")[0]
