"""Starts llama.cpp's server in each of a revision's processes."""

import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError
from loadbay.files.formats.file_faults import fault
from loadbay.host.private_folder import private_folder
from loadbay.host.processes.launcher import Launch
from loadbay.models.backends.base import ModuleHost, ModuleProcess
from loadbay.models.backends.llamacpp import server
from loadbay.models.backends.llamacpp.connection import Connection
from loadbay.models.backends.llamacpp.model_file import POOLINGS, describe

_LOG_DELAY_SECONDS = 0.2  # llama.cpp writes its log from another thread.
_NO_MEMORY = re.compile(r".*(failed to allocate|unable to allocate|insufficient memory|bad_alloc).*")
_BAD_MODEL = re.compile(r"error loading model: (.*)")


@contextmanager
def hosting(spec: ModelSpec, launch: Launch) -> Iterator[ModuleHost]:
    with private_folder() as folder:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            yield _Host(spec, launch, folder, descriptor)
        finally:
            os.close(descriptor)


class _Host(ModuleHost):
    """The server opens no port. Its socket is in a folder that only this user can enter, and needs a key."""

    def __init__(self, spec: ModelSpec, launch: Launch, folder: Path, descriptor: int) -> None:
        self.launch = replace(launch, modules=[server.__name__])
        self._spec, self._folder = spec, folder
        self._short_folder = f"/proc/self/fd/{descriptor}"

    def load(self, process: ModuleProcess, device: torch.device, threads: int) -> Connection:
        file = describe(self._spec, download=True)
        name, key = f"{secrets.token_hex(8)}.sock", secrets.token_hex(32)
        pooling = "rank" if self._spec.task == "text-ranking" else ""
        if "pooling" in self._spec.model_fields_set:
            pooling = self._spec.pooling
        options = server.Options(
            str(file.path.absolute()),
            str(self._folder / name),
            key,
            threads,
            file.slots,
            file.cache_tokens,
            file.slots_share_cache,
            text_tokens=0 if self._spec.task == "text-generation" else file.max_length,
            pooling=POOLINGS.get(pooling),
        )
        try:
            features = process.call(server.start, options)
        except (RuntimeError, MemoryError) as error:
            time.sleep(_LOG_DELAY_SECONDS)
            raise LoadError(load_failure(self._spec, f"{process.callbacks['output']()}\n{error}")) from None
        return Connection(file, features, f"{self._short_folder}/{name}", key, process)


def load_failure(spec: ModelSpec, output: str) -> Failure:
    """The library's exception says nothing of the cause, which is in its log."""
    if found := _NO_MEMORY.search(output):
        message = f"llama.cpp could not allocate the memory for {spec.path}."
        hint = "Lower `max_length` and `cache_tokens`, or use a file with fewer bits."
        return replace(fault(spec, Kind.HOST_MEMORY, message, hint), cause=found[0][:300], retryable=True)
    if found := _BAD_MODEL.search(output):
        message = f"llama.cpp could not load {spec.path}: {found[1][:300]}"
        hint = "Convert the model again, or run `pip install --upgrade xllamacpp`."
        return fault(spec, Kind.ARTIFACT_FORMAT, message, hint)
    message = f"llama.cpp could not load {spec.path}."
    return fault(spec, Kind.UNKNOWN, message, "The server's log has its output.", output=output[-2000:])
