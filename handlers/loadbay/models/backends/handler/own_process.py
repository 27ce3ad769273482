"""Runs an existing handler in a process of its own, which starts as its own TorchServe worker would."""

import ast
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from loadbay.failures import LoadError
from loadbay.files.formats.python_source import handler_folders, handler_module, read_source
from loadbay.host.processes.launcher import Launch
from loadbay.models.backends.base import ModuleHost, ModuleProcess
from loadbay.models.backends.handler import host
from loadbay.models.backends.handler.environment import environment_for
from loadbay.models.backends.handler.rows import Message
from loadbay.models.backends.handler.server import installs_requirements
from loadbay.models.backends.handler.service import HandlerService, Send, Unpacked

# torchrun sets these for the worker's ranks. TorchServe and transformers would take the handler for one.
_OF_A_RANK = re.compile(r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+")


class HandlerHost(ModuleHost):
    """Its replicas share one folder, as TorchServe's workers do."""

    def __init__(self, files: Unpacked, workers_launch: Launch, deadline: float) -> None:
        self._files = files
        variables = {
            name: value for name, value in workers_launch.variables.items() if not _OF_A_RANK.fullmatch(name)
        }
        variables["PYTHONPATH"] = os.pathsep.join(self._python_path(variables.get("PYTHONPATH", "")))
        self.launch = replace(
            workers_launch,
            variables=variables,
            path=self._without_workers_archive(workers_launch.path),
            folder=str(files.folder),
            python=self._python(deadline),
            modules=[host.__name__],
            libraries=list(self._first_imports()),
        )

    def load(self, process: ModuleProcess, device: torch.device, threads: int) -> HandlerService:
        return _InOwnProcess(self._files, process, device, threads)

    def _python(self, deadline: float) -> Path | None:
        files = self._files
        # An entry that asks for them may be of loose files, whose manifest names none.
        unnamed = "requirements.txt" if files.spec.install_requirements else ""
        requirements = files.folder / files.described.get("requirementsFile", unnamed)
        if installs_requirements(files.spec) and requirements.is_file():
            return environment_for(requirements, deadline)
        return None

    def _python_path(self, inherited: str) -> list[str]:
        """As TorchServe's frontend makes it. `code/serve:handle` is found in the folder `code`."""
        *inner, own = map(str, handler_folders(self._files.described["handler"], self._files.folder))
        return [*inner, *self._without_workers_archive(inherited.split(os.pathsep)), own]

    def _without_workers_archive(self, path: Sequence[str]) -> list[str]:
        """Under `loadbay serve`, the archive is a folder of links to the one that holds the config."""
        own = self._files.spec.folder.resolve()
        return [
            one for one in path if one and Path(one).resolve() != own and not Path(one, "MAR-INF").is_dir()
        ]

    def _first_imports(self) -> Iterator[str]:
        """What the handler imports before any code of its own has run, and so may find imported already."""
        folder, statements = self._files.folder, []
        with suppress(LoadError):  # The load says what is wrong with it.
            if source := read_source(handler_module(self._files.described["handler"]), folder):
                statements = source.tree.body
        for statement in statements:
            match statement:
                case ast.Expr(value=ast.Constant()):
                    continue
                case ast.Import(names=aliases):
                    names = [alias.name for alias in aliases]
                case ast.ImportFrom(module=str(module)):
                    names = [module]
                case _:
                    return
            for top in (name.partition(".")[0] for name in names):
                if (folder / top).exists() or (folder / f"{top}.py").exists():
                    return
                yield top


class _InOwnProcess(HandlerService):
    def __init__(self, files: Unpacked, process: ModuleProcess, device: torch.device, threads: int) -> None:
        super().__init__(files)
        self._process = process
        self.weights = process.call(host.load, files.setup(device), threads)

    def _predict(self, messages: Sequence[Message], send: Send) -> tuple[bytes, host.Raised | None]:
        self._process.callbacks["part"] = send
        try:
            return self._process.call(host.predict, messages)
        finally:
            self._process.callbacks.pop("part", None)
