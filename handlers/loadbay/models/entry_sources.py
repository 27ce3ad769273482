"""Which remote files an entry needs: those that it names, and those that they name in turn."""

import ast
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from loadbay.config import CONFIG_NAME, ModelSpec
from loadbay.config.urls import split_url, url_under
from loadbay.failures import LoadError
from loadbay.files.downloads.optional_files import answer_for, file_if_there, settings_in
from loadbay.files.downloads.remote_file import (
    NoFileError,
    NotFoundError,
    RemoteFile,
    files_at,
    last_name,
    look_up,
)
from loadbay.files.huggingface.hub import is_hub_name
from loadbay.files.huggingface.model_folder import BASE_MODEL, lone_adapter_config
from loadbay.models.backends.registry import backend_for
from loadbay.models.backends.settings.folders import TASKS_WITH_SETTINGS, other_entries

_LABELS = "index_to_name.json"
_NEVER_THE_USERS = sys.stdlib_module_names | {"loadbay", "numpy", "torch", "ts"}


@dataclass(frozen=True)
class Source:
    """The file or folder that one key of an entry names."""

    spec: ModelSpec
    key: str
    url: str

    @property
    def digest(self) -> str | None:
        return self.spec.sha256 if self.key == "path" else None

    def files(self) -> list[RemoteFile]:
        return files_at(self.url, last_name(self.url))

    def files_unless_on_hub(self) -> list[RemoteFile] | None:
        """In a remote repository, `OWNER/NAME` is the hub's only if the repository surely has no OWNER."""
        name, repository = self.spec.path or "", self.spec.document.url
        if self.key != "path" or not repository or not is_hub_name(self.spec.folder, name):
            return self.files()
        try:
            return self.files()
        except NoFileError as error:
            # A revision marks the hub's name, even where the server will not say what it has.
            if "@" not in name and not (isinstance(error, NotFoundError) and _lacks_owner(repository, name)):
                hint = f"{error.failures[0].hint or ''} For the hub's model, write `{name}@main`.".strip()
                raise LoadError(replace(error.failures[0], hint=hint)) from None
        _confirm_readable(repository)
        return None

    def companions(self, folder: Path) -> list[RemoteFile]:
        """What belongs beside the file that `folder` has, such as an ONNX graph's weights."""
        main = folder / last_name(self.url)
        files = self._settings_beside(main)
        if self.key == "path":
            files += self._named_by(main) if main.is_file() else self._base_model(main)
        return files

    def _settings_beside(self, main: Path) -> list[RemoteFile]:
        """The settings files that `named_folders` would find for a local file. They go beside its copy."""
        spec = self.spec
        is_named = self.key in ("path", "tokenizer") or (self.key, main.name) == ("labels", "config.json")
        if not is_named or spec.task not in TASKS_WITH_SETTINGS or not spec.folder_settings:
            return []
        own = url_under(self.url, ".." if main.is_file() else ".")
        places = [own] if main.is_file() else []
        if split_url(own)[1].lower().endswith("/onnx"):
            places.append(url_under(own, ".."))
        if self.key == "path" and spec.document.url and other_entries(spec):
            places = [place for place in places if place != url_under(spec.document.url, ".")]
        files: dict[str, RemoteFile] = {}
        for place in reversed(places):  # The nearer file wins.
            found = settings_in(place, main.parent, of_images=spec.task == "image-classification")
            files |= {file.name: file for file in found}
        if places:
            look_up(self.url)  # A server that denies everything has not said that the settings are absent.
        return list(files.values())

    def _named_by(self, main: Path) -> list[RemoteFile]:
        folder = main.parent
        local = self.spec.model_copy(update={"path": str(main)})
        paths = (Path(os.path.normpath(path)) for path in backend_for(local).companions(local))
        names = [str(path.relative_to(folder)) for path in paths if folder in path.parents and path != main]
        files = [file for name in names for file in files_at(url_under(self.url, f"../{name}"), name)]
        if self.spec.handler:
            files += file_if_there(url_under(self.url, f"../{_LABELS}"), _LABELS)
            if not self.digest:
                look_up(self.url)  # A server that refuses everything has not said that the labels are absent.
        return files

    def _base_model(self, adapter: Path) -> list[RemoteFile]:
        """A PEFT adapter's `OWNER/NAME` may be the repository's. The load finds it inside the adapter."""
        repository = self.spec.document.url
        if not repository or not (config := lone_adapter_config(adapter)):
            return []
        base = config.data.get(BASE_MODEL)
        if not isinstance(base, str) or not is_hub_name(self.spec.folder, base):
            return []
        source = Source(self.spec.model_copy(update={"path": base}), "path", url_under(repository, base))
        owner = f"{adapter.name}/{base.rpartition('/')[0]}"
        return [replace(file, name=f"{owner}/{file.name}") for file in source.files_unless_on_hub() or []]


class BesideConfig(Source):
    """What a model looks for beside a remote repository's config: its code, and the default labels."""

    def files(self) -> list[RemoteFile]:
        files = [file for module in _modules_of(self.spec) for file in self._module(module)]
        if self.spec.handler or _takes_default_labels(self.spec):
            files += file_if_there(url_under(self.url, _LABELS), _LABELS)
        _confirm_readable(self.url)
        return files

    def companions(self, folder: Path) -> list[RemoteFile]:
        """The modules that those in `folder` import."""
        imported = {name for source in folder.rglob("*.py") for name in _imports(source)} - _NEVER_THE_USERS
        lacking = sorted(imported - {path.name.removesuffix(".py") for path in folder.iterdir()})
        files = [file for name in lacking for file in self._module(name)]
        if lacking:
            _confirm_readable(self.url)
        return files

    def _module(self, name: str) -> list[RemoteFile]:
        """Its file, or else its package. A folder without any Python is no package."""
        if source := file_if_there(url_under(self.url, f"{name}.py"), f"{name}.py"):
            return source
        try:
            package = files_at(url_under(self.url, name), name)
        except NoFileError:  # nginx refuses every folder by default. The load names an import that fails.
            return []
        return package if any(file.name.endswith(".py") for file in package) else []


def sources_of(spec: ModelSpec) -> Iterator[Source]:
    yield from (Source(spec, key, url) for key, url in spec.urls.items())
    if spec.document.url and (_modules_of(spec) or _takes_default_labels(spec)):
        yield BesideConfig(spec, "class", spec.document.url)


def _modules_of(spec: ModelSpec) -> list[str]:
    package = (spec.class_ or "").partition(":")[0].partition(".")[0]
    given = filter(None, [package, spec.handler, spec.model_file])
    names = (name.partition(":")[0].removesuffix(".py") for name in given)
    return [name for name in names if name and ".." not in name and not name.startswith("/")]


def _takes_default_labels(spec: ModelSpec) -> bool:
    return spec.task.endswith("-classification") and spec.labels is None


def _imports(source: Path) -> Iterator[str]:
    """The top-level names. The load reports a file that does not parse."""
    with suppress(OSError, SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(source.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


def _lacks_owner(repository: str, name: str) -> bool:
    """Asks for a file too, since a server that lists no folders answers "not found" for a folder."""
    paths = (name.partition("/")[0] + "/", f"{name}/config.json")
    return all(answer_for(url_under(repository, path), look_up) is NotFoundError for path in paths)


def _confirm_readable(repository: str) -> None:
    """Raises unless the config can be read. Only then does a "not found" mean that a file is absent."""
    files_at(url_under(repository, CONFIG_NAME), CONFIG_NAME)
