"""The timeouts that the frontend derives from the server's config.properties."""

from collections.abc import Mapping

from loadbay.config.document import Document
from loadbay.host.properties import json_section, server_number
from loadbay.config.timeouts import Timeouts

_DEFAULT_TIMEOUT = 120


def derive_timeouts(properties: Mapping[str, str], document: Document, name: str, version: str) -> Timeouts:
    """As `ModelManager.createModel` does. Those given to the management API never reach the worker."""
    restored = json_section(properties.get("model_snapshot"), "models", name, version)
    listed = json_section(properties.get("models"), name, version) or {}

    def seconds(key: str, server_key: str) -> int:
        if restored is not None:
            return _positive(restored.get(key)) or _DEFAULT_TIMEOUT
        if isinstance(document.data, dict) and not document.refused:
            return _positive(document.frontend(key, 0)) or _DEFAULT_TIMEOUT
        return _positive(listed.get(key)) or server_number(properties, server_key, _DEFAULT_TIMEOUT)

    return Timeouts(
        seconds("responseTimeout", "default_response_timeout"),
        seconds("startupTimeout", "default_startup_timeout"),
    )


def _positive(value: object) -> int:
    return int(str(value)) if str(value).isdecimal() else 0
