"""One config that is followed while the worker runs: the archive's own, or a repository's."""

import logging
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from loadbay.config.document import Document
from loadbay.config.limits import MOST_BYTES
from loadbay.config.parsing import parse_document, read_document, read_text
from loadbay.config.urls import url_under
from loadbay.failures import Failure, Kind, LoadError, human_bytes
from loadbay.files.downloads.remote_file import RemoteFile, download
from loadbay.files.stamps import Stamp, stamp
from loadbay.files.watching.polling import Watch
from loadbay.files.watching.read_leases import is_being_written
from loadbay.host.state_dir import write_whole

log = logging.getLogger("loadbay")

# A file that is being written may parse, and lack models. So one that has shrunk must stay so for longer.
_SHRUNK_SECONDS = 0.8
_MEMORY_VERSION = 1


class ConfigFile:
    """`place` says where the file is and what it is called. `memory` keeps its last good entries."""

    poll_seconds = 0.2

    def __init__(self, place: Document, memory: Path | None, document: Document | None = None) -> None:
        self._place, self._memory = place, memory
        self.document = document
        """The last version that could be used."""
        self.problems: tuple[Failure, ...] = ()
        """Why the file cannot be used as it is now."""
        self._text = document.text if document and document.path == place.path else ""
        self._watch: Watch[Stamp | None] = Watch(None, lambda _: stamp(place.path))
        self._watch.is_pending = True  # It may change, or be deleted, before the first poll.
        self._remembered: Mapping[str, Any] | None = None
        self._reading = threading.Lock()

    def read(self) -> bool:
        """True if `document` or `problems` has changed."""
        with self._reading:
            before = self.document, self.problems
            try:
                text = self._fetch()
                if text != self._text or not self.document or not text:
                    self.document, self._text = self._parse(text), text
                self.problems = ()
            except LoadError as error:
                self.problems = tuple(map(self._located, error.failures))
            return self.document is not before[0] or self.problems != before[1]

    def poll(self) -> bool:
        """Read the file if it has changed, and has then stopped changing."""
        if not self._watch.poll() or not (self._watch.state or self._text):
            return False
        now, has_writer = self._watch.state, is_being_written(self._place.path)
        is_doubtful = has_writer or not now or now.size < len(self._text.encode())
        is_early = is_doubtful and time.monotonic() < self._watch.changed_at + _SHRUNK_SECONDS
        self._watch.is_pending = is_early or has_writer
        if is_early:
            return False
        if not has_writer:
            return self.read()
        before, self.problems = self.problems, (self._invalid("A program is still writing it."),)
        return self.problems != before

    def last_good(self) -> Document | None:
        """The entries that last worked, as an earlier worker stored them."""
        with suppress(LoadError):
            data = read_document(self._memory).data if self._memory else None
            if isinstance(data, dict) and data.get("version") == _MEMORY_VERSION:
                return replace(self._place, data={"models": data.get("models") or {}}, exists=True)
        return None

    def remember(self, entries: Mapping[str, Any]) -> None:
        """The folder is private, since a URL may hold a password."""
        if self._memory and entries != self._remembered:
            self._remembered = entries
            dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
            text = yaml.dump({"version": _MEMORY_VERSION, "models": entries}, Dumper=dumper, sort_keys=False)
            try:
                self._memory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                write_whole(self._memory, text.encode())
            except OSError as error:
                log.warning("loadbay: the last good state of %s cannot be kept: %s", self._place.name, error)

    def owns(self, document: Document) -> bool:
        return document.name == self._place.name

    def _fetch(self) -> str:
        return read_text(self._place.path)

    def _parse(self, text: str) -> Document:
        place = self._place
        document = replace(
            parse_document(place.path, text), label=place.label, host=place.host, url=place.url
        )
        had_models = not self.document or _models(self.document) is not None
        if had_models and _models(document) is None:
            hint = "To serve no models from it, write `models: {}`."
            raise LoadError(self._invalid("It has no `models`, and may be half written.", hint))
        if twice := [one for one in document.duplicates if one.keys == ("models",)]:
            raise LoadError(
                self._invalid(f"It has `models` twice, on lines {twice[0].first_line} and {twice[0].line}.")
            )
        if self._is_cut(text, document):
            hint = "If it is whole, end it with a newline."
            raise LoadError(self._invalid("It ends in the middle of a line, and may be half written.", hint))
        return document

    def _is_cut(self, text: str, document: Document) -> bool:
        """Whether the file has lost its last newline, and with it the end of a line or some models."""
        if not self._text.endswith("\n") or text.endswith(tuple("\n}]\"'")) or not self.document:
            return False
        if text.rpartition("\n")[2] in self._text.splitlines():
            return False
        lost_models = set(_models(self.document) or ()) - set(_models(document) or ())
        return self._text.startswith(text) or bool(lost_models)

    def _invalid(self, message: str, hint: str | None = None) -> Failure:
        return Failure(Kind.CONFIG_INVALID, message, hint=hint, where=self._place.name)

    def _located(self, failure: Failure) -> Failure:
        _, colon, line = (failure.where or "").partition(":")
        return replace(failure, where=self._place.name + colon + line)


class RemoteConfigFile(ConfigFile):
    poll_seconds = 2

    def poll(self) -> bool:
        return self.read()

    def _fetch(self) -> str:
        name, size = self._place.path.name, 0

        def on_bytes(more: int) -> None:
            nonlocal size
            size += more
            if size > MOST_BYTES:
                raise LoadError(self._invalid(f"It is over the size limit of {human_bytes(MOST_BYTES)}."))

        with tempfile.TemporaryDirectory(prefix="loadbay-") as scratch:
            remote = RemoteFile(url_under(self._place.url or "", name), name, None, "")
            download(remote, Path(scratch, name), on_bytes)
            return read_text(Path(scratch, name))


def _models(document: Document) -> Mapping[Any, Any] | None:
    models = document.data.get("models") if isinstance(document.data, dict) else None
    return models if isinstance(models, dict) else None
