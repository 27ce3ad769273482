"""The clients: one from `LOADBAY_KEY`, and any number from the keys file, whose edits are followed."""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from loadbay.config.parsing import read_text
from loadbay.failures import LoadError
from loadbay.files.watching.read_leases import is_being_written
from loadbay.frontends.server.keys_file import Entry, digest_of, invalid, parse_keys
from loadbay.frontends.server.rates import TokenBucket

log = logging.getLogger("loadbay")

DEFAULT_CLIENT = "default"
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Client:
    name: str
    models: frozenset[str] | None = None
    """None for all."""
    may_manage: bool = True
    bucket: TokenBucket | None = None


class Keys:
    def __init__(self, key: str | None = None, file: Path | None = None) -> None:
        """Raises `LoadError`."""
        self._clients = self._of_variable = {digest_of(key): Client(DEFAULT_CLIENT)} if key else {}
        self._file, self._text, self._problem = file, "", ""
        if file:
            self._text = read_text(file)
            self._apply(parse_keys(file, self._text))
        self._last_read = self._text

    def __bool__(self) -> bool:
        return bool(self._clients)

    def client_of(self, key: str) -> Client | None:
        """Only digests are compared, so the time that it takes tells nothing of a key."""
        return self._clients.get(digest_of(key))

    async def follow(self) -> None:
        while self._file:
            await asyncio.sleep(_POLL_SECONDS)
            await asyncio.to_thread(self.poll)

    def poll(self) -> None:
        """Applies an edit that two polls in a row have read. So a swap of links counts as any edit does."""
        try:
            if self._file:
                self._take_edit(self._file)
        except LoadError as error:
            problem = f"{error.failures[0].where}: {error.failures[0].message}"
            if problem != self._problem:
                log.error("loadbay: the keys stay as they were. %s", problem)
            self._problem = problem

    def _take_edit(self, file: Path) -> None:
        before, self._last_read = self._last_read, read_text(file)
        text = self._last_read
        if text != before or text == self._text:
            self._problem = ""
            return
        # Half of a file may well be valid, with a shorter key or without a client's limits.
        if is_being_written(file):
            raise invalid("A program is still writing it.", file.name)
        entries = parse_keys(file, text)
        if self._text.endswith("\n") and not text.endswith(("\n", "}")):
            raise invalid("It may be half written. If it is whole, end it with a newline.", file.name)
        self._apply(entries)
        self._text = text
        log.info("loadbay: read the edited %s, which has %d clients", file.name, len(entries))

    def _apply(self, entries: Mapping[str, Entry]) -> None:
        """No edit refills a client's bucket."""
        now = time.monotonic()
        used = {one.name: one.bucket.used(now) for one in self._clients.values() if one.bucket}
        clients = dict(self._of_variable)
        for name, entry in entries.items():
            bucket = TokenBucket(entry.rate, now, used.get(name, 0)) if entry.rate else None
            clients[entry.digest] = Client(name, entry.models, entry.manage, bucket)
        self._clients = clients
