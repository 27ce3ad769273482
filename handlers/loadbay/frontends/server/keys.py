"""The clients' keys: one from `LOADBAY_KEY`, and any number from the keys file."""

import hashlib
from pathlib import Path
from typing import Annotated

import yaml
from pydantic import Field, ValidationError, model_validator

from loadbay.config.parsing import read_document, read_text
from loadbay.config.schema import Section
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
    """No message quotes the file, since any part of it may be a key."""
    try:
        document = read_document(file)
    except LoadError as error:
        raise _refusal("The keys file cannot be read as YAML in UTF-8.", error.failures[0].where) from None
    if not isinstance(document.data, dict) or not document.data:
        raise _refusal("It should map each client's name to its key, as in `web: {key: ...}`.", file.name)
    if document.duplicates:
        raise _refusal("This name comes twice.", f"{file.name}:{document.duplicates[0].line}")
    names: dict[str, str] = {}
    # Every value stays the text that was typed. YAML would make a number of the key 0123.
    for name, entry in yaml.load(read_text(file), yaml.BaseLoader).items():
        try:
            client = Client.model_validate(entry)
        except ValidationError:
            message = "A client needs either a `key` without spaces or a `sha256`, and takes nothing else."
            raise _refusal(message, document.where(name)) from None
        digest = _digest(client.key) if client.key else str(client.sha256).lower()
        if names.setdefault(digest, name) != name:
            raise _refusal(f"{names[digest]} has the same key.", document.where(name))
    return names


def _refusal(message: str, where: str | None) -> LoadError:
    return LoadError(Failure(Kind.CONFIG_INVALID, message, where=where))
