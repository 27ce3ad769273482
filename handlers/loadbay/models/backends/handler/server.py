"""The settings of the server that bear on every existing handler."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from loadbay.host.properties import default_properties, server_flag

if TYPE_CHECKING:
    from loadbay.config import ModelSpec


@dataclass(frozen=True)
class ServerSettings:
    current: ClassVar[ServerSettings | None] = None
    """A worker sets it. Without one, the settings are those that `torchserve` would find."""

    properties: Mapping[str, str]
    metrics_config: str | None = None
    envelope: str | None = None
    decodes: bool = os.environ.get("TS_DECODE_INPUT_REQUEST", "true") == "true"
    """`decode_input_request`, which TorchServe gives its workers as a variable."""


def decodes_requests() -> bool:
    return (ServerSettings.current or ServerSettings).decodes


def server_settings() -> ServerSettings:
    return ServerSettings.current or ServerSettings(default_properties())


def installs_requirements(spec: ModelSpec) -> bool:
    """A handler that shares the worker shares its packages too."""
    if spec.install_requirements is not None:
        return spec.install_requirements
    return spec.wants_process and server_flag(server_settings().properties, "install_py_dep_per_model", False)
