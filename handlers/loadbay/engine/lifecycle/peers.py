"""The models that a pipeline finds in `uses`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from loadbay.engine.lifecycle.splits import pick
from loadbay.host.telemetry.spans import peer_call

if TYPE_CHECKING:
    from loadbay.engine.lifecycle.replicas import Replica
    from loadbay.engine.lifecycle.revision import Lease, Revision
    from loadbay.model import Model

_SPECIAL_METHODS = [f"__{name}__" for name in ("call", "getitem", "len", "iter", "contains", "enter", "exit")]


class _Choice:
    """The revision and replica that answer for one name in `uses` during one batch."""

    def __init__(self, shares: Mapping[Revision, float]) -> None:
        self.shares, self.revision = shares, pick(shares)
        self.replica: Replica | None = None
        """The replica that was free for the batch's first call."""


class PeerModels(dict[str, "Model"]):
    """The `uses` of one replica of a pipeline."""

    def __init__(self, choices: Mapping[str, _Choice]) -> None:
        super().__init__(
            (name, cast("Model", _peer_class(type(choice.revision.loaded.model))(choice)))
            for name, choice in choices.items()
        )
        self._choices = choices

    def choose(self) -> None:
        """Draw each split's member once for a batch, so that all the steps of a request reach one model."""
        for choice in self._choices.values():
            choice.replica = None
            if len(choice.shares) > 1:
                choice.revision = pick(choice.shares)


@dataclass
class Peers:
    leases: Sequence[Lease] = ()
    shares: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """For each name in `uses`, the models that stand for it."""

    def models(self) -> PeerModels:
        return PeerModels({name: _Choice(shares) for name, shares in self._by_revision().items()})

    def ids(self) -> dict[str, dict[str, float]]:
        return {
            name: {revision.id: share for revision, share in shares.items()}
            for name, shares in self._by_revision().items()
        }

    def _by_revision(self) -> dict[str, dict[Revision, float]]:
        revisions = {lease.revision.spec.name: lease.revision for lease in self.leases}
        return {
            name: {revisions[model]: share for model, share in shares.items()}
            for name, shares in self.shares.items()
        }


class _Peer:
    """Stands for a model, and takes its call lock around each of its methods and properties."""

    __slots__ = ("__choice", "__weakref__")

    def __init__(self, choice: _Choice) -> None:
        object.__setattr__(self, "_Peer__choice", choice)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__choice.revision.loaded.model)  # for `isinstance`

    def __getattr__(self, name: str) -> Any:
        revision = self.__choice.revision
        model = revision.loaded.model
        if isinstance(getattr(type(model), name, None), property):
            return _locked(self.__choice, revision, getattr, name)
        value = getattr(model, name)
        is_method = inspect.ismethod(value) or (revision.is_isolated and name != "module" and callable(value))
        return partial(_locked, self.__choice, revision, _call_method, name) if is_method else value

    def __setattr__(self, name: str, value: Any) -> None:
        for revision in self.__choice.shares:
            for replica in revision.replicas.running:
                with revision.calls.running(revision, replica=replica) as call:
                    setattr(call.replica.instance.model, name, value)


def _peer_class(model_class: type) -> type[_Peer]:
    """Python looks special methods up on the class, so `__getattr__` cannot pass them on."""

    def passed_on(name: str) -> Callable[..., Any]:
        return lambda peer, *args, **kwargs: peer.__getattr__(name)(*args, **kwargs)

    special = {name: passed_on(name) for name in _SPECIAL_METHODS if name in dir(model_class)}
    return type("Peer", (_Peer,), special) if special else _Peer


def _locked(
    choice: _Choice, revision: Revision, action: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any
) -> Any:
    """Run `action` on the model's `name` under its call lock. `revision` may be of an earlier choice."""
    chosen = choice.replica if choice.replica in revision.replicas.running else None
    with (
        peer_call(revision.spec.name, revision.id, name),
        revision.calls.running(revision, replica=chosen) as call,
    ):
        choice.replica = call.replica
        return action(call.replica.begin().model, name, *args, **kwargs)


def _call_method(model: Model, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(model, name)(*args, **kwargs)
