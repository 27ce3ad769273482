"""The clients' keys: one from `LOADBAY_KEY`, and any number from the keys file."""

import hashlib
from pathlib import Path
from typing import Annotated

from pydantic import Field, model_validator

from loadbay.config.parsing import read_document
from loadbay.config.schema import Section
from loadbay.config.validation import validate
from loadbay.failures import Failure, Kind, LoadError

DEFAULT_CLIENT = "default"


class Client(Section):
    """One entry of the keys file."""

    key: Annotated[str, Field(pattern=r"^[!-~]+$")] | None = None
    sha256: Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$")] | None = None

    @model_validator(mode="after")
    def _has_one_key(self) -> "Client":
        if bool(self.key) == bool(self.sha256):
            raise ValueError("give either `key` or `sha256`.")
        return self


class Keys:
    def __init__(self, key: str | None = None, file: Path | None = None) -> None:
        """Raises `LoadError`."""
        self._names = {_digest(key): DEFAULT_CLIENT} if key else {}
        if file:
            self._names |= _read(file)

    def __bool__(self) -> bool:
        return bool(self._names)

    def client_of(self, key: str) -> str | None:
        """Only digests are compared, so the time that it takes tells nothing of a key."""
        return self._names.get(_digest(key))


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def _read(file: Path) -> dict[str, str]:
    document = read_document(file)
    if not isinstance(document.data, dict) or not document.data:
        message = "The keys file should map at least one client's name to its key, as in `web: {key: ...}`."
        raise LoadError(Failure(Kind.CONFIG_INVALID, message, where=file.name))
    names: dict[str, str] = {}
    for name, entry in document.data.items():
        try:
            client = validate(Client, entry, document, str(name))
        except LoadError as error:  # Its messages would quote the key.
            message = "A client needs either a `key` without spaces or a `sha256`, and takes nothing else."
            raise LoadError(Failure(Kind.CONFIG_INVALID, message, where=error.failures[0].where)) from None
        digest = _digest(client.key) if client.key else str(client.sha256).lower()
        if names.setdefault(digest, str(name)) != str(name):
            message = f"{names[digest]} has the same key."
            raise LoadError(Failure(Kind.CONFIG_INVALID, message, where=document.where(str(name))))
    return names
