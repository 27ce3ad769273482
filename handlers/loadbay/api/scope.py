"""Keeps a call to the models that its key may use."""

from collections.abc import Iterable

from loadbay.answer import Answer, error_answer
from loadbay.api.call import Call


def may_use(call: Call, name: str) -> bool:
    return call.allowed_models is None or name in call.allowed_models


def visible(call: Call, names: Iterable[str]) -> list[str]:
    return [name for name in names if may_use(call, name)]


def forbidden(what: str = "that model") -> Answer:
    """It is the same whether or not the model exists, and names none: the default's name is not the key's."""
    return error_answer(403, "Forbidden", f"This key may not use {what}.")
