"""`loadbay status`: the report as a table, and readiness as the exit status."""

import json
import re
import time
from collections.abc import Callable
from typing import Annotated, Any

import typer

from loadbay.api.report import is_loading, is_ready
from loadbay.cli.display import exit_on_error, show_report
from loadbay.cli.ports import DEFAULT_PORT, Ports
from loadbay.cli.programs import NoAnswer, ToolError
from loadbay.cli.reports import NoRoute, fetch_report, fetch_reports
from loadbay.engine.status.status_store import local_reports

Reports = dict[str, dict[str, Any]]

_BASE = re.compile(
    r"(?P<scheme>https?://)?[^/\s]+(?:/\S*)?/predictions/(?P<title>[^/]+/[^/]+)", re.IGNORECASE
)
_SERVER = re.compile(r"(?P<scheme>https?://)?(?P<title>[^/\s]+:\d+|(?<=//)[^/\s]+)", re.IGNORECASE)
_POLL_SECONDS = 0.25


def status(
    url: Annotated[
        str | None,
        typer.Argument(help="A server's URL, or an archive's BASE. Default: this host's server."),
    ] = None,
    key: Annotated[
        str | None,
        typer.Option(envvar="LOADBAY_KEY", help="The key, or the path of TorchServe's key_file.json."),
    ] = None,
    local: Annotated[bool, typer.Option("--local", help="Read this host's state files, not HTTP.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until nothing is loading.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Show each model's state. Exits with 0 when every required model is ready."""
    with exit_on_error():
        reports = _read(_source(url, local, key), wait)
    if as_json:
        typer.echo(json.dumps(next(iter(reports.values())) if len(reports) == 1 else reports, indent=2))
    else:
        for title, report in reports.items():
            show_report(title, report)
    raise typer.Exit(0 if all(map(is_ready, reports.values())) else 1)


def _source(url: str | None, local: bool, key: str | None) -> Callable[[], Reports]:
    if url is None:
        return lambda: local_reports(None) if local else fetch_reports(Ports.starting_at(DEFAULT_PORT), key)
    if local:
        raise typer.BadParameter("give a URL or --local, not both.")
    url = url.strip().rstrip("/").removesuffix("/_status")
    match = _BASE.fullmatch(url) or _SERVER.fullmatch(url)
    if not match:
        raise typer.BadParameter("the URL should be http://HOST:PORT[/predictions/ARCHIVE/VERSION].")
    base = url if match["scheme"] else f"http://{url}"
    fetch = fetch_report if match.re is _BASE else _fetch_without_base
    return lambda: {match["title"]: fetch(base, key=key)}


def _fetch_without_base(server: str, key: str | None) -> dict[str, Any]:
    try:
        return fetch_report(server, key=key)
    except NoRoute:  # Waiting would not help.
        raise ToolError(
            f"{server} has no /_status. Under TorchServe, add /predictions/ARCHIVE/VERSION to the URL."
        ) from None


def _read(source: Callable[[], Reports], wait: bool) -> Reports:
    while True:
        try:
            reports = source()
            if not reports:
                raise NoAnswer("No archive is being served on this host.")
            if not wait or not any(map(is_loading, reports.values())):
                return reports
        except NoAnswer:
            if not wait:
                raise
        time.sleep(_POLL_SECONDS)
