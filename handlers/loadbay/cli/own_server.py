"""Runs loadbay's own server in the foreground, and shows its models' progress."""

import asyncio
import logging
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import uvloop

from loadbay.api.report import is_loading
from loadbay.checks.manifest import read_manifest
from loadbay.cli.display import err, out, show_changes, show_failures, show_report
from loadbay.cli.names import plain_name
from loadbay.cli.programs import ToolError
from loadbay.failures import LoadError, printable
from loadbay.files.formats.manifest import model_section, read_manifest_file
from loadbay.files.formats.unpacker import Unpacker
from loadbay.frontends.server.access_log import open_access_log
from loadbay.frontends.server.keys import Keys
from loadbay.frontends.server.limits import Limits
from loadbay.frontends.server.messages import Served
from loadbay.frontends.server.server import ServerOptions, StopSignals, Tls, serving
from loadbay.frontends.server.site import Site
from loadbay.frontends.server.sockets import bind, is_loopback
from loadbay.host.private_folder import private_folder

_POLL_SECONDS = 0.05
# Beyond one for each model, whose load may have killed it.
_SPARE_RESTARTS = 2


def serve_own(
    path: Path,
    *,
    host: str,
    port: int,
    grpc_port: int,
    keys: Keys,
    may_run_open: bool,
    tls: Tls | None,
    limits: Limits,
    logs: Path | None,
    has_access_log: bool,
    metrics_config: Path | None,
) -> None:
    with ExitStack() as stack:
        ports = [port, port + 1, port + 2] if port else [0, 0, 0]
        inference, management, metrics = (stack.enter_context(_bind(host, one)) for one in ports)
        if not (keys or may_run_open or is_loopback(inference)):
            raise ToolError(
                f"Other hosts can reach {host}, so it needs a key. Set LOADBAY_KEY, or give --keys. "
                "To let anyone call it, add --no-key."
            )
        _check(tls)
        served = _served(path, stack, str(metrics_config.absolute()) if metrics_config else None)
        logs = logs or Path("logs", served.name)
        log_file = stack.enter_context(open_log(logs))
        access_log = stack.enter_context(open_access_log(logs if has_access_log else None))
        options = ServerOptions(
            inference, management, metrics, log_file, grpc_port, keys, tls, limits, access_log
        )
        uvloop.run(_serve(served, options))


@contextmanager
def open_log(folder: Path) -> Iterator[IO[bytes]]:
    """The file that the frontend and the workers all write to. `-` is the standard output."""
    path = (folder / "console.log").absolute()
    if str(folder) != "-":
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")
        out.print(f"Starting. The log is {printable(str(path))}")
    with ExitStack() as stack:
        stream = sys.stdout if str(folder) == "-" else stack.enter_context(path.open("a", encoding="utf-8"))
        logging.basicConfig(
            stream=stream, level=logging.INFO, format="%(asctime)s %(levelname)s frontend %(message)s"
        )
        yield stream.buffer


async def _serve(served: Served, options: ServerOptions) -> None:
    signals = StopSignals()
    signals.listen()
    async with serving(served, options, signals.hurry) as site:
        stopped = asyncio.create_task(signals.stop.wait())
        loaded = asyncio.create_task(_follow_loading(site))
        await asyncio.wait([stopped, loaded], return_when=asyncio.FIRST_COMPLETED)
        if loaded.done():
            loaded.result()
            show_report(served.archive, site.reports.report())
            out.print(
                f"Serving at {options.url(options.inference)}/predictions/{served.archive} until Ctrl-C."
            )
            await stopped
        loaded.cancel()


async def _follow_loading(site: Site) -> None:
    """Print each model's changes of state, until nothing is loading."""
    pool, shown = site.pool, dict[str, str]()
    while not pool.checked:
        if pool.supervisor.deaths:
            raise ToolError("The worker could not start. The log says why.")
        await asyncio.sleep(_POLL_SECONDS)
    show_failures(pool.checked.failures, err)
    if not pool.checked.can_serve:
        raise ToolError("Nothing was started. Fix the errors above.")
    while True:
        report = site.reports.report()
        if pool.refusal:
            show_failures(pool.refusal.failures, err)
            raise ToolError(pool.refusal.reason)
        if pool.supervisor.deaths > 3 * len(report["models"]) + _SPARE_RESTARTS:
            raise ToolError("The worker keeps dying. The log says why.")
        show_changes(report, shown)
        if len(pool.ready_workers) == pool.supervisor.wanted and not is_loading(report):
            return
        await asyncio.sleep(_POLL_SECONDS)


def _bind(host: str, port: int) -> socket.socket:
    try:
        return bind(host, port)
    except socket.gaierror as error:
        raise ToolError(f"The host {host} cannot be used: {error.strerror}.") from None
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise ToolError(
            f"Port {port} cannot be used: {reason}. Free it, or choose another with --port."
        ) from None


def _check(tls: Tls | None) -> None:
    try:
        if tls:
            tls.context()
    except OSError as error:
        raise ToolError(
            f"--tls-cert and --tls-key are not a PEM certificate and its key without a password: {error}"
        ) from None


def _served(path: Path, stack: ExitStack, metrics_config: str | None) -> Served:
    """A packed archive is unpacked into a folder that lasts as long as `stack`."""
    if path.is_dir():
        return Served(path.resolve(), plain_name(path.resolve().name), metrics_config=metrics_config)
    folder = stack.enter_context(private_folder())
    try:
        Unpacker(path, folder).unpack(weights=True)
        described = model_section(read_manifest_file(folder))
    except LoadError as error:
        show_failures(error.failures, err)
        raise ToolError(f"{path.name} is neither a folder nor an archive that can be served.") from None
    handler = folder / "multi_handler.py"
    if not (handler.is_file() and b"loadbay" in handler.read_bytes()):
        raise ToolError(
            f"{path.name} has a handler of its own. Run `loadbay init {path}`, and serve that folder."
        )
    name, version = described.get("modelName") or plain_name(path.stem), described.get("modelVersion", "1.0")
    return Served(folder, name, version, read_manifest(folder).config_name, metrics_config=metrics_config)
