"""What the routes ask of the engine."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from loadbay.api.report import Report
from loadbay.api.traffic import Activity
from loadbay.config import ModelSpec, Settings

Resolve = Callable[[str], str]
"""Gives the model that answers one request for a name, which may be a split's."""


class Listed(Protocol):
    """One model, as it is now."""

    @property
    def spec(self) -> ModelSpec | None: ...
    @property
    def state(self) -> str: ...
    @property
    def split(self) -> Mapping[str, float] | None: ...
    @property
    def facts(self) -> Mapping[str, Any]: ...


class Catalog(Protocol):
    @property
    def models(self) -> Mapping[str, Listed]: ...
    @property
    def settings(self) -> Settings: ...

    def load(self, names: Iterable[str]) -> None: ...
    def report(self) -> Report: ...
    def activities(self) -> Sequence[Activity]: ...
