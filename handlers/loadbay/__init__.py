"""Many models in one TorchServe worker, where a broken model fails alone."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from loadbay.failures import Failure
from loadbay.model import BadRequest, Model, Request, Response

if TYPE_CHECKING:
    from loadbay.frontends.torchserve.checks import check
    from loadbay.handler import MultiModelHandler

__all__ = ["BadRequest", "Failure", "Model", "MultiModelHandler", "Request", "Response", "check"]

# TorchServe's BaseHandler imports torch, which the commands must start without.
_ON_FIRST_USE = {"MultiModelHandler": "loadbay.handler", "check": "loadbay.frontends.torchserve.checks"}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_ON_FIRST_USE[name]), name)
