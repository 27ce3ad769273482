"""Asks a running server for its archives' reports."""

import json
from functools import partial
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from loadbay.cli.keys import Key, read_key
from loadbay.cli.ports import LOOPBACK, Ports
from loadbay.cli.programs import NoAnswer, ToolError

_TIMEOUT_SECONDS = 30
_REPORT_KEYS = {"state", "workers", "models"}
_KEY_REFUSED = "Token Authorization failed"


class NoRoute(NoAnswer):
    """A 404, which TorchServe also gives for an archive that it has not registered yet."""


def fetch_report(base: str, timeout: float = _TIMEOUT_SECONDS, key: str | None = None) -> dict[str, Any]:
    """The report of the archive at `base`. `key` is the key, or the path of TorchServe's key file."""
    url = base.rstrip("/").removesuffix("/_status") + "/_status"
    report = _get(url, read_key(key, "inference"), timeout)
    if not isinstance(report, dict) or not report.keys() >= _REPORT_KEYS:
        raise NoAnswer(f"{url} did not answer with a loadbay report.")
    return report


def fetch_reports(ports: Ports, key: str | None = None) -> dict[str, dict[str, Any]]:
    """The report of each archive registered with the server on this host's `ports`, by `name/version`."""
    models = f"http://{LOOPBACK}:{ports.management}/models"
    get = partial(_get, key=read_key(key, "management"))
    try:
        names = [model["modelName"] for model in get(models)["models"] if "archive" not in model]
        titles = [f"{name}/{one['modelVersion']}" for name in names for one in get(f"{models}/{name}/all")]
    except (KeyError, TypeError):
        raise ToolError(f"{models} is not a management API. Give the archive's URL.") from None
    predictions = f"http://{LOOPBACK}:{ports.inference}/predictions"
    return {title: fetch_report(f"{predictions}/{title}", key=key) for title in titles}


def _get(url: str, key: Key, timeout: float = _TIMEOUT_SECONDS) -> Any:
    try:
        is_local = urlsplit(url).hostname in {LOOPBACK, "localhost", "::1"}
        opener = build_opener(ProxyHandler({} if is_local else None))
        request = Request(url)
        if key.token:  # A redirect must not carry the key to another host.
            request.add_unredirected_header("Authorization", f"Bearer {key.token}")
        with opener.open(request, timeout=timeout) as answer:
            return json.load(answer)
    except HTTPError as error:
        body = " ".join(key.redact(error.read(1 << 16).decode(errors="replace")).split())[:500]
        if error.code in {401, 403} or (error.code == 400 and _KEY_REFUSED in body):
            reason = key.why_torchserve_refused() if _KEY_REFUSED in body else key.why_refused()
            raise ToolError(f"{url} {reason}\nOn the server's host, --local needs no key.") from None
        kind = {400: ToolError, 404: NoRoute}.get(error.code, NoAnswer)
        raise kind(f"{url} answered {error.code}: {body}") from None
    except (OSError, HTTPException) as error:
        raise NoAnswer(key.redact(f"No answer from {url}: {getattr(error, 'reason', error)}")) from None
    except ValueError as error:
        raise ToolError(f"Could not read JSON from {url}: {error}") from None
