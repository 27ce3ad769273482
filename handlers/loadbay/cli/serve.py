"""`loadbay serve`: checks a folder, and serves it until Ctrl-C."""

import os
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from loadbay.cli.display import err, exit_on_error, show_failures
from loadbay.cli.ports import DEFAULT_PORT, LOOPBACK
from loadbay.cli.programs import ToolError
from loadbay.failures import LoadError
from loadbay.host.start_up import without_collections

_MIB = 1 << 20
_OWN_SERVER = "Options of loadbay's own server"


class Frontend(str, Enum):
    LOADBAY = "loadbay"
    TORCHSERVE = "torchserve"


def _own(*names: str, help: str, **more: object) -> typer.models.OptionInfo:
    return typer.Option(*names, help=help, rich_help_panel=_OWN_SERVER, **more)  # type: ignore


def serve(
    path: Annotated[
        Path, typer.Argument(metavar="PATH", exists=True, help="A folder of models, or a loadbay archive.")
    ],
    frontend: Annotated[
        Frontend, typer.Option(case_sensitive=False, help="The server. `torchserve` needs Java.")
    ] = Frontend.LOADBAY,
    port: Annotated[
        int,
        typer.Option(min=0, max=65533, help="For inference. The next two are for management and metrics."),
    ] = DEFAULT_PORT,
    metrics_config: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="TorchServe's metrics.yaml, if handlers need yours."),
    ] = None,
    host: Annotated[str, _own(help="The address to listen on. Beyond loopback, it needs a key.")] = LOOPBACK,
    grpc_port: Annotated[int, _own(min=0, max=65535, help="0 takes a free one.")] = 0,
    keys: Annotated[Path | None, _own(exists=True, dir_okay=False, help="A file of clients' keys.")] = None,
    no_key: Annotated[bool, _own("--no-key", help="Let anyone who can reach --host call it.")] = False,
    tls_cert: Annotated[Path | None, _own(exists=True, dir_okay=False, help="A PEM certificate.")] = None,
    tls_key: Annotated[Path | None, _own(exists=True, dir_okay=False, help="Its private key.")] = None,
    max_size: Annotated[int, _own(min=1, max=2047, help="The MiB of a request or an answer.")] = 32,
    logs: Annotated[Path | None, _own(help="The logs' folder, or - for the standard output.")] = None,
    no_access_log: Annotated[bool, _own("--no-access-log", help="Log no line for each request.")] = False,
) -> None:
    """Check a folder or an archive, then serve it until Ctrl-C.

    In place of PATH it takes `torchserve`'s own arguments. `loadbay serve --start --help` lists them.
    """
    with exit_on_error():
        if frontend is Frontend.TORCHSERVE:
            from loadbay.cli.under_torchserve import serve_under_torchserve

            given = [grpc_port, keys, no_key, tls_cert, tls_key, logs, no_access_log]
            if any(given) or host != LOOPBACK or max_size != 32:
                raise ToolError("With --frontend torchserve, only --port and --metrics-config apply.")
            if not path.is_dir():
                raise ToolError(
                    "--frontend torchserve takes a folder. Give an archive to `torchserve` itself."
                )
            serve_under_torchserve(path.resolve(), port, metrics_config)
            return

        with without_collections():
            from loadbay.cli.own_server import serve_own
            from loadbay.frontends.server.keys import Keys
            from loadbay.frontends.server.limits import Limits
            from loadbay.frontends.server.server import Tls

        if bool(tls_cert) != bool(tls_key):
            raise ToolError("TLS needs both --tls-cert and --tls-key.")
        try:
            known = Keys(os.environ.get("LOADBAY_KEY", "").strip(), keys)
        except LoadError as error:
            show_failures(error.failures, err)
            raise ToolError("Nothing was started. Fix the keys file.") from None
        if known and no_key:
            raise ToolError("--no-key contradicts LOADBAY_KEY or --keys. Leave one out.")
        serve_own(
            path,
            host=host,
            port=port,
            grpc_port=grpc_port,
            keys=known,
            may_run_open=no_key,
            tls=Tls(tls_cert, tls_key) if tls_cert and tls_key else None,
            limits=Limits(request_bytes=max_size * _MIB, response_bytes=max_size * _MIB),
            logs=logs,
            has_access_log=not no_access_log,
            metrics_config=metrics_config,
        )
