"""Describes a network error without its text, in which libraries quote URLs, signatures and keys."""

import os
import socket
import ssl
from collections.abc import Iterator
from http.client import responses

_MOST_CAUSES = 10


def network_cause(error: BaseException) -> str:
    """`ClientResponseError: HTTP 503 Service Unavailable`, from types and numbers alone."""
    chain = list(_chain(error))
    if status := http_status(error):
        facts = [f"HTTP {status} {responses.get(status, '')}".strip(), *map(_s3_code, chain)]
    else:
        facts = [next(filter(None, map(_system_reason, reversed(chain))), "")]
        if type(chain[-1]) is not type(error):
            facts.insert(0, type(chain[-1]).__name__)
    return ": ".join(filter(None, [type(error).__name__, *facts]))


def http_status(error: BaseException) -> int | None:
    """The HTTP status that aiohttp, httpx or botocore put in this error or in one of its causes."""
    for one in _chain(error):
        response = getattr(one, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(response, "status_code", None) or getattr(one, "status", None)
        if isinstance(status, int) and status:
            return status
    return None


def _chain(error: BaseException) -> Iterator[BaseException]:
    for _ in range(_MOST_CAUSES):
        yield error
        if error.__cause__ is None:
            return
        error = error.__cause__


def _s3_code(error: BaseException) -> str:
    """S3's code for the error, such as `ExpiredToken`."""
    response = getattr(error, "response", None)
    code = str(response.get("Error", {}).get("Code") or "") if isinstance(response, dict) else ""
    return code if code.isalpha() else ""


def _system_reason(error: BaseException) -> str:
    if error.args and isinstance(error.args[0], OSError):  # as httpx wraps them
        error = error.args[0]
    if isinstance(error, ssl.SSLError):
        return str(getattr(error, "verify_message", None) or getattr(error, "reason", None) or "")
    if isinstance(error, socket.gaierror):
        return "the host's name could not be resolved"
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else ""
