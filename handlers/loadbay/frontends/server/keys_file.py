"""Reads the keys file. No message quotes a value or an unknown word, since any of them may be a key."""

import hashlib
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BeforeValidator, Field, ValidationError, model_validator

from loadbay.config.document import Document
from loadbay.config.parsing import parse_document
from loadbay.config.pasted import find_characters, find_wrapper
from loadbay.config.schema import Section
from loadbay.failures import Failure, Kind, LoadError
from loadbay.frontends.server.rates import Rate

_MOST_NAME_CHARACTERS = 100
_FORMS = {
    "key": "A `key` is ASCII text without spaces.",
    "sha256": "A `sha256` is 64 hexadecimal digits.",
    "models": "`models` is a list of whole names, as in `[a, b]`. Leave it out for all.",
    "manage": "`manage` is true or false.",
    "rate": "A `rate` is a whole number for each s, min, h or d, as in `100/s`.",
}
_ENTRY_FORM = "A client has either a `key` or a `sha256`. It may add `models`, `rate` and `manage`."


class Entry(Section):
    key: Annotated[str, Field(pattern=r"^[!-~]+$")] | None = None
    sha256: Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$")] | None = None
    models: frozenset[Annotated[str, Field(pattern=r"^[\w.-]+$")]] | None = None
    manage: bool = False
    rate: Annotated[Rate | None, BeforeValidator(Rate.parse)] = None

    @model_validator(mode="after")
    def _has_one_key(self) -> "Entry":
        if bool(self.key) == bool(self.sha256):
            raise ValueError("give either `key` or `sha256`.")
        return self

    @property
    def digest(self) -> str:
        return digest_of(self.key) if self.key else str(self.sha256).lower()


def digest_of(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def parse_keys(file: Path, text: str) -> dict[str, Entry]:
    """By the client's name. Raises `LoadError`."""
    document, typed = _read(file, text)
    entries: dict[str, Entry] = {}
    digests: dict[str, str] = {}
    for name, given in typed.items():
        if not (name.isprintable() and 0 < len(name) <= _MOST_NAME_CHARACTERS):
            message = f"A client's name is one line of at most {_MOST_NAME_CHARACTERS} visible characters."
            raise invalid(message, document.where(name))
        try:
            entries[name] = Entry.model_validate(given)
        except ValidationError as error:
            field = str(next(iter(error.errors()[0]["loc"]), ""))
            raise invalid(_FORMS.get(field, _ENTRY_FORM), document.where(name, field)) from None
        first = digests.setdefault(entries[name].digest, name)
        if first != name:
            raise invalid(f"The client at {document.where(first)} has the same key.", document.where(name))
    return entries


def invalid(message: str, where: str | None) -> LoadError:
    return LoadError(Failure(Kind.CONFIG_INVALID, message, where=where))


def _read(file: Path, text: str) -> tuple[Document, Any]:
    """Also with every value as the text that was typed. YAML would make a number of the key 0123."""
    try:
        document, typed = parse_document(file, text), yaml.load(text, yaml.BaseLoader)
    except (LoadError, yaml.YAMLError) as error:
        if pasted := find_wrapper(text) or next(iter(find_characters(text)), None):
            raise invalid(f"It has {pasted.what}. {pasted.fix}", f"{file.name}:{pasted.line}") from None
        where = error.failures[0].where if isinstance(error, LoadError) else file.name
        message = "This is not valid YAML. Look for a tab, or a missing bracket or quote."
        raise invalid(message, where) from None
    if not isinstance(document.data, dict) or not document.data:
        raise invalid("It should map each client's name to its key, as in `web: {key: ...}`.", file.name)
    if document.duplicates:
        raise invalid("This name comes twice.", f"{file.name}:{document.duplicates[0].line}")
    return document, typed
